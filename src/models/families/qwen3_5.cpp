// Qwen3.5: Gated DeltaNet layers with a gated attention layer after every few, and either dense
// MLPs or routed experts beside a shared one.

#include "base/error.h"
#include "models/families.h"
#include "models/layers.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

constexpr Activation kSilu{Activation::Kind::Silu}, kSigmoid{Activation::Kind::Sigmoid};

// Two narrow projections of `x`, side by side from one matrix.
Value project_both(Network& net, Value x, const std::string& first, int first_outputs,
                   const std::string& second, int second_outputs) {
  const Weight a = net.checkpoint.matrix(first + ".weight", first_outputs, x.width);
  const Weight b = net.checkpoint.matrix(second + ".weight", second_outputs, x.width);
  return net.linear(x, {net.weight(concat_rows(str("{} and {}", a.name, b.name), {a, b}))});
}

int recurrent_size(const Config& config, std::string_view key, int least, int most) {
  const int size = config.size(key);
  if (size < least || size > most) {
    config.reject(key, str("is {}; lanner supports {} to {}", size, least, most));
  }
  return size;
}

Value delta_net(Network& net, Value x, const Layer& layer) {
  const Config& config = net.config;
  if (activation(config, "hidden_act", "silu").kind != kSilu.kind) {
    config.reject("hidden_act", "must be SiLU in a model with recurrent layers");
  }
  const int key_heads = config.size("linear_num_key_heads");
  const int heads = config.size("linear_num_value_heads");
  const int key_size = recurrent_size(config, "linear_key_head_dim", 1, kMaxDeltaHeadSize);
  const int value_size = recurrent_size(config, "linear_value_head_dim", 1, kMaxDeltaHeadSize);
  const int taps = recurrent_size(config, "linear_conv_kernel_dim", 2, kMaxConvTaps);
  const std::string own = layer / "linear_attn.";

  Value qkv = net.project(x, own + "in_proj_qkv",
                          int64_t{2} * key_heads * key_size + int64_t{heads} * value_size);
  const int keys = key_heads * key_size, values = heads * value_size;
  const Value gates = project_both(net, x, own + "in_proj_a", heads, own + "in_proj_b", heads);
  const Value z = net.project(x, own + "in_proj_z", values);
  const Weight filters = net.checkpoint.matrix(own + "conv1d.weight", qkv.width, taps);
  qkv = net.causal_conv(qkv, net.weight(transpose(map_values(filters, std::identity{}))));

  Value y = net.delta_rule({.queries = qkv.columns(0, keys),
                            .keys = qkv.columns(keys, keys),
                            .values = qkv.columns(2 * keys, values),
                            .decay = gates.columns(0, heads),
                            .strength = gates.columns(heads, heads),
                            .key_heads = key_heads,
                            .value_heads = heads,
                            .rates = net.vector(own + "A", heads),
                            .decay_biases = net.vector(own + "dt_bias", heads)});
  y = net.rms_norm(y, own + "norm", value_size);
  return net.project(net.activate(z, kSilu, y), own + "out_proj", net.width);
}

// The shared expert's gate scales its hidden layer, not its output, so that both kinds of expert
// end in a product with a residual.
Value add_experts(Network& net, Value stream, Value x, const Layer& layer) {
  const Config& config = net.config;
  const int count = config.size("num_experts"),
            inner = config.size("shared_expert_intermediate_size");
  const std::string shared = layer / "mlp.shared_expert";
  const Value scores = project_both(net, x, layer / "mlp.gate", count, shared + "_gate", 1);
  const Value share = net.activate(scores.columns(count, 1), kSigmoid);
  const Value gate = net.project(x, shared + ".gate_proj", inner);
  const Value up = net.project(x, shared + ".up_proj", inner);
  const Value hidden = net.multiply(net.activate(gate, kSilu, up), share);
  stream = net.add(stream, net.project(hidden, shared + ".down_proj", net.width));

  const ExpertsSpec experts =
      expert_stack(net, layer / "mlp.experts", config.size("moe_intermediate_size"), kSilu);
  return net.add(stream, net.experts(x, scores.columns(0, count), experts));
}

}  // namespace

Value qwen3_5(Network& net) {
  const bool has_experts = net.config.string("model_type") == "qwen3_5_moe";
  Value x = net.embed_tokens("embed_tokens");
  for (const Layer& layer : net.layers()) {
    Value y = net.rms_norm(x, layer / "input_layernorm");
    x = net.add(x, layer.type == "linear_attention"
                       ? delta_net(net, y, layer)
                       : attention(net, y, layer, {.head_norms = true, .gated = true}));
    if (layer.is_last) x = net.pick_rows(x);
    y = net.rms_norm(x, layer / "post_attention_layernorm");
    x = has_experts ? add_experts(net, x, y, layer) : net.add(x, dense_mlp(net, y, layer));
  }
  return net.logits(net.rms_norm(x, "norm"));
}

}  // namespace lanner::models
