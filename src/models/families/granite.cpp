// Granite 3 and its dense successors: Llama with four multipliers. Granite 4.0-H has Mamba-2 in
// place of most attention, and may have routed experts beside its MLP.
//
//   x = embedding_multiplier * embed(token)
//   x += residual_multiplier * attention(norm(x))    scores are times attention_multiplier
//   x += residual_multiplier * mlp(norm(x))
//   logits = head(norm(x)) / logits_scaling

#include <cmath>

#include "base/error.h"
#include "models/family.h"
#include "models/files/gguf_config.h"
#include "models/files/gguf_keys.h"
#include "models/files/layout.h"
#include "models/files/standard_config.h"
#include "models/layers.h"
#include "models/mamba.h"
#include "models/routed.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

Value add_granite_mlp(Network& net, Value stream, Value x, const Layer& layer) {
  const Config& config = net.config;
  if (config.string("model_type") == "granite") return net.add(stream, dense_mlp(net, x, layer));
  const Activation curve = activation(config, "hidden_act", "silu");
  const int count = config.size("num_experts", 0);
  const std::string shared = layer / (count > 0 ? "mlp.shared_experts" : "mlp");
  stream =
      net.add(stream, gated_mlp(net, x, shared, config.size("shared_intermediate_size"), curve));
  if (count == 0) return stream;
  const ExpertsSpec experts =
      expert_stack(net, layer / "mlp.experts", config.size("intermediate_size"), curve);
  return net.add(stream, net.experts(x, net.project(x, layer / "mlp.gate", count), experts));
}

// The multipliers cost no op. The program's stream is x / residual_multiplier, to which each branch
// is added as it is; a norm of that stream equals the norm of x once its epsilon is divided by the
// multiplier's square. The final norm's gain takes the logits' divisor.
Value granite(Network& net) {
  const Config& config = net.config;
  const float residual = positive(config, "residual_multiplier");
  const float embedding = positive(config, "embedding_multiplier") / residual;
  NormSpec spec = net.rms_spec();
  spec.epsilon /= residual * residual;
  if (!std::isnormal(embedding) || !std::isnormal(spec.epsilon)) {
    config.reject("residual_multiplier", str("is {}, which is too far from 1", residual));
  }
  const auto norm = [&](Value x, const std::string& module, float divisor = 1) {
    const Weight gain = net.checkpoint.vector(module + ".weight", net.width);
    spec.gain = net.weight(map_values(gain, [divisor](float value) { return value / divisor; }));
    return net.norm(x, spec);
  };
  const AttentionSpec scores{.scale = positive(config, "attention_multiplier"),
                             .rope = config.string("model_type") == "granite" ||
                                     config.string("position_embedding_type", "") == "rope"};

  Value x = net.embed_tokens("embed_tokens", embedding);
  net.for_each_layer("layers", [&](const Layer& layer) {
    const Value y = norm(x, layer / "input_layernorm");
    x = net.add(
        x, layer.type == kLinearLayer ? mamba(net, y, layer) : attention(net, y, layer, scores));
    if (layer.is_last) x = net.pick_rows(x);
    x = add_granite_mlp(net, x, norm(x, layer / "post_attention_layernorm"), layer);
  });
  const bool has_logits = !config.has("retrieval");
  return net.logits(norm(x, "norm", has_logits ? positive(config, "logits_scaling") : 1));
}

// llama.cpp uses this key to turn rope off for the family.
constexpr std::string_view kHasRopeKey = "rope.scaling.finetuned";

void read_granite_scale(GgufConfigReader& file) {
  fill(file.config, "attention_multiplier", 1 / std::sqrt(file.config["head_dim"].get<double>()));
}

void read_granite(GgufConfigReader& file) {
  if (const std::string key = file.key(kHasRopeKey); file.metadata.boolean(key) == false) {
    fail("{}: {} is false, and lanner runs Granite only with rope", file.metadata.source(), key);
  }
  read_granite_scale(file);
}

void complete_granite_hybrid(const Config& given, Json& config) {
  if (activation(given, "hidden_act", "silu").kind != Activation::Kind::Silu) {
    given.reject("hidden_act", "must be SiLU in a model with recurrent layers");
  }
  for (Json& type : config["layer_types"]) {
    type = given.has("layer_types") ? hybrid_layer_type(type.get<std::string>()) : kLinearLayer;
  }
  if (!config["mamba_d_head"].is_number()) {
    config["mamba_d_head"] = int64_t{given.size("mamba_expand")} * given.size("hidden_size") /
                             given.size("mamba_n_heads");
  }
}

void granite_hybrid_from_safetensors(Tensors& tensors, const Config& config) {
  const std::string shared = config.size("num_experts", 0) > 0 ? ".mlp.shared_experts." : ".mlp.";
  rename_tensors(tensors, {{".block_sparse_moe.input_linear.", ".mlp.experts.gate_up_proj."},
                           {".block_sparse_moe.output_linear.", ".mlp.experts.down_proj."},
                           {".router.layer.", ".gate."},
                           {".router.", ".gate."},
                           {".block_sparse_moe.", ".mlp."},
                           {".shared_mlp.output_linear.", shared + "down_proj."}});
  for (int layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    const auto both = take(tensors, str("layers.{}.shared_mlp.input_linear.weight", layer));
    if (!both) continue;
    const std::string own = str("layers.{}{}", layer, shared);
    const int64_t half = both->rows / 2;
    tensors[own + "gate_proj.weight"] = labelled(slice_rows(*both, 0, half), "gate");
    tensors[own + "up_proj.weight"] = labelled(slice_rows(*both, half, both->rows - half), "up");
  }
  standardize_mamba(tensors, config);
}

void read_granite_hybrid(GgufConfigReader& file) {
  read_mamba(file);
  read_granite_scale(file);
  const bool has_rope = file.metadata.boolean(file.key(kHasRopeKey)).value_or(true);
  file.config["position_embedding_type"] = has_rope ? "rope" : "nope";
}

void write_granite_hybrid(GgufKeyWriter& file) {
  write_mamba(file);
  file.metadata.set_number(file.key(kHasRopeKey), GgufType::Bool,
                           file.config.string("position_embedding_type", "") == "rope");
}

std::vector<KeyPair> granite_keys(std::initializer_list<KeyPair> more = {}) {
  std::vector<KeyPair> keys = {{"embedding_scale", "embedding_multiplier", GgufType::F32},
                               {"attention.scale", "attention_multiplier", GgufType::F32},
                               {"residual_scale", "residual_multiplier", GgufType::F32},
                               {"logit_scale", "logits_scaling", GgufType::F32}};
  keys.insert(keys.end(), more);
  return keys;
}

}  // namespace

extern const Family kGranite{
    .model_types = {"granite"},
    .defaults = R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                    "use_sliding_window": false, "embedding_multiplier": 1,
                    "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1})",
    .gguf = {.architecture = "granite",
             .keys = granite_keys(),
             .interleaves_rope = true,
             .read = read_granite},
    .build = granite,
};

extern const Family kGraniteHybrid{
    .model_types = {"granitemoehybrid"},
    .defaults = R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                    "use_sliding_window": false, "embedding_multiplier": 1,
                    "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
                    "shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1,
                    "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2})",
    .aliases = {{"num_local_experts", "num_experts"}, {"layers_block_type", "layer_types"}},
    .other_layer_types = {kLinearLayer},
    .complete_config = complete_granite_hybrid,
    .from_safetensors = granite_hybrid_from_safetensors,
    .gguf = {.architecture = "granitehybrid",
             .names = {kMambaNames, kRoutedNames, kDecoderNames},
             .keys =
                 granite_keys({{"expert_shared_feed_forward_length", "shared_intermediate_size"}}),
             .interleaves_rope = true,
             .read = read_granite_hybrid,
             .write = write_granite_hybrid},
    .keep_precise = mamba_precision(),
    .build = granite,
};

}  // namespace lanner::models
