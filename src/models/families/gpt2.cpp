// GPT-2: learned positions, layer norms, biases everywhere, and an MLP with no gate.

#include <cmath>

#include "base/json.h"
#include "models/family.h"
#include "models/files/layout.h"
#include "models/files/standard_config.h"
#include "models/layers.h"
#include "quant/views.h"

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

Value gpt2(Network& net) {
  if (net.config.flag("add_cross_attention")) {
    net.config.reject("add_cross_attention", "is set, but lanner runs no encoder");
  }
  const int context = net.config.size("max_position_embeddings");
  const WeightId positions = net.weight(net.checkpoint.matrix("wpe.weight", context, net.width));

  Value x = net.embed_tokens("wte");
  x = net.add(x, net.embed_positions(positions));
  net.for_each_layer("h", [&](const Layer& layer) {
    x = net.add(x, self_attention(net, net.layer_norm(x, layer / "ln_1"), layer));
    x = net.add(x, gpt2_mlp(net, net.layer_norm(x, layer / "ln_2"), layer));
  });
  return net.logits(net.layer_norm(net.pick_rows(x), "ln_f"));
}

void complete_gpt2(const Config& given, Json& config) {
  fill(config, "intermediate_size", 4 * given.size("hidden_size"));
}

// The matrices of its layers are stored as [inputs, outputs].
void gpt2_from_safetensors(Tensors& tensors, const Config&) {
  for (auto& [name, weight] : tensors) {
    if (name.find(".c_") == name.npos || !name.ends_with(".weight")) continue;
    if (!weight.changes.empty()) continue;  // an adapter has its halves the usual way round
    weight = labelled(transpose(weight), "transposed");
  }
}

constexpr NamePair kGpt2Names[] = {
    {"token_embd", "wte"},
    {"position_embd", "wpe"},
    {"output_norm", "ln_f"},
    {"output", "lm_head"},
    {"blk.#.attn_norm", "h.#.ln_1"},
    {"blk.#.attn_qkv", "h.#.attn.c_attn"},
    {"blk.#.attn_output", "h.#.attn.c_proj"},
    {"blk.#.ffn_norm", "h.#.ln_2"},
    {"blk.#.ffn_up", "h.#.mlp.c_fc"},
    {"blk.#.ffn_down", "h.#.mlp.c_proj"},
};

}  // namespace

extern const Family kGpt2{
    .model_types = {"gpt2"},
    .defaults = R"({"max_position_embeddings": 1024, "layer_norm_epsilon": 1e-5,
                    "vocab_size": 50257, "tie_word_embeddings": true})",
    .aliases = {{"n_embd", "hidden_size"},
                {"n_layer", "num_hidden_layers"},
                {"n_head", "num_attention_heads"},
                {"n_inner", "intermediate_size"},
                {"n_positions", "max_position_embeddings"}},
    .has_rope = false,
    .complete_config = complete_gpt2,
    .from_safetensors = gpt2_from_safetensors,
    .gguf = {.architecture = "gpt2",
             .names = {kGpt2Names},
             .unkeyed = R"({"activation_function": "gelu_new", "scale_attn_weights": true,
                            "scale_attn_by_inverse_layer_idx": false})"},
    .keep_precise = {.f32 = {"position_embd."}},
    .build = gpt2,
};

}  // namespace lanner::models
