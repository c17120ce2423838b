#include "models/layers.h"

#include <cmath>

#include "base/error.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

// The first or second half of each head of a gated layer's q_proj.
Value project_halves(Network& net, Value x, const std::string& module, const Heads& heads,
                     Bias bias, int half) {
  const int64_t width = heads.query_width(), size = heads.size;
  const auto halves = [&](const Weight& both) {
    return gather_rows(both, width, [=](int64_t row) { return row + (row / size + half) * size; });
  };
  Projection own{net.weight(halves(net.checkpoint.matrix(module + ".weight", 2 * width, x.width)))};
  if (bias == Bias::Yes) {
    const Weight both =
        map_values(net.checkpoint.vector(module + ".bias", 2 * width), std::identity{});
    own.bias = net.weight(reshape(halves(reshape(both, 1)), width));
  }
  return net.linear(x, own);
}

}  // namespace

Value attention(Network& net, Value x, const Layer& layer, const AttentionSpec& spec) {
  const Heads heads = read_heads(net.config);
  const Bias usual = net.bias("attention_bias"), bias = spec.qkv_bias.value_or(usual);
  const std::string q_proj = layer / "self_attn.q_proj";
  Value q = spec.gated ? project_halves(net, x, q_proj, heads, bias, 0)
                       : net.project(x, q_proj, heads.query_width(), bias);
  Value k = net.project(x, layer / "self_attn.k_proj", heads.key_width(), bias);
  const Value v = net.project(x, layer / "self_attn.v_proj", heads.key_width(), bias);
  if (spec.head_norms) {
    q = net.rms_norm(q, layer / "self_attn.q_norm", heads.size);
    k = net.rms_norm(k, layer / "self_attn.k_norm", heads.size);
  }
  if (spec.position_scales) q = net.multiply(q, net.embed_positions(*spec.position_scales));
  if (spec.rope) {
    q = net.rotate(q, layer, heads.size);
    k = net.rotate(k, layer, heads.size);
  }

  Attend op{.queries = q,
            .cache = net.write_cache(k, v, heads.keys, spec.causal ? layer.window : 0),
            .scale = spec.scale.value_or(1 / std::sqrt(static_cast<float>(heads.size))),
            .softcap = spec.softcap,
            .causal = spec.causal};
  if (!spec.causal && layer.window > 0) op.window = layer.window / 2 + 1;
  op.blocks = spec.blocks;
  if (spec.sinks) op.sinks = net.vector(layer / "self_attn.sinks", heads.queries);
  Value y = net.attend(op);
  if (spec.gated) {
    y = net.activate(project_halves(net, x, q_proj, heads, bias, 1), {Activation::Kind::Sigmoid},
                     y);
  }
  return net.project(y, layer / "self_attn.o_proj", net.width, spec.output_bias.value_or(usual));
}

Value attend_packed(Network& net, Value qkv, const Layer& layer, float scale,
                    std::optional<WeightId> slopes) {
  const int width = qkv.width / 3;
  const Heads heads = read_heads(net.config);
  if (heads.query_width() != width || heads.key_width() != width) {
    net.config.reject("num_attention_heads",
                      str("is {}, but heads of {} must make up the hidden size, {}", heads.queries,
                          heads.size, width));
  }
  const CacheId cache = net.write_cache(qkv.columns(width, width), qkv.columns(2 * width, width),
                                        heads.keys, layer.window);
  return net.attend(
      {.queries = qkv.columns(0, width), .cache = cache, .scale = scale, .slopes = slopes});
}

Value gated_mlp(Network& net, Value x, const std::string& module, int64_t inner,
                const Activation& activation) {
  const Bias bias = net.bias("mlp_bias");
  const Value gate = net.project(x, module + ".gate_proj", inner, bias);
  const Value up = net.project(x, module + ".up_proj", inner, bias);
  return net.project(net.activate(gate, activation, up), module + ".down_proj", net.width, bias);
}

Value gated_mlp(Network& net, Value x, const Layer& layer, int inner,
                const Activation& activation) {
  return gated_mlp(net, x, layer / "mlp", inner, activation);
}

Value dense_mlp(Network& net, Value x, const Layer& layer) {
  return gated_mlp(net, x, layer, net.config.size("intermediate_size"),
                   activation(net.config, "hidden_act", "silu"));
}

ExpertsSpec expert_stack(Network& net, const std::string& module, int inner,
                         const Activation& activation, Bias bias) {
  const int used = experts_used(net.config), experts = net.config.size("num_experts");
  return {.gate = net.projection(module + ".gate_proj", inner, net.width, bias, experts),
          .up = net.projection(module + ".up_proj", inner, net.width, bias, experts),
          .down = net.projection(module + ".down_proj", net.width, inner, bias, experts),
          .activation = activation,
          .count = used};
}

Value pre_norm_stack(Network& net, const Block& mixer, const Block& mlp) {
  Value x = net.embed_tokens("embed_tokens");
  net.for_each_layer("layers", [&](const Layer& layer) {
    x = net.add(x, mixer(net, net.rms_norm(x, layer / "input_layernorm"), layer));
    // No other row reads what the last MLP computes.
    if (layer.is_last) x = net.pick_rows(x);
    x = net.add(x, mlp(net, net.rms_norm(x, layer / "post_attention_layernorm"), layer));
    x = net.add_image_features(x, layer);
  });
  return net.logits(net.rms_norm(x, "norm"));
}

Value pre_norm_decoder(Network& net, const AttentionSpec& spec, const Block& mlp) {
  const auto attend = [&](Network&, Value x, const Layer& layer) {
    return attention(net, x, layer, spec);
  };
  return pre_norm_stack(net, attend, mlp);
}

}  // namespace lanner::models
