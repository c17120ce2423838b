// Nemotron-H and Nemotron 3. Each layer is a single x += mixer(norm(x)), and the mixer is Mamba-2,
// attention without rope, an ungated MLP, or ungated routed experts beside a shared one.
#include <algorithm>

#include "base/error.h"
#include "models/family.h"
#include "models/files/gguf_config.h"
#include "models/files/gguf_keys.h"
#include "models/files/layout.h"
#include "models/files/standard_config.h"
#include "models/layers.h"
#include "models/mamba.h"
#include "models/routed.h"
#include "models/settings.h"

namespace lanner::models {
namespace {

constexpr const char *kMlpLayer = "mlp", *kExpertsLayer = "moe";

Value ungated_mlp(Network& net, Value x, const std::string& module, int inner) {
  const Bias bias = net.bias("mlp_bias");
  const Value hidden = net.activate(net.project(x, module + ".up_proj", inner, bias),
                                    activation(net.config, "mlp_hidden_act", "relu2"));
  return net.project(hidden, module + ".down_proj", net.width, bias);
}

// With moe_latent_size, the routed experts work on narrower rows.
Value add_nemotron_experts(Network& net, Value stream, Value x, const Layer& layer) {
  const Config& config = net.config;
  const int count = config.size("num_experts"), inner = config.size("moe_intermediate_size");
  const int latent = config.size("moe_latent_size", 0), width = latent > 0 ? latent : net.width;
  ExpertsSpec experts{
      .gate = net.projection(layer / "mlp.experts.up_proj", inner, width, Bias::No, count),
      .down = net.projection(layer / "mlp.experts.down_proj", width, inner, Bias::No, count),
      .activation = activation(config, "mlp_hidden_act", "relu2"),
      .count = experts_used(config)};
  const Value logits = route(net, x, layer, experts);
  stream = net.add(stream, ungated_mlp(net, x, layer / "mlp.shared_experts",
                                       config.size("moe_shared_expert_intermediate_size")));
  if (latent == 0) return net.add(stream, net.experts(x, logits, experts));

  const Bias bias = net.bias("mlp_bias");
  const Value narrow = net.project(x, layer / "mlp.fc1_latent_proj", latent, bias);
  return net.add(stream, net.project(net.experts(narrow, logits, experts),
                                     layer / "mlp.fc2_latent_proj", net.width, bias));
}

Value nemotron_layer(Network& net, Value stream, const Layer& layer) {
  const Value x = net.rms_norm(stream, layer / "input_layernorm");
  if (layer.type == kExpertsLayer) return add_nemotron_experts(net, stream, x, layer);
  if (layer.type == kLinearLayer) return net.add(stream, mamba(net, x, layer));
  if (layer.type == kFullLayer) return net.add(stream, attention(net, x, layer, {.rope = false}));
  return net.add(stream, ungated_mlp(net, x, layer / "mlp", net.config.size("intermediate_size")));
}

Value nemotron_predictor(Network& net, Value x, const Layer& layer) {
  x = nemotron_layer(net, x, layer);
  return add_nemotron_experts(net, x, net.rms_norm(x, layer / "post_attention_layernorm"), layer);
}

Value nemotron_h(Network& net) {
  if (activation(net.config, "mamba_hidden_act", "silu").kind != Activation::Kind::Silu) {
    net.config.reject("mamba_hidden_act", "must be SiLU");
  }
  Value x = net.embed_tokens("embed_tokens");
  net.for_each_layer("layers", [&](const Layer& layer) {
    const bool mixes_rows = layer.type == kLinearLayer || layer.type == kFullLayer;
    if (layer.is_last && !mixes_rows) x = net.pick_rows(x);
    x = nemotron_layer(net, x, layer);
    if (layer.is_last) x = net.pick_rows(x);
  });
  return net.logits(net.rms_norm(x, "norm"));
}

std::vector<std::string> nemotron_layer_types(const Config& given) {
  std::vector<std::string> types = given.strings("layer_types");
  if (types.empty()) types = given.strings("layers_block_type");
  std::ranges::transform(types, types.begin(), hybrid_layer_type);
  if (!types.empty()) return types;
  for (const char letter : given.string("hybrid_override_pattern")) {
    constexpr const char* kTypes[] = {kLinearLayer, kFullLayer, kMlpLayer, kExpertsLayer};
    const size_t kind = std::string_view("M*-E").find(letter);
    if (kind == std::string_view::npos) {
      given.reject("hybrid_override_pattern", "may have only M, *, - and E");
    }
    types.emplace_back(kTypes[kind]);
  }
  return types;
}

void complete_nemotron_h(const Config& given, Json& config) {
  const std::vector<std::string> types = nemotron_layer_types(given);
  if (types.empty() || types.size() > kMaxLayers) {
    given.reject("layers_block_type", str("must have 1 to {} layers", kMaxLayers));
  }
  config["layer_types"] = types;
  config["num_hidden_layers"] = types.size();
  if (given.has("use_bias")) config["mamba_proj_bias"] = given.flag("use_bias");
  // A GGUF has an architecture for each.
  const bool has_experts = std::ranges::count(types, kExpertsLayer) > 0;
  config["model_type"] = has_experts ? "nemotron_h_moe" : "nemotron_h";
  if (!has_experts) config["num_experts"] = config["num_experts_per_tok"] = nullptr;
}

// An MTP head is a layer of attention and one of experts, which become one, as they do in a GGUF.
void fold_nemotron_predictor(Tensors& tensors, const Config& config) {
  if (tensors.contains("mtp.layers.0.mixer.q_proj.weight") &&
      tensors.contains("mtp.layers.1.mixer.gate.weight")) {
    const std::string head = predictor_prefix(config);
    rename_tensors(tensors, {{"mtp.layers.0.norm.", head + "input_layernorm."},
                             {"mtp.layers.0.mixer.", head + "self_attn."},
                             {"mtp.layers.0.", head},
                             {"mtp.layers.1.norm.", head + "post_attention_layernorm."},
                             {"mtp.layers.1.mixer.", head + "mlp."},
                             {"mtp.layers.1.final_layernorm.", head + "shared_head.norm."}});
  }
  std::erase_if(tensors, [](const auto& entry) { return entry.first.starts_with("mtp."); });
}

void nemotron_h_from_safetensors(Tensors& tensors, const Config& config) {
  fold_nemotron_predictor(tensors, config);
  rename_tensors(tensors, {{"backbone.", ""},
                           {"embeddings.", "embed_tokens."},
                           {"embedding.", "embed_tokens."},
                           {"norm_f.", "norm."}});
  const std::vector<std::string> types = config.strings("layer_types");
  for (auto& [stored, weight] : std::exchange(tensors, {})) {
    std::string name = stored;
    if (const auto layer = layer_of(name); layer && *layer < std::ssize(types)) {
      const std::string prefix = str("layers.{}.", *layer), &type = types[*layer];
      const char* mixer = type == kLinearLayer ? "mamba" : type == kFullLayer ? "self_attn" : "mlp";
      if (name == prefix + "norm.weight") name = prefix + "input_layernorm.weight";
      if (name.starts_with(prefix + "mixer.")) name.replace(prefix.size(), 5, mixer);
    }
    if (name.ends_with(".experts.up_proj")) name += ".weight";
    tensors[name] = std::move(weight);
  }
  standardize_mamba(tensors, config);
}

constexpr NamePair kNemotronNames[] = {
    {"blk.#.post_attention_norm", "layers.#.post_attention_layernorm"},
    {"blk.#.ffn_latent_down", "layers.#.mlp.fc1_latent_proj"},
    {"blk.#.ffn_latent_up", "layers.#.mlp.fc2_latent_proj"}};

// A layer with an MLP or experts is one with a width for them.
void read_nemotron_h(GgufConfigReader& file) {
  Json& config = file.config;
  read_mamba(file);
  read_routing(file);
  config["mlp_bias"] =
      file.has_any_tensor(".ffn_up.bias") || file.has_any_tensor(".ffn_up_shexp.bias");
  const std::vector<int64_t> widths = file.by_layer("feed_forward_length");
  for (int layer = 0; layer < file.layers; ++layer) {
    if (widths[layer] == 0) continue;
    const bool routes = file.has_tensor(layer, "ffn_gate_inp.weight");
    config["layer_types"][layer] = routes ? kExpertsLayer : kMlpLayer;
    if (!routes) config["intermediate_size"] = widths[layer];
  }
}

void write_nemotron_h(GgufKeyWriter& file) {
  const Config& config = file.config;
  const bool has_mlps = std::ranges::count(config.strings("layer_types"), kMlpLayer) > 0;
  write_mamba(file);
  file.set_by_layer("feed_forward_length",
                    config.size(has_mlps ? "intermediate_size" : "moe_intermediate_size", 0),
                    {kMlpLayer, kExpertsLayer});
  if (config.has("num_experts")) write_routing(file);
}

Family nemotron_family(std::string_view name) {
  return {.model_types = {name},
          .defaults = R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
                          "num_hidden_layers": 1, "num_key_value_heads": 8, "head_dim": 128,
                          "mamba_n_heads": 128, "mamba_d_head": 64, "mamba_n_groups": 8,
                          "mamba_d_state": 128, "mamba_d_conv": 4, "scoring_func": "sigmoid",
                          "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
                          "n_shared_experts": 1})",
          .aliases = {{"layer_norm_epsilon", "rms_norm_eps"},
                      {"attention_head_dim", "head_dim"},
                      {"mamba_num_heads", "mamba_n_heads"},
                      {"mamba_head_dim", "mamba_d_head"},
                      {"n_groups", "mamba_n_groups"},
                      {"ssm_state_size", "mamba_d_state"},
                      {"conv_kernel", "mamba_d_conv"},
                      {"use_conv_bias", "mamba_conv_bias"},
                      {"mamba_dt_limit", "time_step_limit"},
                      {"n_routed_experts", "num_experts"}},
          .other_layer_types = {kLinearLayer, kMlpLayer, kExpertsLayer},
          .has_rope = false,
          .complete_config = complete_nemotron_h,
          .from_safetensors = nemotron_h_from_safetensors,
          .gguf = {.architecture = name,
                   .names = {kNemotronNames, kMambaNames, kRoutedNames, kDecoderNames},
                   .keys = {{"expert_shared_feed_forward_length",
                             "moe_shared_expert_intermediate_size"},
                            {"moe_latent_size", "moe_latent_size"}},
                   .unkeyed = R"({"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"})",
                   .read = read_nemotron_h,
                   .write = write_nemotron_h},
          .keep_precise = mamba_precision(),
          .build = nemotron_h,
          .predictor_layer = nemotron_predictor};
}

}  // namespace

extern const Family kNemotronH = nemotron_family("nemotron_h");
extern const Family kNemotronHMoe = nemotron_family("nemotron_h_moe");

}  // namespace lanner::models
