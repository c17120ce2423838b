#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/error.h"
#include "base/token.h"

namespace lanner {

// Tokens are taken as they are. Text gets the model's prompt and special tokens.
using EmbedInput = std::variant<std::string, std::vector<Token>>;

struct EmbedRequest {
  std::vector<EmbedInput> inputs;
  // Cuts each input to this many tokens, or for -1 to the context. Without it, an input that is
  // too long throws PromptTooLong.
  std::optional<int> truncate;
  std::optional<bool> normalize;           // to length 1; by default, as the model's files say
  std::optional<int> dimensions;           // keeps the first so many, before normalizing
  std::optional<std::string> prompt_name;  // one of the model's own prompts, such as "query"
  std::string cache_owner, cache_salt;     // as in Request
  std::optional<std::string> adapter;      // likewise
};

struct Embeddings {
  int width = 0;
  std::vector<float> values;  // [inputs, width]
  int64_t prompt_tokens = 0;

  size_t size() const { return values.size() / width; }
  std::span<const float> operator[](size_t input) const {
    return std::span(values).subspan(input * width, width);
  }
};

struct RerankRequest {
  std::string query;
  std::vector<std::string> documents;
  std::optional<int> truncate;          // as above, for each pair; the longer text gives way first
  std::string cache_owner, cache_salt;  // as in Request
  std::optional<std::string> adapter;   // likewise
};

struct Relevance {
  std::vector<float> scores;  // one for each document, in their order; higher is better
  int64_t prompt_tokens = 0;
};

// Asked on the waiting thread, about every 50 ms. Returning false, or throwing, cancels the work.
using KeepWaiting = std::function<bool()>;

// By a KeepWaiting, or by Engine::cancel_all.
class Cancelled : public Error {
 public:
  using Error::Error;
};

}  // namespace lanner
