// DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash: latent attention, and after a few dense layers,
// routed experts beside shared ones. GLM-4.5 has those experts with ordinary attention.
//
// A head's key is [k_b(latent), roped key] and its value v_b(latent), where the latent and the
// roped key are the same for all heads. Only those two are cached: k_b is applied to the queries
// instead, and v_b to what attention returns.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "models/family.h"
#include "models/files/gguf_config.h"
#include "models/files/gguf_keys.h"
#include "models/files/layout.h"
#include "models/files/standard_config.h"
#include "models/layers.h"
#include "models/rope.h"
#include "models/routed.h"
#include "models/settings.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

struct LatentShape {
  explicit LatentShape(const Config& config)
      : heads(config.size("num_attention_heads")),
        latent(size_within(config, "kv_lora_rank", 1, kMaxHeadSize)),
        plain(size_within(config, "qk_nope_head_dim", 1, kMaxHeadSize)),
        roped(size_within(config, "qk_rope_head_dim", 2, kMaxHeadSize)),
        value(config.size("v_head_dim")) {}

  int64_t heads;
  int latent, plain, roped, value;  // the widths of a head's parts
};

// Of a projection whose outputs are in stretches of `stride`, `count` from `first` of each. If they
// are `paired` for rope as 2i and 2i + 1, they come out as i and i + count / 2.
Value project_part(Network& net, Value x, const std::string& module, Bias bias, int64_t stretches,
                   int stride, int first, int count, bool paired = false) {
  const auto part = [&](const Weight& whole) {
    return gather_rows(whole, stretches * count, [=](int64_t row) {
      const int64_t at = row % count, half = count / 2;
      return row / count * stride + first + (paired ? at % half * 2 + at / half : at);
    });
  };
  const int64_t outputs = stretches * stride;
  Projection own{net.weight(part(net.checkpoint.matrix(module + ".weight", outputs, x.width)))};
  if (bias == Bias::Yes) {
    const Weight all =
        map_values(net.checkpoint.vector(module + ".bias", outputs), std::identity{});
    own.bias = net.weight(reshape(part(reshape(all, 1)), stretches * count));
  }
  return net.linear(x, own);
}

// Transformers gives these norms its default epsilon, whatever the config's is.
Value latent_norm(Network& net, Value x, const std::string& module) {
  return net.norm(x, {.epsilon = 1e-6F, .gain = net.vector(module + ".weight", x.width)});
}

// YaRN's gain applies to the whole score here, not only to the roped columns.
float latent_scale(const Config& config, const LatentShape& shape) {
  const Config rope = config.section("rope_parameters").section(kFullLayer);
  double gain = 1;
  if (rope.string("rope_type") != "default" && rope.number("mscale_all_dim", 0) != 0) {
    gain = yarn_gain(positive(rope, "factor"), positive(rope, "mscale_all_dim"));
  }
  return static_cast<float>(gain * gain / std::sqrt(shape.plain + shape.roped));
}

Value latent_attention(Network& net, Value x, const Layer& layer) {
  const Config& config = net.config;
  const LatentShape shape(config);
  const auto [heads, latent, plain, roped, value] = shape;
  const bool paired = config.flag("rope_interleave", true);
  const Bias bias = net.bias("attention_bias");
  const std::string own = layer / "self_attn.";
  const auto by_head = [&](Value in, const std::string& module, int outputs, int inputs) {
    const WeightId stack = net.projection(own + module, outputs, inputs, Bias::No, heads).weight;
    return net.head_linear(in, static_cast<int>(heads), stack);
  };

  const std::string kv_proj = own + "kv_a_proj_with_mqa";
  const Value values = project_part(net, x, kv_proj, bias, 1, latent + roped, 0, latent);
  const Value key = project_part(net, x, kv_proj, bias, 1, latent + roped, latent, roped, paired);
  const int rank = config.size("q_lora_rank", 0);
  if (rank > 0) {
    x = latent_norm(net, net.project(x, own + "q_a_proj", rank, bias), own + "q_a_layernorm");
  }
  const std::string q_proj = own + (rank > 0 ? "q_b_proj" : "q_proj");
  const Value q_plain = project_part(net, x, q_proj, Bias::No, heads, plain + roped, 0, plain);
  const Value q_roped =
      project_part(net, x, q_proj, Bias::No, heads, plain + roped, plain, roped, paired);

  Attend op{.scale = latent_scale(config, shape)};
  op.value_queries = by_head(q_plain, "k_b_proj", latent, plain);
  op.queries = net.rotate(q_roped, layer, roped);
  const Value turned = net.rotate(key, layer, roped);
  op.cache = net.write_cache(turned, latent_norm(net, values, own + "kv_a_layernorm"), 1);
  return net.project(by_head(net.attend(op), "v_b_proj", value, latent), own + "o_proj", net.width,
                     bias);
}

bool has_dense_mlp(const Config& config, int layer) {
  const std::vector<std::string> types = config.strings("mlp_layer_types");
  return layer < std::ssize(types) && types[layer] == "dense";
}

// The shared experts come first, so that both kinds end in a product with a residual.
Value add_deepseek_mlp(Network& net, Value stream, const Layer& layer) {
  const Config& config = net.config;
  const Value x = net.rms_norm(stream, layer / "post_attention_layernorm");
  if (has_dense_mlp(config, layer.index)) return net.add(stream, dense_mlp(net, x, layer));

  const Activation curve = activation(config, "hidden_act", "silu");
  const int inner = config.size("moe_intermediate_size");
  ExpertsSpec experts = expert_stack(net, layer / "mlp.experts", inner, curve);
  const Value logits = route(net, x, layer, experts);
  if (const int64_t shared = config.size("n_shared_experts", 0); shared > 0) {
    stream =
        net.add(stream, gated_mlp(net, x, layer / "mlp.shared_experts", shared * inner, curve));
  }
  return net.add(stream, net.experts(x, logits, experts));
}

Value deepseek_layer(Network& net, Value x, const Layer& layer) {
  const Config& config = net.config;
  const Value y = net.rms_norm(x, layer / "input_layernorm");
  x = net.add(x,
              config.string("model_type") != "glm4_moe"
                  ? latent_attention(net, y, layer)
                  : attention(net, y, layer,
                              {.output_bias = Bias::No, .head_norms = config.flag("use_qk_norm")}));
  if (layer.is_last) x = net.pick_rows(x);
  return add_deepseek_mlp(net, x, layer);
}

Value deepseek(Network& net) {
  const Config& config = net.config;
  if (config.size("moe_layer_freq", 1) != 1) config.reject("moe_layer_freq", "must be 1");
  if (config.has("index_topk"))
    config.reject("index_topk", "asks for an indexer, which lanner lacks");
  const Config rope = config.section("rope_parameters").section(kFullLayer);
  if (rope.number("llama_4_scaling_beta", 0) != 0) {
    rope.reject("llama_4_scaling_beta", "must be 0 in this family");
  }
  Value x = net.embed_tokens("embed_tokens");
  net.for_each_layer("layers", [&](const Layer& layer) { x = deepseek_layer(net, x, layer); });
  return net.logits(net.rms_norm(x, "norm"));
}

void complete_glm4_moe(const Config& given, Json& config) {
  const int layers = given.size("num_hidden_layers");
  config["layer_types"] = std::vector<std::string>(layers, kFullLayer);
  std::vector<std::string> types = given.strings("mlp_layer_types");
  if (types.empty()) {
    const int dense = given.size("first_k_dense_replace", 0);
    for (int layer = 0; layer < layers; ++layer)
      types.emplace_back(layer < dense ? "dense" : "sparse");
  }
  if (std::ranges::count(types, "dense") + std::ranges::count(types, "sparse") != layers ||
      std::ssize(types) != layers) {
    given.reject("mlp_layer_types",
                 str("must be \"dense\" or \"sparse\" for each of {} layers", layers));
  }
  config["mlp_layer_types"] = types;
}

void complete_deepseek(const Config& given, Json& config) {
  complete_glm4_moe(given, config);
  config["head_dim"] = given.size("qk_rope_head_dim");  // what rope sees
  config["num_key_value_heads"] = 1;
}

// For each head, kv_b_proj has the rows of its key, and then those of its value. Only the first
// GGUFs keep it so.
void split_latent_projections(Tensors& tensors, const Config& config) {
  const auto [heads, latent, plain, roped, value] = LatentShape(config);
  for (auto entry = tensors.begin(); entry != tensors.end();) {
    constexpr std::string_view kFused = "kv_b_proj.weight";
    if (!entry->first.ends_with(kFused)) {
      ++entry;
      continue;
    }
    const std::string prefix = entry->first.substr(0, entry->first.size() - kFused.size());
    const Weight fused = entry->second;
    entry = tensors.erase(entry);
    if (fused.rows != heads * (plain + value) || fused.cols != latent) {
      fail("{} has shape [{}, {}], but the config implies [{}, {}]", fused.name, fused.rows,
           fused.cols, heads * (plain + value), latent);
    }
    Weight keys = rows_of_each_head(fused, heads, 0, plain);
    if (is_quantized(keys.format)) keys = map_values(keys, std::identity{});
    tensors.try_emplace(prefix + "k_b_proj.weight", labelled(transpose(keys, heads), "k"));
    tensors.try_emplace(prefix + "v_b_proj.weight",
                        labelled(rows_of_each_head(fused, heads, plain, value), "v"));
  }
}

constexpr NamePair kLatentNames[] = {
    {"blk.#.attn_q_a", "layers.#.self_attn.q_a_proj"},
    {"blk.#.attn_q_a_norm", "layers.#.self_attn.q_a_layernorm"},
    {"blk.#.attn_q_b", "layers.#.self_attn.q_b_proj"},
    {"blk.#.attn_kv_a_mqa", "layers.#.self_attn.kv_a_proj_with_mqa"},
    {"blk.#.attn_kv_a_norm", "layers.#.self_attn.kv_a_layernorm"},
    {"blk.#.attn_kv_b", "layers.#.self_attn.kv_b_proj"},
    {"blk.#.attn_k_b", "layers.#.self_attn.k_b_proj"},
    {"blk.#.attn_v_b", "layers.#.self_attn.v_b_proj"},
};
constexpr NamePair kGlm4MoeNames[] = {
    {"blk.#.post_attention_norm", "layers.#.post_attention_layernorm"}};

// It holds a tenth of mscale_all_dim, which is taken to equal mscale.
constexpr std::string_view kTenthOfStrengthKey = "rope.scaling.yarn_log_multiplier";

void read_deepseek_mlps(GgufConfigReader& file) {
  read_routing(file);
  file.config["first_k_dense_replace"] =
      file.metadata.integer(file.key("leading_dense_block_count")).value_or(0);
}

void read_glm4_moe(GgufConfigReader& file) {
  read_deepseek_mlps(file);
  file.config["use_qk_norm"] =
      file.has_tensor(0, "attn_q_norm.weight") || file.has_tensor(0, "attn_k_norm.weight");
}

void read_deepseek(GgufConfigReader& file) {
  const GgufMetadata& metadata = file.metadata;
  Json& config = file.config;
  read_deepseek_mlps(file);
  // The first GGUFs of DeepSeek V3 and R1 have no keys for their groups.
  if (!metadata.has(file.key("expert_group_count")) && file.layers == 61 &&
      config["num_experts"] == 256) {
    config["n_group"] = 8;
    config["topk_group"] = 4;
  }

  const std::string_view ending = metadata.has(file.key("attention.key_length_mla")) ? "_mla" : "";
  const int roped = file.required("rope.dimension_count");
  config["qk_rope_head_dim"] = roped;
  config["qk_nope_head_dim"] = file.required(str("attention.key_length{}", ending)) - roped;
  config["v_head_dim"] = file.required(str("attention.value_length{}", ending));
  fill(config, "q_lora_rank", 0);
  const double tenth = metadata.number(file.key(kTenthOfStrengthKey)).value_or(0);
  for (Json& rope : config["rope_parameters"]) {
    rope["partial_rotary_factor"] = 1;
    rope["mscale"] = rope["mscale_all_dim"] = std::round(tenth * 1e7) / 1e6;
    rope["llama_4_scaling_beta"] =
        metadata.number(file.key("attention.temperature_scale")).value_or(0);
  }
}

void write_deepseek_mlps(GgufKeyWriter& file) {
  const std::vector<std::string> types = file.config.strings("mlp_layer_types");
  file.set_size("leading_dense_block_count",
                static_cast<double>(std::ranges::find(types, "sparse") - types.begin()));
  write_routing(file);
}

void write_deepseek(GgufKeyWriter& file) {
  const auto [heads, latent, plain, roped, value] = LatentShape(file.config);
  write_deepseek_mlps(file);
  file.set_size("vocab_size", file.config.size("vocab_size"));
  file.set_size("attention.key_length", latent + roped);
  file.set_size("attention.value_length", latent);
  file.set_size("attention.key_length_mla", plain + roped);
  file.set_size("attention.value_length_mla", value);
  file.metadata.set_number(file.key(kTenthOfStrengthKey), GgufType::F32,
                           file.rope(kFullLayer).number("mscale_all_dim", 0) / 10);
}

constexpr std::string_view kDeepseekUnkeyed =
    R"({"hidden_act": "silu", "rope_interleave": true, "mlp_layer_types": null})";

Family latent_family(std::vector<std::string_view> model_types, std::string_view defaults) {
  return {.model_types = std::move(model_types),
          .defaults = defaults,
          .aliases = {{"n_routed_experts", "num_experts"}},
          .complete_config = complete_deepseek,
          .from_safetensors = split_latent_projections,
          .gguf = {.architecture = "deepseek2",
                   .names = {kLatentNames, kRoutedNames, kDecoderNames},
                   .keys = {{"attention.q_lora_rank", "q_lora_rank"},
                            {"attention.kv_lora_rank", "kv_lora_rank"}},
                   .unkeyed = kDeepseekUnkeyed,
                   .read = read_deepseek,
                   .arrange = split_latent_projections,
                   .write = write_deepseek},
          .build = deepseek,
          .predictor_layer = deepseek_layer};
}

}  // namespace

// It reads the GGUFs of all three.
extern const Family kDeepseek =
    latent_family({"deepseek_v3", "kimi_k2"},
                  R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                      "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
                      "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 3,
                      "num_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,
                      "scoring_func": "sigmoid", "n_group": 8, "topk_group": 4,
                      "norm_topk_prob": true, "routed_scaling_factor": 2.5})");

extern const Family kDeepseekV2 =
    latent_family({"deepseek_v2"},
                  R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                      "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
                      "qk_rope_head_dim": 64, "v_head_dim": 128, "num_experts": 64,
                      "n_shared_experts": 2, "scoring_func": "softmax"})");

extern const Family kGlm4MoeLite =
    latent_family({"glm4_moe_lite"},
                  R"({"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "rope_theta": 1e4,
                      "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
                      "qk_rope_head_dim": 64, "v_head_dim": 256, "first_k_dense_replace": 1,
                      "num_experts": 64, "num_experts_per_tok": 4, "n_shared_experts": 1,
                      "scoring_func": "sigmoid", "n_group": 1, "topk_group": 1,
                      "norm_topk_prob": true, "routed_scaling_factor": 1.8})");

extern const Family kGlm4Moe{
    .model_types = {"glm4_moe"},
    .defaults = R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e4,
                    "num_key_value_heads": 8, "partial_rotary_factor": 0.5,
                    "first_k_dense_replace": 1, "num_experts": 128, "num_experts_per_tok": 8,
                    "n_shared_experts": 1, "scoring_func": "sigmoid", "n_group": 1,
                    "topk_group": 1, "norm_topk_prob": true})",
    .aliases = {{"n_routed_experts", "num_experts"}},
    .complete_config = complete_glm4_moe,
    .gguf = {.architecture = "glm4moe",
             .names = {kGlm4MoeNames, kRoutedNames, kDecoderNames},
             .unkeyed = kDeepseekUnkeyed,
             .read = read_glm4_moe,
             .write = write_deepseek_mlps},
    .build = deepseek,
    .predictor_layer = deepseek_layer,
};

}  // namespace lanner::models
