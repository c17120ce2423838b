#pragma once

#include <string_view>

#include "checkpoint/checkpoint.h"
#include "checkpoint/dialect.h"

namespace lanner {

// A GGUF key, less its architecture's prefix, and the config key that means the same.
struct KeyPair {
  std::string_view gguf, config;
  GgufType type = GgufType::U32;
};

inline constexpr KeyPair kModelKeys[] = {
    {"block_count", "num_hidden_layers"},
    {"context_length", "max_position_embeddings"},
    {"embedding_length", "hidden_size"},
    {"feed_forward_length", "intermediate_size"},
    {"attention.head_count", "num_attention_heads"},
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.key_length", "head_dim"},
    {"attention.sliding_window", "sliding_window"},
    {"attention.shared_kv_layers", "num_kv_shared_layers"},
    {"embedding_length_per_layer_input", "hidden_size_per_layer_input"},
    {"expert_count", "num_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
    {"full_attention_interval", "full_attention_interval"},
    {"ssm.conv_kernel", "linear_conv_kernel_dim"},
    {"ssm.state_size", "linear_key_head_dim"},
    {"ssm.group_count", "linear_num_key_heads"},
    {"ssm.time_step_rank", "linear_num_value_heads"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps", GgufType::F32},
    {"attention.layer_norm_epsilon", "layer_norm_epsilon", GgufType::F32},
    {"attn_logit_softcapping", "attn_logit_softcapping", GgufType::F32},
    {"final_logit_softcapping", "final_logit_softcapping", GgufType::F32},
};

// Of rope_parameters.full_attention.
inline constexpr KeyPair kRopeKeys[] = {
    {"rope.freq_base", "rope_theta", GgufType::F32},
    {"rope.scaling.factor", "factor", GgufType::F32},
    {"rope.scaling.original_context_length", "original_max_position_embeddings"},
    {"rope.scaling.yarn_attn_factor", "attention_factor", GgufType::F32},
    {"rope.scaling.yarn_beta_fast", "beta_fast", GgufType::F32},
    {"rope.scaling.yarn_beta_slow", "beta_slow", GgufType::F32},
};

// A JSON merge patch of the config, for settings that GGUF has no key for.
inline constexpr std::string_view kConfigPatchKey = "lanner.config_patch";

// Throws if lanner lacks the family.
const FamilyDialect& dialect_of(const GgufMetadata& metadata);

// The config that checkpoint.h describes. `tensors` have their GGUF names, and only their shapes
// matter: GGUF leaves some settings to be told from them.
Config gguf_config(const GgufMetadata& metadata, const Tensors& tensors);

}  // namespace lanner
