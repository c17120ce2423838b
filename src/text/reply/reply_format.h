#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "base/token.h"
#include "text/grammar/rule.h"
#include "text/reply/reply_parser.h"

namespace lanner {

class Tokenizer;
struct ReplySyntax;
struct ReplySetup;

// How to constrain and read the replies to one request. Copies are cheap.
class ReplyPlan {
 public:
  // What the whole reply must match, if the request demands anything.
  const std::optional<Rule>& constraint() const { return constraint_; }
  // One for each reply.
  std::unique_ptr<ReplyParser> make_parser() const;

 private:
  friend class ReplyFormat;
  std::shared_ptr<const ReplySetup> setup_;
  std::optional<Rule> constraint_;
};

// How a model marks its reasoning and its tool calls. Any number of threads may share one.
class ReplyFormat {
 public:
  // Recognized from the source of the chat template, which may be empty.
  // `sample_call` is ChatTemplate::sample_call(), on which the format is then tried.
  ReplyFormat(std::string_view chat_template, const Tokenizer& tokenizer,
              std::string_view sample_call = "");

  // False if the template writes calls in a form that is not known. Requests with tools are then
  // refused, since their calls would come back as text.
  bool reads_calls() const { return reads_calls_; }

  // Such as "hermes" or "harmony"; "plain" if no form of tool call was recognized.
  std::string_view name() const;
  bool has_reasoning() const;

  // Whether this is a special token that the parser needs spelled out. Drop the other ones.
  bool is_markup(Token token) const;

  // `request` is what ChatTemplate::render took; its tool settings are read, and a last message
  // that is to be continued. `prompt` is what it gave, and shows whether reasoning has begun.
  // `content` is what the answer must match, once any reasoning is over. Throws InvalidRequest.
  ReplyPlan plan(const Json& request, std::string_view prompt,
                 const std::optional<Rule>& content = std::nullopt) const;

 private:
  bool finds_call_in(std::string_view sample) const;

  std::shared_ptr<const ReplySyntax> syntax_;
  std::vector<Token> markup_tokens_;
  bool reads_calls_ = true;
};

}  // namespace lanner
