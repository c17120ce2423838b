#include "server/reply.h"

#include <ctime>
#include <random>

#include "base/json.h"
#include "text/tokenizer/tokenizer.h"

namespace lanner {
namespace {

constexpr int kIdCharacters = 24;
constexpr float kLowestLogprob = -9999;

Json describe_token(const Tokenizer& tokenizer, Token token, float logprob) {
  const std::string_view bytes = tokenizer.bytes(token);
  return {{"token", bytes},
          {"logprob", finite_logprob(logprob)},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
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

std::string new_id(std::string_view prefix) {
  constexpr std::string_view kAlphabet =
      "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  std::random_device entropy;
  std::mt19937_64 random(uint64_t{entropy()} << 32 | entropy());
  std::string id(prefix);
  for (int i = 0; i < kIdCharacters; ++i) id += kAlphabet[random() % kAlphabet.size()];
  return id;
}

int64_t unix_time() { return std::time(nullptr); }

float finite_logprob(float logprob) { return logprob > kLowestLogprob ? logprob : kLowestLogprob; }

Json describe_logprob(const Tokenizer& tokenizer, const ScoredToken& scored) {
  Json entry = describe_token(tokenizer, scored.token, scored.logprob);
  Json& top = entry["top_logprobs"] = Json::array();
  for (const auto [token, logprob] : scored.top) {
    top.push_back(describe_token(tokenizer, token, logprob));
  }
  return entry;
}

}  // namespace lanner
