// Qwen3-MoE: Qwen3 with routed experts in place of most or all of its MLPs.

#include <algorithm>

#include "models/families.h"
#include "models/layers.h"

namespace lanner::models {
namespace {

bool is_dense(const Config& config, const Layer& layer) {
  const int step = config.has("decoder_sparse_step") ? config.size("decoder_sparse_step") : 1;
  return (layer.index + 1) % step != 0 ||
         std::ranges::count(config.integers("mlp_only_layers"), layer.index) != 0;
}

Value qwen3_mixture(Network& net, Value x, const Layer& layer) {
  const Config& config = net.config;
  if (is_dense(config, layer)) return dense_mlp(net, x, layer);
  ExpertsSpec experts =
      expert_stack(net, layer / "mlp.experts", config.size("moe_intermediate_size"),
                   activation(config, "hidden_act", "silu"));
  experts.renormalize = config.flag("norm_topk_prob");
  return net.experts(x, net.project(x, layer / "mlp.gate", config.size("num_experts")), experts);
}

}  // namespace

Value qwen3_moe(Network& net) { return pre_norm_decoder(net, {.head_norms = true}, qwen3_mixture); }

}  // namespace lanner::models
