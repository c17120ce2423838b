#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "text/chat/call_text.h"
#include "text/chat/conversation.h"
#include "text/tokenizer/added_tokens.h"

namespace lanner {

// What a template can take. With the defaults, a conversation reaches it all but unchanged.
struct TemplateTraits {
  enum class Nothing : uint8_t { Absent, Empty, None };

  bool system = true;
  bool late_system = true;               // after the first message, and shown in its place
  bool system_without_last_user = true;  // shown even if a tool or the assistant speaks last
  bool developer = true;
  bool repeated_user = true;
  bool repeated_assistant = true;
  bool empty_assistant = true;  // with neither content nor calls
  bool assistant_first = true;  // before any message of the user's
  bool no_user = true, no_user_with_tools = true;
  bool string_content = true;  // else even one text is given as a list of parts
  std::set<std::string, std::less<>> roles_with_parts, roles_with_images;
  bool thinking_parts = false;
  // What it writes for an image of the user's; empty if nothing. Other roles get this in their
  // text.
  std::string image_placeholder;

  bool tools = true;              // else they are described in the system message
  bool tools_as_variable = true;  // else as JSON in the system message's field `tools`
  bool no_tools_as_none = true;   // else as an empty list
  bool bare_tools = true;         // with no description or no parameters
  bool calls = true;              // past calls and their results
  bool shown_calls = true;        // else it takes them, and shows only their results
  bool parallel_calls = true;
  bool unanswered_calls = true;  // with no result before the user speaks again
  bool decoded_arguments = true;
  bool text_arguments = true;      // where they cannot be decoded; else as {"arguments": text}
  bool any_call_id = true;         // else nine letters and digits
  bool numbered_call_ids = false;  // Kimi names the function only in the id: functions.NAME:0
  bool nameless_results = true;
  bool user_after_result = true;
  bool reasoning_beside_content = true;  // in a message with calls
  Nothing content_beside_calls = Nothing::Absent;
  CallText call_text;       // for calls that become text
  std::string sample_call;  // as ChatTemplate::sample_call() gives it
};

// The traits that give only alternating turns of text, with calls and results written into them.
TemplateTraits with_plain_turns(TemplateTraits traits);

// The variables `messages`, `tools` and `add_generation_prompt`. What `reply_markup` finds in the
// assistant's and the system's text is not marked as the request's, so it becomes its token.
jinja::Dict adapt(Conversation conversation, const TemplateTraits& traits,
                  const AddedTokenFinder& reply_markup = {});

// Finds the traits by rendering small conversations. `render` gives nothing if the template fails.
TemplateTraits probe(std::string_view source,
                     const std::function<std::optional<std::string>(jinja::Dict)>& render);

// Whether the template has this string as a literal.
bool quotes(std::string_view source, std::string_view word);
bool is_standard_role(std::string_view role);

}  // namespace lanner
