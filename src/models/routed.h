// Routed experts as DeepSeek has them, which other families have taken over.
#pragma once

#include "models/family.h"
#include "models/network.h"

namespace lanner::models {

// The layer's `mlp.gate`, on normalized rows. It reads the config's scoring_func, topk_method,
// n_group, topk_group, norm_topk_prob and routed_scaling_factor into `experts`, and returns the
// logits for Builder::experts.
Value route(Network& net, Value x, const Layer& layer, ExpertsSpec& experts);

inline constexpr NamePair kRoutedNames[] = {
    {"blk.#.exp_probs_b.bias", "layers.#.mlp.gate.e_score_correction_bias"},
    {"blk.#.ffn_gate_shexp", "layers.#.mlp.shared_experts.gate_proj"},
    {"blk.#.ffn_up_shexp", "layers.#.mlp.shared_experts.up_proj"},
    {"blk.#.ffn_down_shexp", "layers.#.mlp.shared_experts.down_proj"},
};

// Those settings, from and to a GGUF's keys.
void read_routing(GgufConfigReader& file);
void write_routing(GgufKeyWriter& file);

}  // namespace lanner::models
