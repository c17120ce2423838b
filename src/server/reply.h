#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "api/request/reply_values.h"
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

  // Once this is true, the rest of the answer is cancelled and the reply ends.
  virtual bool is_complete() const { return false; }

  // Only a streamed reply gets these three.
  virtual std::string_view stream_type() const { return "text/event-stream; charset=utf-8"; }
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
  void write(std::string_view bytes) { written_ += bytes; }

 private:
  bool streamed_;
  std::string written_;
};

int64_t unix_time();
std::string iso_time(int64_t unix_seconds);

// Adds an entry of the `logprobs` of a chat completion or a response to the items of a JSON list.
// Entries are kept as text, since a tree of JSON takes ten times the memory.
void append_logprob(const Tokenizer& tokenizer, const ScoredToken& scored, std::string& items);
// Adds one item, after a comma if there are others.
void append_item(std::string_view item, std::string& items);
// Adds a member to the JSON of an object that has others. `items` are those of a list.
std::string with_list(const Json& object, std::string_view key, std::string_view items);
std::string logprob_json(float logprob);

}  // namespace lanner
