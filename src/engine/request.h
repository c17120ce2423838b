#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json_fwd.h"
#include "base/token.h"
#include "media/image_file.h"
#include "text/grammar/rule.h"

namespace lanner {

inline constexpr int kMaxChoices = 128;
inline constexpr int kMaxStopStrings = 64;
inline constexpr int kMaxStopStringBytes = 4096;
inline constexpr int kMaxStopTokens = 256;

// What is not given comes from the model's generation config, and failing that changes nothing.
struct SamplingOptions {
  std::optional<float> temperature;  // 0 is greedy
  std::optional<int> top_k;          // 0 or -1 keeps all
  std::optional<float> top_p, min_p, repetition_penalty;
  float presence_penalty = 0, frequency_penalty = 0;
  std::optional<uint64_t> seed;  // drawn at random if not given
  std::vector<std::pair<Token, float>> logit_bias;
};

// Every front end asks in this one form. Engine::submit checks each field.
struct Request {
  // Either a conversation, shaped as OpenAI's chat completion request (ChatTemplate::render and
  // ReplyFormat::plan list the fields that are read), or else the tokens of a raw prompt.
  std::shared_ptr<const Json> chat;
  std::vector<Token> prompt;
  // One for each {"type": "image"} part of the messages, or each placeholder of a raw prompt.
  std::vector<ImageFile> images;
  // What the answer must match, after any reasoning: Rule::json(schema), for instance.
  std::optional<Rule> constraint;
  // After this many tokens of reasoning, the model is made to end it and answer.
  std::optional<int> reasoning_budget;
  // Requests share cached pages only if both of these are equal: who asks, and their own salt.
  std::string cache_owner, cache_salt;
  // The name of one of the engine's adapters, or empty for none. By default its only one, if any.
  std::optional<std::string> adapter;

  SamplingOptions sampling;
  int choices = 1;

  // Clamped to the room left; 0 only scores the prompt. By default, the most that both the context
  // and the memory for one request allow.
  std::optional<int> max_tokens;
  int min_tokens = 0;             // like ignore_eos, it gives way to a constraint
  std::vector<std::string> stop;  // looked for in the answer, not in reasoning or tool calls
  std::vector<Token> stop_tokens;
  bool ignore_eos = false;

  // How many of the best tokens to report beside each token's own logprob, up to 20.
  std::optional<int> logprobs, prompt_logprobs;
  // With prompt_logprobs: each ScoredToken of the prompt also brings its row of logits. The
  // request then advances only as fast as it is polled.
  bool prompt_logits = false;
};

// The prompt leaves no room for an answer.
class PromptTooLong : public InvalidRequest {
 public:
  PromptTooLong(size_t tokens, int most, int context, bool estimated = false);
  size_t prompt_tokens;
  int max_prompt_tokens;
};

// The model computed numbers that are not finite. That is no fault of the request, and the engine
// goes on.
class ModelFailure : public Error {
 public:
  using Error::Error;
};

// The queue is full, other requests hold the memory, or the engine is draining: try again later.
class Overloaded : public Error {
 public:
  using Error::Error;
};

}  // namespace lanner
