#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "text/grammar/rule.h"
#include "text/reply/streaming_parser.h"
#include "text/reply/tools.h"

namespace lanner {

struct ReplySetup;

// Reads one call, or one list of calls, from just after the markup that opens it.
class CallReader {
 public:
  enum class Progress : uint8_t { Advanced, Waiting, Done };

  virtual ~CallReader() = default;
  // If the reader is done or the reply ends before a call has begun, all that it took is content.
  virtual Progress step(ReplyInput& in, ReplyOutput& out) = 0;
};

// A reader that is a state machine, and starts in the first state.
template <class StateType>
class SteppingReader : public CallReader {
 protected:
  using State = StateType;

  Progress enter(State state) {
    state_ = state;
    text_.clear();
    return Progress::Advanced;
  }

  State state_{};
  std::string text_;  // read in this state
};

// One way of writing tool calls amid content.
struct CallSyntax {
  Markups openers;
  Markups closers;                  // dropped wherever they follow a call
  Markups inner_markups;            // those within a call, which may be special tokens
  bool bare_json = false;           // a reply that begins with a call's JSON needs no opener
  bool takes_more_objects = false;  // one opener may be followed by the JSON of several calls
  // The opener is empty for bare JSON.
  std::unique_ptr<CallReader> (*make_reader)(const ReplySetup& setup, std::string_view opener);
  // Matches one call, or several if the offer allows it.
  Rule (*rule)(const ToolOffer& offer);
};

extern const CallSyntax kHermesCalls, kLlamaCalls, kQwenXmlCalls, kGemmaCalls;
extern const CallSyntax kMistralListCalls, kMistralNamedCalls, kMistralIdentifiedCalls;
extern const CallSyntax kGraniteCalls, kPhiCalls, kNemotronCalls, kGlmCalls, kGlmLineCalls;
extern const CallSyntax kDeepSeekCalls, kFencedDeepSeekCalls, kKimiCalls;
extern const Markups kHarmonyMarkups;

struct ReasoningSyntax {
  std::string_view open, close;   // empty if the model does not reason
  std::string_view forced_close;  // `close`, with the whitespace that templates put around it
  bool anywhere = false;          // reasoning may begin after content too
};

// The markup of one reply format.
struct ReplySyntax {
  std::string_view name;
  const CallSyntax* calls = nullptr;  // none for Harmony, whose calls are messages
  ReasoningSyntax reasoning;
  Markups special;  // those of its markups that are special tokens, and so never content
};

// All that one request's parsers and constraint depend on.
struct ReplySetup {
  // What the prompt has done about reasoning.
  enum class Reasoning : uint8_t {
    Undecided,
    Open,
    Continued,  // open, and the prompt has its first words
    Closed,
  };

  std::shared_ptr<const ReplySyntax> syntax;
  ToolOffer offer;
  std::optional<Rule> content;
  bool constrained = false;  // a grammar makes the reply, so its markup has no slips
  Reasoning reasoning = Reasoning::Undecided;
  std::string open_header;  // of the Harmony message that the prompt ends inside, if any
};

// Replies of reasoning, content and calls, each set off by tags.
// `continued` is the text of the request's last message, if the reply is to continue that.
void read_tagged_prompt(std::string_view prompt, std::string_view continued, ReplySetup& setup);
std::unique_ptr<ReplyParser> make_tagged_parser(std::shared_ptr<const ReplySetup> setup);
Rule tagged_rule(const ReplySetup& setup);

// Replies that are a series of messages, each with a header.
void read_harmony_prompt(std::string_view prompt, ReplySetup& setup);
std::unique_ptr<ReplyParser> make_harmony_parser(std::shared_ptr<const ReplySetup> setup);
Rule harmony_rule(const ReplySetup& setup);

Rule any_tool(const ToolOffer& offer, const std::function<Rule(const Tool&)>& rule_of);
// `call` once or, if the offer allows it, several times.
Rule one_or_more(const ToolOffer& offer, const Rule& call, const std::string& separator);

}  // namespace lanner
