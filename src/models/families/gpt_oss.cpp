// gpt-oss: attention sinks, alternating windows, and routed experts with a clamped activation.

#include "models/families.h"
#include "models/layers.h"

namespace lanner::models {
namespace {

Value gpt_oss_mixture(Network& net, Value x, const Layer& layer) {
  const Config& config = net.config;
  // The config's hidden_act says "silu", which the model does not use.
  const Activation swiglu{.kind = Activation::Kind::ClampedSwiglu,
                          .limit = positive(config, "swiglu_limit", 7),
                          .alpha = positive(config, "swiglu_alpha", 1.702F)};
  const ExpertsSpec experts =
      expert_stack(net, layer / "mlp.experts", config.size("intermediate_size"), swiglu, Bias::Yes);
  const Value scores = net.project(x, layer / "mlp.router", config.size("num_experts"), Bias::Yes);
  return net.experts(x, scores, experts);
}

}  // namespace

Value gpt_oss(Network& net) { return pre_norm_decoder(net, {.sinks = true}, gpt_oss_mixture); }

}  // namespace lanner::models
