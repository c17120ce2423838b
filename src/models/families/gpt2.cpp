// GPT-2: learned positions, layer norms, biases everywhere, and an MLP with no gate.

#include <cmath>

#include "models/families.h"
#include "models/layers.h"

namespace lanner::models {
namespace {

Value self_attention(Network& net, Value x, const Layer& layer) {
  float scale = 1;
  if (net.config.flag("scale_attn_weights", true)) {
    scale /= std::sqrt(static_cast<float>(net.config.size("head_dim")));
  }
  if (net.config.flag("scale_attn_by_inverse_layer_idx")) {
    scale /= static_cast<float>(layer.index + 1);
  }
  x = net.project(x, layer / "attn.c_attn", int64_t{3} * net.width, Bias::Yes);
  x = attend_packed(net, x, layer, scale);
  return net.project(x, layer / "attn.c_proj", net.width, Bias::Yes);
}

Value gpt2_mlp(Network& net, Value x, const Layer& layer) {
  x = net.project(x, layer / "mlp.c_fc", net.config.size("intermediate_size"), Bias::Yes);
  x = net.activate(x, activation(net.config, "activation_function", "gelu_new"));
  return net.project(x, layer / "mlp.c_proj", net.width, Bias::Yes);
}

}  // namespace

Value gpt2(Network& net) {
  if (net.config.flag("add_cross_attention")) {
    net.config.reject("add_cross_attention", "is set, but lanner runs no encoder");
  }
  const int context = net.config.size("max_position_embeddings");
  const WeightId positions = net.weight(net.checkpoint.matrix("wpe.weight", context, net.width));

  Value x = net.embed_tokens("wte");
  x = net.add(x, net.embed_positions(positions));
  for (const Layer& layer : net.layers("h")) {
    x = net.add(x, self_attention(net, net.layer_norm(x, layer / "ln_1"), layer));
    x = net.add(x, gpt2_mlp(net, net.layer_norm(x, layer / "ln_2"), layer));
  }
  return net.logits(net.layer_norm(net.pick_rows(x), "ln_f"));
}

}  // namespace lanner::models
