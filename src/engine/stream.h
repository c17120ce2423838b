#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/token.h"
#include "program/step.h"

namespace lanner {

enum class FinishReason : uint8_t { Stop, Length, ToolCalls, Cancelled };
// "stop", "length", "tool_calls" or "cancelled".
std::string_view finish_reason_name(FinishReason reason);

// The logprobs and logits are filled in only if the request asked for them.
struct ScoredToken {
  Token token = 0;
  float logprob = 0;
  std::vector<TokenLogprob> top;
  std::vector<float> logits;
};

struct Event {
  enum class Kind : uint8_t {
    PromptToken,  // `token`, for each of the prompt's but the first, before any other event
    OutputToken,  // `token`, before the text that it completes; a final end token is one too
    Text,         // `text`: valid UTF-8, never empty
    Reasoning,    // `text`
    ToolCall,     // begins call number `call` of this choice; `text` is the function's name
    Arguments,    // `text` is more of that call's JSON
    Finish,       // `reason`, once for each choice; `text` is the stop string, if one matched
  };

  Kind kind = Kind::Text;
  int choice = 0;
  std::string text;
  ScoredToken token;
  int call = 0;
  FinishReason reason = FinishReason::Stop;
  bool is_reasoning = false;  // an OutputToken that counts in Usage::reasoning_tokens
};

// So far. Output is summed over the choices, and the prompt counts once.
struct Usage {
  int prompt_tokens = 0, cached_tokens = 0;
  int output_tokens = 0, reasoning_tokens = 0;  // the first includes the second
  int drafted_tokens = 0, accepted_tokens = 0;  // with speculation
  // From the request's submission.
  double seconds_to_first_token = 0, seconds_to_last_token = 0;
  double seconds_queued = 0;  // until it first had a place in the batch
};

struct ToolCall {
  std::string name, arguments;
};

// One choice's events, added up.
struct Choice {
  std::string text, reasoning;
  std::vector<ToolCall> tool_calls;
  std::vector<ScoredToken> tokens;
  FinishReason reason = FinishReason::Cancelled;
  std::string stop_string;
};

struct Completion {
  std::vector<ScoredToken> prompt;  // from the second token on, if prompt logprobs were asked for
  std::vector<Choice> choices;

  void add(Event event);
};

// The events of one request, for one thread to read; the engine never waits for that thread.
// Destroying a stream cancels its request. It must not outlive its engine.
class Stream {
 public:
  struct Reader;
  explicit Stream(std::unique_ptr<Reader> reader);
  Stream(Stream&&) noexcept;
  Stream& operator=(Stream&&) noexcept;
  ~Stream();

  // The events since the last call, or none if `timeout` passes first. Tokens that follow each
  // other within a few milliseconds come together. If the request failed, throws once the earlier
  // events have been read: InvalidRequest if its grammar was at fault, Overloaded or
  // std::bad_alloc if memory ran short, and else ModelFailure or Error.
  std::vector<Event> poll(std::chrono::milliseconds timeout);
  // Every choice's Finish has been returned.
  bool finished() const;
  // Polls to the end.
  Completion collect();

  // Any thread may call this. Unfinished choices then finish as Cancelled.
  void cancel();

  std::span<const Token> prompt() const;
  Usage usage() const;

 private:
  std::unique_ptr<Reader> reader_;
};

}  // namespace lanner
