// Qwen2 and 2.5 are Llama with biases on queries, keys and values. Qwen3 has a norm on each query
// and key instead, and Qwen3-MoE has routed experts in place of most or all of its MLPs.
// Qwen3-VL is Qwen3 with a tower.

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "models/family.h"
#include "models/files/gguf_config.h"
#include "models/files/gguf_keys.h"
#include "models/files/standard_config.h"
#include "models/layers.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

Value qwen2(Network& net) {
  return pre_norm_decoder(net, {.qkv_bias = Bias::Yes, .output_bias = Bias::No}, dense_mlp);
}

Value qwen3(Network& net) { return pre_norm_decoder(net, {.head_norms = true}, dense_mlp); }

bool is_dense(const Config& config, const Layer& layer) {
  const int step = config.has("decoder_sparse_step") ? config.size("decoder_sparse_step") : 1;
  return (layer.index + 1) % step != 0 ||
         std::ranges::count(config.integers("mlp_only_layers"), layer.index) != 0;
}

Value qwen3_mixture(Network& net, Value x, const Layer& layer) {
  const Config& config = net.config;
  if (is_dense(config, layer)) return dense_mlp(net, x, layer);
  ExpertsSpec experts =
      expert_stack(net, layer / "mlp.experts", config.size("moe_intermediate_size"),
                   activation(config, "hidden_act", "silu"));
  experts.renormalize = config.flag("norm_topk_prob");
  return net.experts(x, net.project(x, layer / "mlp.gate", config.size("num_experts")), experts);
}

Value qwen3_moe(Network& net) { return pre_norm_decoder(net, {.head_norms = true}, qwen3_mixture); }

// The first max_window_layers layers have no window. Qwen3-MoE's configs have that key too, but its
// model ignores it.
void complete_qwen_windows(const Config& given, Json& config) {
  if (!given.strings("layer_types").empty()) return;
  const int full = std::min(given.size("max_window_layers", 0), given.size("num_hidden_layers"));
  for (int layer = 0; layer < full; ++layer) config["layer_types"][layer] = kFullLayer;
}

// A GGUF's window, if it states one, is that of every layer.
void read_qwen(GgufConfigReader& file) { file.config["max_window_layers"] = 0; }

void read_qwen3_moe(GgufConfigReader& file) {
  file.config["norm_topk_prob"] = true;
  for (int layer = 0; layer < file.layers; ++layer) {
    if (file.has_tensor(layer, "ffn_up.weight")) file.config["mlp_only_layers"].push_back(layer);
  }
}

// The published experts are [inputs, outputs], and only their shapes say so.
void qwen3_vl_moe_from_safetensors(Tensors& tensors, const Config& config) {
  const int hidden = config.size("hidden_size"), inner = config.size("moe_intermediate_size");
  for (int layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    const auto in = tensors.find(str("layers.{}.mlp.experts.gate_up_proj", layer));
    const auto out = tensors.find(str("layers.{}.mlp.experts.down_proj", layer));
    if (in == tensors.end() || out == tensors.end()) continue;
    if (in->second.cols == hidden && out->second.cols == inner) continue;
    for (Weight* stack : {&in->second, &out->second}) {
      *stack = transpose(*stack, config.size("num_experts"));
    }
  }
}

void write_qwen3_vl(GgufKeyWriter& file) { file.write_rope_sections(); }

}  // namespace

extern const Family kQwen2{
    .model_types = {"qwen2"},
    .defaults = R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                    "use_sliding_window": false, "sliding_window": 4096,
                    "max_window_layers": 28})",
    .complete_config = complete_qwen_windows,
    .gguf = {.architecture = "qwen2", .read = read_qwen},
    .build = qwen2,
};

extern const Family kQwen3{
    .model_types = {"qwen3"},
    .defaults = R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                    "head_dim": 128, "use_sliding_window": false, "sliding_window": 4096,
                    "max_window_layers": 28})",
    .judges_pairs = true,
    .complete_config = complete_qwen_windows,
    .gguf = {.architecture = "qwen3", .read = read_qwen},
    .build = qwen3,
};

extern const Family kQwen3Moe{
    .model_types = {"qwen3_moe"},
    .defaults = R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                    "use_sliding_window": false, "sliding_window": 4096, "num_experts": 128,
                    "num_experts_per_tok": 8, "moe_intermediate_size": 768,
                    "intermediate_size": 6144, "decoder_sparse_step": 1,
                    "norm_topk_prob": false})",
    .aliases = {{"num_local_experts", "num_experts"}},
    .gguf = {.architecture = "qwen3moe",
             .unkeyed = R"({"hidden_act": "silu", "norm_topk_prob": null})",
             .read = read_qwen3_moe},
    .build = qwen3_moe,
};

extern const Family kQwen3Vl{
    .model_types = {"qwen3_vl", "qwen3_vl_text"},
    .defaults = R"({"max_position_embeddings": 128000, "rms_norm_eps": 1e-6, "rope_theta": 5e5,
                    "head_dim": 128, "use_sliding_window": false})",
    .gguf = {.architecture = "qwen3vl", .write = write_qwen3_vl},
    .build = qwen3,
};

extern const Family kQwen3VlMoe{
    .model_types = {"qwen3_vl_moe", "qwen3_vl_moe_text"},
    .defaults = R"({"max_position_embeddings": 128000, "rms_norm_eps": 1e-6, "rope_theta": 5e5,
                    "use_sliding_window": false, "num_experts": 60, "num_experts_per_tok": 4,
                    "moe_intermediate_size": 1408, "norm_topk_prob": true})",
    .aliases = {{"num_local_experts", "num_experts"}},
    .from_safetensors = qwen3_vl_moe_from_safetensors,
    .gguf = {.architecture = "qwen3vlmoe", .read = read_qwen3_moe, .write = write_qwen3_vl},
    .build = qwen3_moe,
};

}  // namespace lanner::models
