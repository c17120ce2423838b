#pragma once

#include <string_view>

#include "base/json.h"
#include "models/family.h"

namespace lanner {

inline constexpr KeyPair kModelKeys[] = {
    {"block_count", "num_hidden_layers"},
    {"context_length", "max_position_embeddings"},
    {"embedding_length", "hidden_size"},
    {"feed_forward_length", "intermediate_size"},
    {"attention.head_count", "num_attention_heads"},
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.key_length", "head_dim"},
    {"attention.sliding_window", "sliding_window"},
    {"expert_count", "num_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps", GgufType::F32},
    {"attention.layer_norm_epsilon", "layer_norm_epsilon", GgufType::F32},
};

// Of rope_parameters.full_attention.
inline constexpr KeyPair kRopeKeys[] = {
    {"rope.freq_base", "rope_theta", GgufType::F32},
    {"rope.scaling.factor", "factor", GgufType::F32},
    {"rope.scaling.original_context_length", "original_max_position_embeddings"},
    {"rope.scaling.yarn_beta_fast", "beta_fast", GgufType::F32},
    {"rope.scaling.yarn_beta_slow", "beta_slow", GgufType::F32},
};

// A JSON merge patch of the config, for settings that GGUF has no key for.
inline constexpr std::string_view kConfigPatchKey = "lanner.config_patch";

// Turns a GGUF's keys into a config.json. A family's `gguf.read` gets it with the shared keys read.
class GgufConfigReader {
 public:
  GgufConfigReader(const GgufMetadata& metadata, const Tensors& tensors);

  const GgufMetadata& metadata;
  const Tensors& tensors;  // under their GGUF names
  const Family& family;
  Json config = Json::object();
  int layers = 0, hidden = 0, heads = 0;

  // `name` with the architecture's prefix.
  std::string key(std::string_view name) const;
  // A size from 1 to `most`. Of one that differs by layer, the first layer's.
  int required(std::string_view name, int most = kMaxConfigSize) const;
  bool has_tensor(int layer, std::string_view role) const;
  bool has_any_tensor(std::string_view ending) const;
  // A key's value for each layer. It may hold one for all.
  std::vector<int64_t> by_layer(std::string_view name) const;

 private:
  void copy(std::span<const KeyPair> pairs, Json& into) const;
  void read_layer_count();
  void read_tensor_facts();
  void read_windows();
  void read_rope();
  std::optional<double> attention_factor(double stretch) const;
};

// The config that open_checkpoint.h describes. `tensors` have their GGUF names, and only their
// shapes matter: GGUF leaves some settings to be told from them.
Config gguf_config(const GgufMetadata& metadata, const Tensors& tensors);

}  // namespace lanner
