#include "models/settings.h"

#include <limits>

#include "base/error.h"

namespace lanner::models {

float positive(const Config& config, std::string_view key, std::optional<float> fallback) {
  if (fallback && !config.has(key)) return *fallback;
  const double value = config.number(key);
  using Float = std::numeric_limits<float>;
  if (!(value >= Float::min() && value <= Float::max())) {
    config.reject(key, str("is {}, but must be a positive 32-bit float", value));
  }
  return static_cast<float>(value);
}

int size_within(const Config& config, std::string_view key, int least, int most) {
  const int size = config.size(key);
  if (size < least || size > most) {
    config.reject(key, str("is {}; lanner supports {} to {}", size, least, most));
  }
  return size;
}

Activation activation(const Config& config, std::string_view key, std::string_view fallback) {
  using enum Activation::Kind;
  static constexpr std::pair<std::string_view, Activation::Kind> kNames[] = {
      {"silu", Silu},         {"swish", Silu},         {"gelu", GeluErf},
      {"gelu_new", GeluTanh}, {"gelu_fast", GeluTanh}, {"gelu_pytorch_tanh", GeluTanh},
      {"relu2", ReluSquared},
  };
  const std::string wanted = config.string(key, fallback);
  for (const auto& [name, kind] : kNames) {
    if (name == wanted) return {kind};
  }
  config.reject(key, str("is \"{}\"; only SiLU, GELU and squared ReLU are supported", wanted));
}

Heads read_heads(const Config& config, std::string_view size_key, std::string_view kv_heads_key) {
  const Heads heads{.queries = config.size("num_attention_heads"),
                    .keys = config.size(kv_heads_key),
                    .size = config.size(size_key)};
  if (heads.size > kMaxHeadSize) {
    config.reject(size_key, str("is {}; the most supported is {}", heads.size, kMaxHeadSize));
  }
  if (heads.queries % heads.keys != 0) {
    config.reject(kv_heads_key, str("is {}, which does not divide num_attention_heads, {}",
                                    heads.keys, heads.queries));
  }
  return heads;
}

int experts_used(const Config& config) {
  const int used = config.size("num_experts_per_tok"), experts = config.size("num_experts");
  if (used > experts) {
    config.reject("num_experts_per_tok", str("is {}, but there are {} experts", used, experts));
  }
  return used;
}

}  // namespace lanner::models
