// ModernBERT: an encoder with rope, a layer norm before each block, gated MLPs, and windows on most
// layers.
#include "base/error.h"
#include "models/family.h"
#include "models/files/gguf_config.h"
#include "models/files/layout.h"
#include "models/files/standard_config.h"
#include "models/layers.h"
#include "models/settings.h"

namespace lanner::models {
namespace {

Value modern_norm(Network& net, Value x, const std::string& module) {
  if (net.config.flag("norm_bias")) return net.layer_norm(x, module);
  return net.norm(x, {.kind = NormSpec::Kind::Layer,
                      .epsilon = positive(net.config, "layer_norm_epsilon"),
                      .gain = net.vector(module + ".weight", x.width)});
}

Value modern_score(Network& net, Value x) {
  x = net.project(x, "head.dense", net.width, net.bias("classifier_bias"));
  x = net.activate(x, activation(net.config, "classifier_activation", "gelu"));
  return net.project(modern_norm(net, x, "head.norm"), "classifier", 1, Bias::Yes);
}

Value modernbert(Network& net) {
  const Config& config = net.config;
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    if (config.flag(key)) config.reject(key, "must be false");
  }
  std::string pooling = config.section("retrieval").string("pooling");
  const bool scores = pooling == "score";
  if (scores) {
    pooling = config.string("classifier_pooling");
    if (pooling != "cls" && pooling != "mean")
      config.reject("classifier_pooling", "must be cls or mean");
  }
  for (const char* head : {"head.", "decoder."}) net.checkpoint.ignore(head);  // of its pretraining

  Value x = modern_norm(net, net.embed_tokens("embed_tokens"), "embeddings.norm");
  net.for_each_layer("layers", [&](const Layer& layer) {
    Value y = layer.index == 0 ? x : modern_norm(net, x, layer / "input_layernorm");
    x = net.add(x, attention(net, y, layer, {.causal = false}));
    if (layer.is_last && pooling != "mean") x = net.pick_rows(x);
    y = modern_norm(net, x, layer / "post_attention_layernorm");
    x = net.add(x, gated_mlp(net, y, layer, config.size("intermediate_size"),
                             activation(config, "hidden_activation", "gelu")));
  });
  x = modern_norm(net, x, "norm");
  if (pooling == "mean") x = net.pool(x);
  return scores ? modern_score(net, x) : x;
}

// The first layer is a full one, where other families' periods end with it.
void complete_modernbert(const Config& given, Json& config) {
  config["sliding_window"] = given.size("local_attention");
  if (given.has("layer_types")) return;
  const int period = given.size("global_attn_every_n_layers");
  int layer = 0;
  for (Json& type : config["layer_types"]) type = layer++ % period ? kSlidingLayer : kFullLayer;
}

void modernbert_from_safetensors(Tensors& tensors, const Config&) {
  rename_tensors(tensors, {{"embeddings.tok_embeddings.", "embed_tokens."},
                           {"final_norm.", "norm."},
                           {".attn_norm.", ".input_layernorm."},
                           {".mlp_norm.", ".post_attention_layernorm."},
                           {".attn.Wo.", ".self_attn.o_proj."},
                           {".attn.", ".self_attn."},
                           {".mlp.Wo.", ".mlp.down_proj."}});
}

void split_modernbert(const Checkpoint& fused, Tensors& tensors) {
  const Config& config = fused.config();
  const int64_t width = read_heads(config).query_width(), inner = config.size("intermediate_size");
  for (int layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    split_rows(fused, tensors, str("layers.{}.self_attn.", layer), "Wqkv",
               {{"q_proj", width}, {"k_proj", width}, {"v_proj", width}});
    split_rows(fused, tensors, str("layers.{}.mlp.", layer), "Wi",
               {{"gate_proj", inner}, {"up_proj", inner}});
  }
}

constexpr NamePair kModernBertNames[] = {
    {"token_embd_norm", "embeddings.norm"},
    {"blk.#.attn_qkv", "layers.#.self_attn.Wqkv"},
    {"blk.#.ffn_up", "layers.#.mlp.Wi"},
    {"cls", "head.dense"},
    {"cls.norm", "head.norm"},
    {"cls.output", "classifier"},
};

void read_modernbert(GgufConfigReader& file) {
  constexpr int kClsPooling = 2;
  const GgufMetadata& metadata = file.metadata;
  Json& config = file.config;
  config["local_attention"] = file.required("attention.sliding_window");
  if (config.contains("sliding_window_pattern")) {
    config["global_attn_every_n_layers"] = config["sliding_window_pattern"];
  }
  config["rope_parameters"][kSlidingLayer]["rope_theta"] =
      metadata.number(file.key("rope.freq_base_swa")).value_or(1e4);
  // The converter files it with the RMS norms'.
  if (const auto epsilon = metadata.number(file.key("attention.layer_norm_rms_epsilon"))) {
    config["layer_norm_epsilon"] = *epsilon;
  }
  config["norm_bias"] = file.has_any_tensor("norm.bias");
  config["classifier_bias"] = file.tensors.contains("cls.bias");
  config["classifier_pooling"] =
      metadata.integer(file.key("classifier.pooling_type")) == kClsPooling ? "cls" : "mean";
  config["classifier_activation"] =
      metadata.string(file.key("classifier.activation")).value_or("gelu");
  config["hidden_activation"] = metadata.string(file.key("hidden_activation")).value_or("gelu");
}

}  // namespace

extern const Family kModernBert{
    .model_types = {"modernbert"},
    .defaults = R"({"max_position_embeddings": 8192, "layer_norm_epsilon": 1e-5,
                    "rope_theta": 160000, "rope_local_base_freq": 1e4, "local_attention": 128,
                    "global_attn_every_n_layers": 3, "classifier_pooling": "cls"})",
    .aliases = {{"norm_eps", "layer_norm_epsilon"},
                {"global_rope_theta", "rope_theta"},
                {"local_rope_theta", "rope_local_base_freq"}},
    .is_encoder = true,
    .complete_config = complete_modernbert,
    .from_safetensors = modernbert_from_safetensors,
    .gguf = {.architecture = "modern-bert",
             .names = {kModernBertNames, kDecoderNames},
             .read = read_modernbert},
    .split_tensors = split_modernbert,
    .build = modernbert,
};

}  // namespace lanner::models
