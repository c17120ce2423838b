#include "server/reply.h"

#include <ctime>

#include "base/json.h"
#include "base/os/calendar.h"
#include "text/tokenizer/tokenizer.h"

namespace lanner {
namespace {

// Leaves the object open.
void append_token(const Tokenizer& tokenizer, Token token, float logprob, std::string& out) {
  const std::string_view bytes = tokenizer.bytes(token);
  out.append(R"({"token":)").append(dump_json(bytes));
  out.append(R"(,"logprob":)").append(logprob_json(logprob)).append(R"(,"bytes":[)");
  for (const uint8_t byte : bytes) {
    if (out.back() != '[') out += ',';
    out += std::to_string(byte);
  }
  out += ']';
}

}  // namespace

void Reply::keep_alive() { written_ += ": keep-alive\n\n"; }

void Reply::fail(const ApiError& error) {
  send(error.body(ErrorShape::OpenAi));
  send("[DONE]");
}

void Reply::send(std::string_view data) {
  if (streamed_) written_.append("data: ").append(data).append("\n\n");
}

void Reply::send(std::string_view event, std::string_view data) {
  if (streamed_) written_.append("event: ").append(event).append("\n");
  send(data);
}

int64_t unix_time() { return std::time(nullptr); }

std::string iso_time(int64_t unix_seconds) {
  return format_time("%FT%TZ", unix_seconds, TimeZone::Utc);
}

void append_logprob(const Tokenizer& tokenizer, const ScoredToken& scored, std::string& items) {
  if (!items.empty()) items += ',';
  append_token(tokenizer, scored.token, scored.logprob, items);
  items += R"(,"top_logprobs":[)";
  for (const auto [token, logprob] : scored.top) {
    if (items.back() != '[') items += ',';
    append_token(tokenizer, token, logprob, items);
    items += '}';
  }
  items += "]}";
}

void append_item(std::string_view item, std::string& items) {
  items.append(items.empty() ? "" : ",").append(item);
}

std::string with_list(const Json& object, std::string_view key, std::string_view items) {
  std::string json = dump_json(object);
  json.back() = ',';
  json.reserve(json.size() + key.size() + items.size() + 6);
  json.append("\"").append(key).append("\":[").append(items).append("]}");
  return json;
}

std::string logprob_json(float logprob) { return dump_json(finite_logprob(logprob)); }

}  // namespace lanner
