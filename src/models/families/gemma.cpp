// Gemma 2 and 3: a norm before and after each block, and windows on most layers. EmbeddingGemma is
// Gemma 3 with attention both ways.

#include "models/families/gemma.h"

#include <cmath>

#include "models/family.h"
#include "models/files/gguf_config.h"
#include "models/files/layout.h"
#include "models/files/standard_config.h"

namespace lanner::models {
namespace {

Value sandwich_decoder(Network& net, AttentionSpec spec) {
  const Config& config = net.config;
  if (spec.causal && config.flag("use_bidirectional_attention")) {
    config.reject("use_bidirectional_attention", "is set: not a text generator");
  }
  spec.scale = 1 / std::sqrt(positive(config, "query_pre_attn_scalar"));

  Value x = gemma_embedding(net);
  net.for_each_layer("layers", [&](const Layer& layer) {
    Value y = attention(net, net.rms_norm(x, layer / "input_layernorm"), layer, spec);
    x = net.add(x, net.rms_norm(y, layer / "post_attention_layernorm"));
    y = net.rms_norm(x, layer / "pre_feedforward_layernorm");
    y = gated_mlp(net, y, layer, config.size("intermediate_size"), gemma_activation(config));
    x = net.add(x, net.rms_norm(y, layer / "post_feedforward_layernorm"));
  });
  if (const Config retrieval = config.section("retrieval");
      retrieval.string("pooling", "") == "mean") {
    return net.pool(net.rms_norm(x, "norm"));
  }
  return gemma_logits(net, x);
}

Value gemma2(Network& net) {
  return sandwich_decoder(net, {.softcap = positive(net.config, "attn_logit_softcapping", 0)});
}

Value gemma3(Network& net) {
  if (net.config.has("attn_logit_softcapping")) {
    net.config.reject("attn_logit_softcapping", "is set, but Gemma 3 caps no attention scores");
  }
  const bool causal = net.config.string("model_type") != "gemma_embedding";
  if (!causal && net.config.section("retrieval").string("pooling") == "score") {
    net.config.reject("architectures", "is a classifier, not an embedder");
  }
  return sandwich_decoder(net, {.head_norms = true, .causal = causal});
}

void complete_gemma3(const Config& given, Json& config) {
  if (given.flag("use_bidirectional_attention")) config["model_type"] = "gemma_embedding";
}

void gemma_from_safetensors(Tensors& tensors, const Config&) {
  for (auto& [name, weight] : tensors) {
    if (name.ends_with("norm.weight")) weight = plus_one(weight);
  }
}

// GGUF has no key for the scale of scores. It follows the head size, except in the 27B models.
void read_query_scalar(GgufConfigReader& file, int layers_of_27b) {
  const auto head_size = file.config["head_dim"].get<int64_t>();
  file.config["query_pre_attn_scalar"] =
      file.layers == layers_of_27b ? file.hidden / file.heads : head_size;
}

void read_gemma2(GgufConfigReader& file) {
  read_query_scalar(file, 46);
  // Its first GGUFs state no window, but it has the default one.
  if (file.config["sliding_window"].is_null()) file.config.erase("sliding_window");
}

void read_gemma3(GgufConfigReader& file) {
  read_query_scalar(file, 62);
  read_gemma_local_rope(file);
}

constexpr std::string_view kGemma3Defaults =
    R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
        "rope_local_base_freq": 1e4, "vocab_size": 262208, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
        "sliding_window": 4096, "sliding_window_pattern": 6,
        "tie_word_embeddings": true})";

GgufSpelling gemma_gguf(std::string_view architecture, void (*read)(GgufConfigReader&)) {
  return {
      .architecture = architecture,
      .names = {kGemmaNames, kDecoderNames},
      .keys = {kLogitCapKey, {"attn_logit_softcapping", "attn_logit_softcapping", GgufType::F32}},
      .unkeyed = R"({"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": null,
                         "attn_logit_softcapping": null, "final_logit_softcapping": null})",
      .read = read};
}

}  // namespace

Value gemma_embedding(Network& net) {
  return net.embed_tokens("embed_tokens", std::sqrt(static_cast<float>(net.width)));
}

Activation gemma_activation(const Config& config) {
  return activation(config, "hidden_activation", "gelu_pytorch_tanh");
}

Value gemma_logits(Network& net, Value x) {
  const Value logits = net.logits(net.rms_norm(net.pick_rows(x), "norm"));
  const float cap = positive(net.config, "final_logit_softcapping", 0);
  if (cap == 0 || net.config.has("retrieval")) return logits;
  return net.activate(logits, {Activation::Kind::Softcap, cap});
}

void read_gemma_local_rope(GgufConfigReader& file) {
  Json& rope = file.config["rope_parameters"][kSlidingLayer] = Json::object();
  const auto base = file.metadata.number(file.key("rope.freq_base_swa"));
  if (base) rope["rope_theta"] = *base;
}

extern const Family kGemma2{
    .model_types = {"gemma2"},
    .defaults = R"({"max_position_embeddings": 8192, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                    "vocab_size": 256000, "num_attention_heads": 8, "num_key_value_heads": 4,
                    "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096,
                    "sliding_window_pattern": 2, "attn_logit_softcapping": 50,
                    "final_logit_softcapping": 30, "tie_word_embeddings": true})",
    .from_safetensors = gemma_from_safetensors,
    .gguf = gemma_gguf("gemma2", read_gemma2),
    .build = gemma2,
};

extern const Family kGemma3{
    .model_types = {"gemma3", "gemma3_text"},
    .defaults = kGemma3Defaults,
    .complete_config = complete_gemma3,
    .from_safetensors = gemma_from_safetensors,
    .gguf = gemma_gguf("gemma3", read_gemma3),
    .build = gemma3,
};

extern const Family kGemmaEmbedding{
    .model_types = {"gemma_embedding"},
    .defaults = kGemma3Defaults,
    .is_encoder = true,
    .from_safetensors = gemma_from_safetensors,
    .gguf = gemma_gguf("gemma-embedding", read_gemma3),
    .build = gemma3,
};

}  // namespace lanner::models
