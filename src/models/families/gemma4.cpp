// Gemma 4's text model. A layer is
//
//   x += norm(attention(norm(x)))
//   x += norm(mlp(norm(x)))                        beside experts, in some sizes
//   x += norm(project(gelu(gate(x)) * p[layer]))   in sizes with per-layer inputs
//   x *= layer_scalar
//
// The last layers may have no keys or values of their own, and read those of a donor.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/json.h"
#include "models/families/gemma.h"
#include "models/family.h"
#include "models/files/gguf_config.h"
#include "models/files/gguf_keys.h"
#include "models/files/standard_config.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

int layers_with_caches(const Config& config) {
  return config.size("num_hidden_layers") - config.size("num_kv_shared_layers", 0);
}

class Gemma4 {
 public:
  explicit Gemma4(Network& net)
      : net_(net),
        config_(net.config),
        first_borrower_(layers_with_caches(config_)),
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

    net_.for_each_layer("layers", [&](const Layer& layer) {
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
    });
    return gemma_logits(net_, x);
  }

 private:
  // (norm(W e / sqrt(width)) + table[token] * sqrt(P)) / sqrt(2), for all layers side by side.
  Value per_layer_inputs(Value embedding) {
    const int64_t columns = int64_t{config_.size("num_hidden_layers")} * input_width_;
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
  const int64_t first_borrower_;  // layers from here on read a donor's cache
  const int input_width_;         // of one layer's own input; 0 for none
  const Activation gelu_;
  std::map<std::string, CacheId> latest_cache_;  // by layer type
};

Value gemma4(Network& net) { return Gemma4(net).build(); }

// Full-attention layers, of which the last layer is always one, have heads of their own. A config
// gives those by global_head_dim and num_global_key_value_heads, or in per_layer_config.
void complete_gemma4(const Config& given, Json& config) {
  config["layer_types"].back() = kFullLayer;
  if (!given.flag("attention_k_eq_v") || !given.has("num_global_key_value_heads")) {
    config["num_global_key_value_heads"] = given.size("num_key_value_heads");
  }
  if (!given.has("per_layer_config")) return;
  config["global_head_dim"] = given.size("head_dim");
  const Json types = config["layer_types"];
  const Config by_layer = given.section("per_layer_config");
  for (const auto& [key, value] : by_layer.json().items()) {
    const auto layer = static_cast<size_t>(layer_of(str(".{}.", key)).value_or(kMaxLayers));
    const Config own = by_layer.section(key);
    for (const auto& [name, global] :
         {std::pair{"head_dim", "global_head_dim"},
          std::pair{"num_key_value_heads", "num_global_key_value_heads"}}) {
      if (!own.has(name)) continue;
      if (layer < types.size() && types[layer] == kFullLayer) config[global] = own.size(name);
      config["per_layer_config"][key].erase(name);
    }
  }
}

// Some files store K and V weights for the layers that read a donor's cache.
void drop_unread_keys_and_values(Tensors& tensors, const Config& config) {
  const int first_borrower = layers_with_caches(config);
  std::erase_if(tensors, [&](const auto& entry) {
    const std::string& name = entry.first;
    return layer_of(name).value_or(0) >= first_borrower &&
           (name.find(".self_attn.k_") != name.npos || name.find(".self_attn.v_") != name.npos);
  });
}

// A GGUF keeps the router's scales as those of the experts' last matrices, and the rows of a scaled
// format have taken them in.
void arrange_gemma4(Tensors& tensors, const Config& config) {
  drop_unread_keys_and_values(tensors, config);
  for (int layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    const auto down = tensors.find(str("layers.{}.experts.down_proj.weight", layer));
    if (down == tensors.end() || !is_scaled(down->second.format)) continue;
    const std::string name = str("layers.{}.router.per_expert_scale", layer);
    const std::vector<float> ones(config.size("num_experts"), 1);
    tensors[name] = owned_weight(name, std::ssize(ones), ones);
  }
}

constexpr NamePair kGemma4Names[] = {
    {"per_layer_token_embd", "embed_tokens_per_layer"},
    {"per_layer_model_proj", "per_layer_model_projection"},
    {"per_layer_proj_norm", "per_layer_projection_norm"},
    {"blk.#.inp_gate", "layers.#.per_layer_input_gate"},
    {"blk.#.proj", "layers.#.per_layer_projection"},
    {"blk.#.post_norm", "layers.#.post_per_layer_input_norm"},
    {"blk.#.layer_output_scale.weight", "layers.#.layer_scalar"},
    {"blk.#.pre_ffw_norm_2", "layers.#.pre_feedforward_layernorm_2"},
    {"blk.#.post_ffw_norm_1", "layers.#.post_feedforward_layernorm_1"},
    {"blk.#.post_ffw_norm_2", "layers.#.post_feedforward_layernorm_2"},
    {"blk.#.ffn_gate_inp", "layers.#.router.proj"},
    {"blk.#.ffn_gate_inp.scale", "layers.#.router.scale"},
    {"blk.#.ffn_down_exps.scale", "layers.#.router.per_expert_scale"},
    {"blk.#.ffn_gate_exps", "layers.#.experts.gate_proj"},
    {"blk.#.ffn_up_exps", "layers.#.experts.up_proj"},
    {"blk.#.ffn_gate_up_exps", "layers.#.experts.gate_up_proj"},
    {"blk.#.ffn_down_exps", "layers.#.experts.down_proj"},
};

void read_gemma4(GgufConfigReader& file) {
  Json& config = file.config;
  read_gemma_local_rope(file);
  config["global_head_dim"] = file.required("attention.key_length");
  config["head_dim"] = file.required("attention.key_length_swa");
  config["enable_moe_block"] = config.contains("num_experts");
  if (!file.tensors.contains("rope_freqs.weight")) {
    fail("{}: the tensor rope_freqs.weight is missing", file.metadata.source());
  }
  config.emplace("hidden_size_per_layer_input", 0);
  const std::vector<int64_t> widths = file.metadata.integers(file.key("feed_forward_length"));
  config["use_double_wide_mlp"] = !widths.empty() && widths.back() != widths.front();

  const std::vector<int64_t> slides =
      file.metadata.integers(file.key("attention.sliding_window_pattern"));
  bool some_lack_values = false, full_layer_has_values = false;
  for (int layer = 0; layer < file.layers; ++layer) {
    const bool has_values = file.has_tensor(layer, "attn_v.weight");
    some_lack_values |= file.has_tensor(layer, "attn_k.weight") && !has_values;
    full_layer_has_values |= has_values && layer < std::ssize(slides) && slides[layer] == 0;
  }
  config["attention_k_eq_v"] = some_lack_values && !full_layer_has_values;

  const std::vector<int64_t> heads = file.metadata.integers(file.key("attention.head_count_kv"));
  if (heads.size() > 1 && heads.size() == slides.size()) {
    const size_t first_sliding = std::ranges::max_element(slides) - slides.begin();
    config["num_key_value_heads"] = heads[first_sliding];
    config["num_global_key_value_heads"] = heads.back();  // the last layer never slides
  }
}

void write_gemma4(GgufKeyWriter& file) {
  const Config& config = file.config;
  file.write_heads(config.size("global_head_dim"));
  for (const char* name :
       {"attention.key_length", "attention.value_length", "rope.dimension_count"}) {
    file.set_size(str("{}_swa", name), config.size("head_dim"));
  }
  file.set_size("attention.sliding_window", config.size("sliding_window", 0));
  file.set_size("embedding_length_per_layer_input", config.size("hidden_size_per_layer_input", 0));

  const int first_borrower = layers_with_caches(config);
  std::vector<double> slides, heads, widths;
  for (const std::string& type : config.strings("layer_types")) {
    const bool is_wide = config.flag("use_double_wide_mlp") && std::ssize(widths) >= first_borrower;
    const bool is_sliding = type == kSlidingLayer;
    slides.push_back(is_sliding);
    heads.push_back(config.size(is_sliding ? "num_key_value_heads" : "num_global_key_value_heads"));
    widths.push_back(config.size("intermediate_size") * (is_wide ? 2 : 1));
  }
  file.metadata.set_numbers(file.key("attention.sliding_window_pattern"), GgufType::Bool, slides);
  file.metadata.set_numbers(file.key("attention.head_count_kv"), GgufType::I32, heads);
  file.metadata.set_numbers(file.key("feed_forward_length"), GgufType::I32, widths);
}

}  // namespace

extern const Family kGemma4{
    .model_types = {"gemma4", "gemma4_text"},
    .defaults = R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
                    "rope_local_base_freq": 1e4, "vocab_size": 262144, "num_attention_heads": 8,
                    "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
                    "sliding_window": 512, "sliding_window_pattern": 6,
                    "hidden_size_per_layer_input": 256,
                    "tie_word_embeddings": true,
                    "rope_parameters": {"rope_type": "proportional",
                                        "partial_rotary_factor": 0.25}})",
    .aliases = {{"top_k_experts", "num_experts_per_tok"},
                {"expert_intermediate_size", "moe_intermediate_size"}},
    .complete_config = complete_gemma4,
    .from_safetensors = drop_unread_keys_and_values,
    .gguf = {.architecture = "gemma4",
             .names = {kGemma4Names, kGemmaNames, kDecoderNames},
             .keys = {kLogitCapKey,
                      {"attention.shared_kv_layers", "num_kv_shared_layers"},
                      {"embedding_length_per_layer_input", "hidden_size_per_layer_input"}},
             .unkeyed = R"({"hidden_activation": "gelu_pytorch_tanh"})",
             .read = read_gemma4,
             .arrange = arrange_gemma4,
             .write = write_gemma4,
             .tokenizer_model = "gemma4",
             .visible_tokens = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>",
                                "<|tool_response>", "<tool_response|>", "<|\"|>"}},
    .keep_precise = {.as_stored = {"per_layer_model_proj."}},
    .build = gemma4,
};

// The 12B has neither experts nor per-layer inputs. A GGUF calls it Gemma 4.
extern const Family kGemma4Unified = [] {
  Family family = kGemma4;
  family.model_types = {"gemma4_unified", "gemma4_unified_text"};
  family.defaults = R"({"max_position_embeddings": 262144, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
                        "rope_local_base_freq": 1e4, "vocab_size": 262144, "num_attention_heads": 8,
                        "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
                        "sliding_window": 1024, "sliding_window_pattern": 6,
                        "tie_word_embeddings": true,
                        "rope_parameters": {"rope_type": "proportional",
                                            "partial_rotary_factor": 0.25}})";
  return family;
}();

}  // namespace lanner::models
