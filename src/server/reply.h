#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "base/json_fwd.h"
#include "engine/stream.h"
#include "server/api_error.h"

namespace lanner {

class Tokenizer;

// Writes the engine's events in one dialect: as server-sent events, or as one JSON body at the end.
class Reply {
 public:
  explicit Reply(bool streamed) : streamed_(streamed) {}
  virtual ~Reply() = default;

  // One stream for each prompt.
  virtual void begin(std::span<const Stream> streams) = 0;
  // Choices are numbered across the prompts.
  virtual void add(Event event) = 0;
  virtual void end(const Usage& usage) = 0;

  // Only a streamed reply gets these two.
  virtual void keep_alive();
  virtual void fail(const ApiError& error);

  bool streamed() const { return streamed_; }
  // What has been written since the last call.
  std::string take() { return std::exchange(written_, {}); }

 protected:
  // These two write nothing unless the reply is streamed.
  void send(std::string_view data);
  void send(std::string_view event, std::string_view data);
  void set_body(std::string json) { written_ = std::move(json); }

 private:
  bool streamed_;
  std::string written_;
};

// Such as "call_" and 24 random letters and digits.
std::string new_id(std::string_view prefix);
int64_t unix_time();

// JSON has no infinities.
float finite_logprob(float logprob);
// An entry of the `logprobs` of a chat completion or a response.
Json describe_logprob(const Tokenizer& tokenizer, const ScoredToken& scored);

}  // namespace lanner
