// Qwen3.5: Gated DeltaNet layers with a gated attention layer after every few, and either dense
// MLPs or routed experts beside a shared one. Qwen3-Next is the latter with fused inputs.

#include "models/families/qwen3_5.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/rounded_math.h"
#include "models/family.h"
#include "models/files/gguf_config.h"
#include "models/files/gguf_keys.h"
#include "models/files/layout.h"
#include "models/files/standard_config.h"
#include "models/layers.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

constexpr Activation kSilu{Activation::Kind::Silu}, kSigmoid{Activation::Kind::Sigmoid};

// Two narrow projections of `x`, side by side from one matrix.
Value project_both(Network& net, Value x, const std::string& first, int first_outputs,
                   const std::string& second, int second_outputs) {
  const Weight a = net.checkpoint.matrix(first + ".weight", first_outputs, x.width);
  const Weight b = net.checkpoint.matrix(second + ".weight", second_outputs, x.width);
  return net.linear(x, {net.weight(concat_rows(str("{} and {}", a.name, b.name), {a, b}))});
}

Value add_qwen3_5_mlp(Network& net, Value x, const Layer& layer) {
  const Value y = net.rms_norm(x, layer / "post_attention_layernorm");
  const bool has_experts = net.config.string("model_type") != "qwen3_5";
  return has_experts ? add_experts(net, x, y, layer) : net.add(x, dense_mlp(net, y, layer));
}

Value qwen3_5_predictor(Network& net, Value x, const Layer& layer) {
  const Value y = net.rms_norm(x, layer / "input_layernorm");
  x = net.add(x, attention(net, y, layer, {.head_norms = true, .gated = true}));
  return add_qwen3_5_mlp(net, x, layer);
}

Value hybrid_decoder(Network& net, int key_heads) {
  Value x = net.embed_tokens("embed_tokens");
  net.for_each_layer("layers", [&](const Layer& layer) {
    Value y = net.rms_norm(x, layer / "input_layernorm");
    x = net.add(x, layer.type == kLinearLayer
                       ? delta_net(net, y, layer, key_heads, kSilu)
                       : attention(net, y, layer, {.head_norms = true, .gated = true}));
    if (layer.is_last) x = net.pick_rows(x);
    x = add_qwen3_5_mlp(net, x, layer);
  });
  return net.logits(net.rms_norm(x, "norm"));
}

Value qwen3_5(Network& net) { return hybrid_decoder(net, net.config.size("linear_num_key_heads")); }

// split_qwen3_next() has given each value head a key head of its own.
Value qwen3_next(Network& net) {
  const Config& config = net.config;
  if (!config.flag("norm_topk_prob", true)) config.reject("norm_topk_prob", "must be true");
  if (!config.integers("mlp_only_layers").empty())
    config.reject("mlp_only_layers", "must be empty");
  if (config.size("decoder_sparse_step", 1) != 1) config.reject("decoder_sparse_step", "must be 1");
  return hybrid_decoder(net, config.size("linear_num_value_heads"));
}

// The sizes of a DeltaNet layer, in which each key head serves `group` value heads.
struct DeltaNetShape {
  explicit DeltaNetShape(const Config& config)
      : key_heads(config.size("linear_num_key_heads")),
        key_size(config.size("linear_key_head_dim")),
        value_size(config.size("linear_value_head_dim")) {
    const int heads = config.size("linear_num_value_heads");
    if (heads % key_heads != 0) {
      fail("linear_num_value_heads is {}, which is no multiple of linear_num_key_heads, {}", heads,
           key_heads);
    }
    group = heads / key_heads;
  }

  int64_t key_heads, key_size, value_size, group = 1;
};

std::string delta_net_prefix(int layer) { return str("layers.{}.linear_attn.", layer); }

// Value head h comes to go with key head h % key heads, as in a GGUF, whose quantized out_proj
// could not be put back.
void tile_value_heads(Tensors& tensors, const std::string& prefix, const DeltaNetShape& shape) {
  const int64_t key_heads = shape.key_heads, group = shape.group, size = shape.value_size;
  const int64_t first_value = 2 * key_heads * shape.key_size;
  if (group == 1) return;
  const auto change = [&](const char* name, const auto& view) {
    if (const auto found = tensors.find(prefix + name); found != tensors.end()) {
      found->second = view(found->second);
    }
  };
  for (const char* name : {"A", "dt_bias", "in_proj_a.weight", "in_proj_b.weight"}) {
    change(name, [&](const Weight& w) { return swap_output_axes(w, key_heads, group, 1); });
  }
  const auto swap_heads = [&](const Weight& w) {
    return swap_output_axes(w, key_heads, group, size);
  };
  change("in_proj_z.weight", swap_heads);
  for (const char* name : {"in_proj_qkv.weight", "conv1d.weight"}) {
    change(name, [&](const Weight& w) {
      return concat_rows(w.name, {slice_rows(w, 0, first_value),
                                  swap_heads(slice_rows(w, first_value, w.rows - first_value))});
    });
  }
  change("out_proj.weight",
         [&](const Weight& w) { return swap_input_axes(w, key_heads, group, size); });
}

// Gains become whole, and `A` is -exp(A_log), as in a GGUF.
void standardize_hybrid_vectors(Tensors& tensors, const Config& config) {
  const std::string head = predictor_prefix(config);
  rename_tensors(tensors, {{"mtp.layers.0.", head},
                           {"mtp.fc.", head + "eh_proj."},
                           {"mtp.pre_fc_norm_embedding.", head + "enorm."},
                           {"mtp.pre_fc_norm_hidden.", head + "hnorm."},
                           {"mtp.norm.", head + "shared_head.norm."}});
  std::erase_if(tensors, [](const auto& entry) { return entry.first.starts_with("mtp."); });
  for (auto& [name, weight] : tensors) {
    if (name.ends_with("norm.weight") && !name.ends_with(".linear_attn.norm.weight")) {
      weight = plus_one(weight);
    }
  }
  for (int layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    const std::string prefix = delta_net_prefix(layer);
    if (const auto logs = take(tensors, prefix + "A_log")) {
      tensors[prefix + "A"] = map_values(*logs, [](float log) { return -rounded_exp(log); });
    }
  }
}

// For each key head, in_proj_qkvz has its query, its key, its values and their gates. Only the
// first GGUFs keep it so.
void separate_qkvz(Tensors& tensors, const Config& config) {
  const DeltaNetShape shape(config);
  const int64_t key = shape.key_size, values = shape.group * shape.value_size;
  for (int layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    const std::string prefix = delta_net_prefix(layer);
    const auto fused = take(tensors, prefix + "in_proj_qkvz.weight");
    if (!fused) continue;
    if (fused->rows != shape.key_heads * 2 * (key + values)) {
      fail("{} has {} outputs, which do not fit the config's heads", fused->name, fused->rows);
    }
    const auto part = [&](int64_t first, int64_t count) {
      return rows_of_each_head(*fused, shape.key_heads, first, count);
    };
    tensors[prefix + "in_proj_qkv.weight"] = labelled(
        concat_rows(fused->name, {part(0, key), part(key, key), part(2 * key, values)}), "qkv");
    tensors[prefix + "in_proj_z.weight"] = labelled(part(2 * key + values, values), "z");
  }
}

void qwen3_next_from_safetensors(Tensors& tensors, const Config& config) {
  standardize_hybrid_vectors(tensors, config);
  separate_qkvz(tensors, config);
}

// Qwen3-Next's GGUF keeps the value heads of a key head together, where DeltaRule deals them out in
// turn, and a quantized out_proj cannot be reordered. So each query and key is repeated instead.
void split_qwen3_next(const Checkpoint& fused, Tensors& tensors) {
  const Config& config = fused.config();
  const DeltaNetShape shape(config);
  const int64_t group = shape.group, heads = shape.key_heads * group, size = shape.key_size;
  const int64_t keys = 2 * shape.key_heads * size, values = heads * shape.value_size;
  const auto source_row = [=](int64_t row) {
    return row < group * keys ? row / size / group * size + row % size : row - (group - 1) * keys;
  };
  const int hidden = config.size("hidden_size"), taps = config.size("linear_conv_kernel_dim");
  const std::vector<std::string> types = config.strings("layer_types");
  for (int layer = 0; layer < std::ssize(types); ++layer) {
    if (types[layer] != kLinearLayer) continue;
    const std::string prefix = delta_net_prefix(layer);
    for (const auto& [name, cols] :
         {std::pair{"in_proj_qkv.weight", hidden}, std::pair{"conv1d.weight", taps}}) {
      tensors[prefix + name] = gather_rows(fused.matrix(prefix + name, keys + values, cols),
                                           group * keys + values, source_row);
    }
    const Weight gates = fused.matrix(prefix + "in_proj_ba.weight", 2 * heads, hidden);
    tensors.erase(prefix + "in_proj_ba.weight");
    tensors[prefix + "in_proj_b.weight"] =
        labelled(rows_of_each_head(gates, shape.key_heads, 0, group), "b");
    tensors[prefix + "in_proj_a.weight"] =
        labelled(rows_of_each_head(gates, shape.key_heads, group, group), "a");
  }
}

constexpr NamePair kQwen35Names[] = {
    {"blk.#.post_attention_norm", "layers.#.post_attention_layernorm"},
    {"blk.#.attn_qkv", "layers.#.linear_attn.in_proj_qkv"},
    {"blk.#.attn_gate", "layers.#.linear_attn.in_proj_z"},
    {"blk.#.ssm_alpha", "layers.#.linear_attn.in_proj_a"},
    {"blk.#.ssm_beta", "layers.#.linear_attn.in_proj_b"},
    {"blk.#.attn_qkv_gate", "layers.#.linear_attn.qkv_gate"},
    {"blk.#.ssm_beta_alpha", "layers.#.linear_attn.beta_alpha"},
    {"blk.#.ssm_in", "layers.#.linear_attn.in_proj_qkvz"},
    {"blk.#.ssm_ba", "layers.#.linear_attn.in_proj_ba"},
    {"blk.#.ssm_conv1d", "layers.#.linear_attn.conv1d"},
    {"blk.#.ssm_a", "layers.#.linear_attn.A"},
    {"blk.#.ssm_dt.bias", "layers.#.linear_attn.dt_bias"},
    {"blk.#.ssm_norm", "layers.#.linear_attn.norm"},
    {"blk.#.ssm_out", "layers.#.linear_attn.out_proj"},
    {"blk.#.ffn_gate_inp_shexp", "layers.#.mlp.shared_expert_gate"},
    {"blk.#.ffn_gate_shexp", "layers.#.mlp.shared_expert.gate_proj"},
    {"blk.#.ffn_up_shexp", "layers.#.mlp.shared_expert.up_proj"},
    {"blk.#.ffn_down_shexp", "layers.#.mlp.shared_expert.down_proj"},
};

}  // namespace

Value delta_net(Network& net, Value x, const Layer& layer, int key_heads, const Activation& gate) {
  const Config& config = net.config;
  if (activation(config, "hidden_act", "silu").kind != kSilu.kind) {
    config.reject("hidden_act", "must be SiLU in a model with recurrent layers");
  }
  const int heads = config.size("linear_num_value_heads");
  const int key_size = size_within(config, "linear_key_head_dim", 1, kMaxDeltaHeadSize);
  const int value_size = size_within(config, "linear_value_head_dim", 1, kMaxDeltaHeadSize);
  const int taps = size_within(config, "linear_conv_kernel_dim", 2, kMaxConvTaps);
  const std::string own = layer / "linear_attn.";

  Value qkv = net.project(x, own + "in_proj_qkv",
                          int64_t{2} * key_heads * key_size + int64_t{heads} * value_size);
  const int keys = key_heads * key_size, values = heads * value_size;
  const Value gates = project_both(net, x, own + "in_proj_a", heads, own + "in_proj_b", heads);
  const Value z = net.project(x, own + "in_proj_z", values);
  const Weight filters = net.checkpoint.matrix(own + "conv1d.weight", qkv.width, taps);
  qkv = net.causal_conv(qkv, net.weight(transpose(map_values(filters, std::identity{}))));

  Value y = net.delta_rule({.queries = qkv.columns(0, keys),
                            .keys = qkv.columns(keys, keys),
                            .values = qkv.columns(2 * keys, values),
                            .decay = gates.columns(0, heads),
                            .strength = gates.columns(heads, heads),
                            .key_heads = key_heads,
                            .value_heads = heads,
                            .rates = net.vector(own + "A", heads),
                            .decay_biases = net.vector(own + "dt_bias", heads)});
  y = net.rms_norm(y, own + "norm", value_size);
  return net.project(net.activate(z, gate, y), own + "out_proj", net.width);
}

// The shared expert's gate scales its hidden layer, not its output, so that both kinds of expert
// end in a product with a residual.
Value add_experts(Network& net, std::optional<Value> stream, Value x, const Layer& layer) {
  const Config& config = net.config;
  const int count = config.size("num_experts"),
            inner = config.size("shared_expert_intermediate_size");
  const std::string shared = layer / "mlp.shared_expert";
  const Value scores = project_both(net, x, layer / "mlp.gate", count, shared + "_gate", 1);
  const Value share = net.activate(scores.columns(count, 1), kSigmoid);
  const Value gate = net.project(x, shared + ".gate_proj", inner);
  const Value up = net.project(x, shared + ".up_proj", inner);
  const Value hidden = net.multiply(net.activate(gate, kSilu, up), share);
  Value sum = net.project(hidden, shared + ".down_proj", net.width);
  if (stream) sum = net.add(*stream, sum);

  const ExpertsSpec experts =
      expert_stack(net, layer / "mlp.experts", config.size("moe_intermediate_size"), kSilu);
  return net.add(sum, net.experts(x, scores.columns(0, count), experts));
}

void complete_qwen3_5(const Config& given, Json& config) {
  if (!given.strings("layer_types").empty()) return;
  const int period = given.size("full_attention_interval");
  int layer = 0;
  for (Json& type : config["layer_types"]) type = ++layer % period ? kLinearLayer : kFullLayer;
}

void qwen3_5_from_safetensors(Tensors& tensors, const Config& config) {
  standardize_hybrid_vectors(tensors, config);
  for (int layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    tile_value_heads(tensors, delta_net_prefix(layer), DeltaNetShape(config));
  }
}

void split_last_rows(Tensors& tensors, const std::string& prefix, const char* fused,
                     const char* first, const char* second, int64_t rows) {
  const std::optional<Weight> both = take(tensors, prefix + fused + ".weight");
  if (!both) return;
  if (both->rows <= rows) fail("{} has only {} rows", both->name, both->rows);
  tensors[prefix + first + ".weight"] = labelled(slice_rows(*both, 0, both->rows - rows), first);
  tensors[prefix + second + ".weight"] =
      labelled(slice_rows(*both, both->rows - rows, rows), second);
}

// Newer converters join the matrices that read the same input.
void qwen3_5_from_gguf(Tensors& tensors, const Config& config) {
  const int64_t heads = config.size("linear_num_value_heads");
  for (int layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    const std::string prefix = delta_net_prefix(layer);
    split_last_rows(tensors, prefix, "qkv_gate", "in_proj_qkv", "in_proj_z",
                    heads * config.size("linear_value_head_dim"));
    split_last_rows(tensors, prefix, "beta_alpha", "in_proj_b", "in_proj_a", heads);
  }
}

void read_qwen3_5(GgufConfigReader& file) {
  file.config["linear_value_head_dim"] =
      file.required("ssm.inner_size") / file.required("ssm.time_step_rank");
}

void write_qwen3_5(GgufKeyWriter& file) {
  const Config& config = file.config;
  const std::vector<std::string> types = config.strings("layer_types");
  file.set_size("full_attention_interval",
                static_cast<double>(std::ranges::find(types, kFullLayer) - types.begin() + 1));
  file.set_size("ssm.inner_size",
                1.0 * config.size("linear_num_value_heads") * config.size("linear_value_head_dim"));
  file.write_rope_sections();
}

GgufSpelling qwen3_5_gguf(std::string_view architecture, decltype(GgufSpelling::arrange) arrange) {
  return {.architecture = architecture,
          .names = {kQwen35Names, kDecoderNames},
          .keys = {{"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
                   {"full_attention_interval", "full_attention_interval"},
                   {"ssm.conv_kernel", "linear_conv_kernel_dim"},
                   {"ssm.state_size", "linear_key_head_dim"},
                   {"ssm.group_count", "linear_num_key_heads"},
                   {"ssm.time_step_rank", "linear_num_value_heads"}},
          .read = read_qwen3_5,
          .arrange = arrange,
          .write = write_qwen3_5};
}

extern const Family kQwen35{
    .model_types = {"qwen3_5", "qwen3_5_text"},
    .defaults = R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                    "vocab_size": 248320, "num_key_value_heads": 4, "head_dim": 256,
                    "partial_rotary_factor": 0.25, "full_attention_interval": 4,
                    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
                    "linear_value_head_dim": 128, "linear_num_key_heads": 16,
                    "linear_num_value_heads": 32})",
    .other_layer_types = {kLinearLayer},
    .complete_config = complete_qwen3_5,
    .from_safetensors = qwen3_5_from_safetensors,
    .gguf = qwen3_5_gguf("qwen35"),
    .keep_precise = {.f32 = {".ssm_conv1d."}},
    .build = qwen3_5,
    .predictor_layer = qwen3_5_predictor,
};

extern const Family kQwen35Moe{
    .model_types = {"qwen3_5_moe", "qwen3_5_moe_text"},
    .defaults = R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                    "vocab_size": 248320, "num_key_value_heads": 2, "head_dim": 256,
                    "partial_rotary_factor": 0.25, "full_attention_interval": 4,
                    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
                    "linear_value_head_dim": 128, "linear_num_key_heads": 16,
                    "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8,
                    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})",
    .aliases = {{"num_local_experts", "num_experts"}},
    .other_layer_types = {kLinearLayer},
    .complete_config = complete_qwen3_5,
    .from_safetensors = qwen3_5_from_safetensors,
    .gguf = qwen3_5_gguf("qwen35moe"),
    .keep_precise = {.f32 = {".ssm_conv1d."}},
    .build = qwen3_5,
    .predictor_layer = qwen3_5_predictor,
};

extern const Family kQwen3Next{
    .model_types = {"qwen3_next"},
    .defaults = R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                    "num_key_value_heads": 2, "head_dim": 256,
                    "partial_rotary_factor": 0.25, "full_attention_interval": 4,
                    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
                    "linear_value_head_dim": 128, "linear_num_key_heads": 16,
                    "linear_num_value_heads": 32, "num_experts": 512, "num_experts_per_tok": 10,
                    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})",
    .aliases = {{"num_local_experts", "num_experts"}},
    .other_layer_types = {kLinearLayer},
    .complete_config = complete_qwen3_5,
    .from_safetensors = qwen3_next_from_safetensors,
    .gguf = qwen3_5_gguf("qwen3next", separate_qkvz),
    .keep_precise = {.f32 = {".ssm_conv1d."}},
    .split_tensors = split_qwen3_next,
    .build = qwen3_next,
    .predictor_layer = qwen3_5_predictor,
};

}  // namespace lanner::models
