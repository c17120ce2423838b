// Gemma 4's text model. A layer is
//
//   x += norm(attention(norm(x)))
//   x += norm(mlp(norm(x)))                        beside experts, in some sizes
//   x += norm(project(gelu(gate(x)) * p[layer]))   in sizes with per-layer inputs
//   x *= layer_scalar
//
// The last layers may have no keys or values of their own, and read those of a donor.

#include <cmath>
#include <numbers>

#include "base/error.h"
#include "models/families.h"
#include "models/families/gemma.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

class Gemma4 {
 public:
  explicit Gemma4(Network& net)
      : net_(net),
        config_(net.config),
        layers_(net.layers()),
        first_borrower_(std::ssize(layers_) - config_.size("num_kv_shared_layers", 0)),
        input_width_(config_.size("hidden_size_per_layer_input", 0)),
        gelu_(gemma_activation(config_)) {
    if (first_borrower_ < 1) config_.reject("num_kv_shared_layers", "leaves no layer with a cache");
    // "vision" concerns image tokens only.
    if (config_.string("use_bidirectional_attention", "vision") != "vision") {
      config_.reject("use_bidirectional_attention", "is set for text: not a text generator");
    }
  }

  Value build() {
    Value x = gemma_embedding(net_);
    std::optional<Value> inputs;  // of this layer and those after it
    if (input_width_ != 0) inputs = per_layer_inputs(x);

    for (const Layer& layer : layers_) {
      // No later layer stores anything, so only the rows that want logits need them.
      if (layer.index == first_borrower_) {
        x = net_.pick_rows(x);
        if (inputs) inputs = net_.pick_rows(*inputs);
      }
      Value y = self_attention(net_.rms_norm(x, layer / "input_layernorm"), layer);
      x = net_.add(x, net_.rms_norm(y, layer / "post_attention_layernorm"));
      y = net_.rms_norm(feed_forward(x, layer), layer / "post_feedforward_layernorm");
      if (inputs) {
        x = net_.add(x, y);
        y = gated_input(x, inputs->columns(0, input_width_), layer);
        inputs = inputs->columns(input_width_, inputs->width - input_width_);
      }
      x = net_.add(x, y, layer_scalar(layer));
    }
    return gemma_logits(net_, x);
  }

 private:
  // (norm(W e / sqrt(width)) + table[token] * sqrt(P)) / sqrt(2), for all layers side by side.
  Value per_layer_inputs(Value embedding) {
    const int64_t columns = std::ssize(layers_) * input_width_;
    // Dividing a norm's input by c is the same as multiplying its epsilon by c^2, and saves an op.
    NormSpec spec = net_.rms_spec();
    spec.epsilon *= static_cast<float>(net_.width);
    spec.gain = net_.vector("per_layer_projection_norm.weight", input_width_);
    const Value projected = net_.project(embedding, "per_layer_model_projection", columns);
    const Value normed = net_.norm(projected, spec, input_width_);

    const WeightId table = net_.weight(net_.checkpoint.matrix("embed_tokens_per_layer.weight",
                                                              config_.size("vocab_size"), columns));
    const Value looked_up = net_.embed(table, std::sqrt(static_cast<float>(input_width_)));
    return net_.add(normed, looked_up, 1 / std::numbers::sqrt2_v<float>);
  }

  Value self_attention(Value x, const Layer& layer) {
    const bool global = layer.window == 0;
    const Heads heads = global
                            ? read_heads(config_, "global_head_dim", "num_global_key_value_heads")
                            : read_heads(config_);
    const std::string attn = layer / "self_attn.";
    const auto project = [&](Value in, const char* name, int64_t outputs) {
      return net_.project(in, attn + name, outputs, net_.bias("attention_bias"));
    };

    Value q = project(x, "q_proj", heads.query_width());
    if (layer.index < first_borrower_) {
      Value k = project(x, "k_proj", heads.key_width());
      Value v =
          global && config_.flag("attention_k_eq_v") ? k : project(x, "v_proj", heads.key_width());
      q = net_.rms_norm(q, attn + "q_norm", heads.size);
      k = net_.rms_norm(k, attn + "k_norm", heads.size);
      v = net_.norm(v, net_.rms_spec(), heads.size);
      q = net_.rotate(q, layer, heads.size);
      k = net_.rotate(k, layer, heads.size);
      latest_cache_[layer.type] = net_.write_cache(k, v, heads.keys, layer.window);
    } else {
      if (!latest_cache_.contains(layer.type)) {
        config_.reject("num_kv_shared_layers", str("leaves no {} layer with a cache", layer.type));
      }
      for (const char* leftover : {"k_", "v_"}) net_.checkpoint.ignore(attn + leftover);
      q = net_.rotate(net_.rms_norm(q, attn + "q_norm", heads.size), layer, heads.size);
    }
    x = net_.attend({.queries = q, .cache = latest_cache_[layer.type], .scale = 1});
    return project(x, "o_proj", net_.width);
  }

  Value feed_forward(Value x, const Layer& layer) {
    const bool doubled = layer.index >= first_borrower_ && config_.flag("use_double_wide_mlp");
    const int inner = config_.size("intermediate_size") * (doubled ? 2 : 1);
    Value y = net_.rms_norm(x, layer / "pre_feedforward_layernorm");
    y = gated_mlp(net_, y, layer, inner, gelu_);
    if (!config_.flag("enable_moe_block")) return y;
    y = net_.rms_norm(y, layer / "post_feedforward_layernorm_1");
    return net_.add(y, net_.rms_norm(mixture(x, layer), layer / "post_feedforward_layernorm_2"));
  }

  Value mixture(Value x, const Layer& layer) {
    const int count = config_.size("num_experts");
    const float root = std::sqrt(static_cast<float>(net_.width));
    NormSpec router_norm = net_.rms_spec();
    router_norm.gain =
        net_.weight(map_values(net_.checkpoint.vector(layer / "router.scale", net_.width),
                               [root](float gain) { return gain / root; }));
    const Value scores = net_.project(net_.norm(x, router_norm), layer / "router.proj", count);

    ExpertsSpec experts =
        expert_stack(net_, layer / "experts", config_.size("moe_intermediate_size"), gelu_);
    experts.expert_scales = net_.vector(layer / "router.per_expert_scale", count);
    return net_.experts(net_.rms_norm(x, layer / "pre_feedforward_layernorm_2"), scores, experts);
  }

  Value gated_input(Value x, Value input, const Layer& layer) {
    x = net_.activate(net_.project(x, layer / "per_layer_input_gate", input.width), gelu_, input);
    x = net_.project(x, layer / "per_layer_projection", net_.width);
    return net_.rms_norm(x, layer / "post_per_layer_input_norm");
  }

  float layer_scalar(const Layer& layer) {
    const std::string name = layer / "layer_scalar";
    const float value = net_.checkpoint.vector(name, 1).floats()[0];
    if (!std::isfinite(value)) fail("{}: {} is {}", net_.checkpoint.source(), name, value);
    return value;
  }

  Network& net_;
  const Config& config_;
  const std::vector<Layer> layers_;
  const int64_t first_borrower_;  // layers from here on read a donor's cache
  const int input_width_;         // of one layer's own input; 0 for none
  const Activation gelu_;
  std::map<std::string, CacheId> latest_cache_;  // by layer type
};

}  // namespace

Value gemma4(Network& net) { return Gemma4(net).build(); }

}  // namespace lanner::models
