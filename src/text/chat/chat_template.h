#pragma once

#include <memory>
#include <string>

#include "base/json_fwd.h"
#include "text/tokenizer/marked_text.h"

namespace lanner {

class ModelFiles;
class Tokenizer;

struct ChatPrompt {
  MarkedText text;
  // How many of its bytes come before the generation prompt. The next turn is likely to differ
  // from here on, since templates drop past reasoning.
  size_t messages_end = 0;
  // How many come before the user's first words, or 0 if those cannot be found. Other chats are
  // likely to share them: the system prompt and the tools.
  size_t system_end = 0;
};

// The call in ChatTemplate::sample_call().
inline constexpr const char *kSampleFunction = "Ptool", *kSampleKey = "Pkey",
                            *kSampleValue = "Pvalue";

// Turns a conversation into a model's prompt. Copies are cheap, and any thread may use one.
class ChatTemplate {
 public:
  // The model's own. If it has none, or one that does not parse, it is render() that says so:
  // such a model still completes raw prompts.
  static ChatTemplate load(const ModelFiles& files, const Tokenizer& tokenizer);
  // Throws at once, naming `name`, if the source does not parse.
  static ChatTemplate from_source(std::string source, std::string name, const Tokenizer& tokenizer);

  // Empty if the model has no template.
  const std::string& source() const;
  // A piece of a prompt, with a past call as the template writes it. Empty if it writes none.
  std::string_view sample_call() const;

  // `request` is shaped as OpenAI's chat completion request. These fields are read:
  //
  //   messages                 role, content (a string, parts or null), name, tool_calls,
  //                            tool_call_id, and reasoning or reasoning_content. Each part of the
  //                            type "image" becomes the template's placeholder, in order
  //   tools                    [{"type": "function", "function": {...}}]; one that also has
  //                            "defer_loading": true may be called, but is not shown
  //   reasoning_effort         also sets enable_thinking, to false for "none"
  //   chat_template_kwargs     further variables, which take precedence
  //   add_generation_prompt    true unless given
  //   continue_final_message   the prompt ends inside the last message, to be continued
  //
  // Messages are first adapted to what the template can take. Throws InvalidRequest.
  ChatPrompt render(const Json& request) const;

  struct Parts;

 private:
  explicit ChatTemplate(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}
  std::shared_ptr<const Parts> parts_;
};

}  // namespace lanner
