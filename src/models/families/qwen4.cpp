// Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's mixers and MLPs, on a residual X of C streams. In place
// of a norm and an addition, each of them f has, with n the streams normalized one by one:
//
//   u = the mean over the streams of n * sigmoid(up(silu(down(n) / C)))
//   X[s] += 2 * sigmoid(inject(n) / C)[s] * f(u)
//
// Attention sees only the blocks of keys that an indexer chooses, and some layers start by adding
// n-gram embeddings.
#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"
#include "models/families/ngrams.h"
#include "models/families/qwen3_5.h"
#include "models/files/gguf_config.h"
#include "models/files/gguf_keys.h"
#include "models/files/layout.h"
#include "models/files/standard_config.h"
#include "models/layers.h"
#include "models/settings.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

constexpr int kMaxStreams = 16, kMaxIndexBlock = 8;

Value norm_streams(Network& net, Value streams, const std::string& module, float divisor = 1) {
  NormSpec spec = net.rms_spec();
  spec.gain = net.weight(map_values(net.checkpoint.vector(module + ".weight", streams.width),
                                    [divisor](float gain) { return gain / divisor; }));
  return net.norm(streams, spec, net.width);
}

// All that reads n divides by C, so the norm's gain does.
class HyperConnection {
 public:
  HyperConnection(Network& net, Value streams, std::string module)
      : net_(net),
        streams_(streams),
        count_(streams.width / net.width),
        module_(std::move(module)),
        normed_(norm_streams(net, streams, module_ + ".hc_norm", static_cast<float>(count_))) {}

  Value read() const {
    const int rank = net_.config.size("hc_lowrank");
    Value gate = net_.project(normed_, module_ + ".input_mix_weight_down", rank);
    gate = net_.activate(gate, {Activation::Kind::Silu});
    gate = net_.project(gate, module_ + ".input_mix_weight_up", streams_.width);
    return net_.sum_groups(net_.activate(gate, {Activation::Kind::Sigmoid}, normed_), net_.width,
                           SumGroups::Direction::Across);
  }

  Value with(Value branch) const {
    return net_.repeat({.in = branch,
                        .copies = count_,
                        .gates = net_.project(normed_, module_ + ".block_inject_weight", count_),
                        .activation = {Activation::Kind::Sigmoid},
                        .scale = 2,
                        .residual = streams_});
  }

 private:
  Network& net_;
  Value streams_;
  int count_;
  std::string module_;
  Value normed_;
};

// A convolution whose taps lie `dilation` rows apart, as one with zeros between them.
WeightId dilated_taps(Network& net, const std::string& module, int width) {
  const int dilation = net.config.size("ngram_size");
  const int taps =
      size_within(net.config, "ple_conv_kernel_size", 2, (kMaxConvTaps - 1) / dilation + 1);
  const Weight filters = net.checkpoint.matrix(module + ".weight", width, taps);
  const Weight padded =
      concat_rows(filters.name, {transpose(map_values(filters, std::identity{})),
                                 owned_weight("zeros", width, std::vector<float>(width))});
  return net.weight(gather_rows(padded, (taps - 1) * dilation + 1, [=](int64_t row) {
    return row % dilation == 0 ? row / dilation : taps;
  }));
}

// Each stream takes the n-grams' value as far as it agrees with their key.
Value add_ngrams(Network& net, Value streams, const Layer& layer, int index) {
  const std::string own = layer / "ple.";
  const Value rows = embed_ngrams(net, index);
  const Value key =
      norm_streams(net, net.project(rows, own + "key_proj", streams.width), own + "norm_key");
  const Value value = net.project(rows, own + "value_proj", net.width);
  const Value query = norm_streams(net, streams, own + "norm_query");
  const Value scores =
      net.sum_groups(net.multiply(key, query, 1 / std::sqrt(static_cast<float>(net.width))),
                     net.width, SumGroups::Direction::Within);
  const Value taken = net.repeat({.in = value,
                                  .copies = scores.width,
                                  .gates = scores,
                                  .activation = {Activation::Kind::SigmoidOfRoot}});
  const WeightId taps = dilated_taps(net, own + "conv1d", streams.width);
  const Value mixed = net.causal_conv(norm_streams(net, taken, own + "norm_conv"), taps);
  return net.add(streams, net.add(taken, mixed));
}

Value block_means(Network& net, Value keys, int tokens) {
  const std::vector shares(static_cast<size_t>(tokens) * keys.width,
                           1 / static_cast<float>(tokens));
  return net.causal_conv({.in = keys,
                          .taps = net.weight(owned_weight("block_mean", keys.width, shares)),
                          .silu = false});
}

// Among an image's rows, a block's first position does not follow from its last. So a convolution
// carries the first row's cosines and sines to the last, where each pair (a, b) of the key becomes
// a * (cos, sin) + b * (-sin, cos). The key is made as two heads, (a, a) and (b, b), which keeps
// its mean square. Columns that do not turn are in both, and count half.
Value turned_block_keys(Network& net, Value x, const std::string& own, const RopeSpec& rope,
                        int size, int tokens) {
  const int64_t pairs = net[rope.frequencies].cols;
  const int width = 2 * size;
  const auto source = [=](int64_t i) {
    return i % size < 2 * pairs ? i / size * pairs + i % size % pairs : i % size;
  };
  const std::vector<float> stored =
      net.checkpoint.vector(own + "k_layernorm.weight", size).floats();
  std::vector<float> gains(width), units(width), delays(static_cast<size_t>(tokens) * width);
  for (int i = 0; i < width; ++i) {
    gains[i] = stored.at(source(i));
    units[i] = i % size < 2 * pairs ? static_cast<float>(source(i) == i % size) : 0.5F;
    delays[i] = 1;
  }
  const auto constant = [&](const char* name, const std::vector<float>& values) {
    return net.weight(owned_weight(own + name, width, values));
  };
  const Weight matrix = net.checkpoint.matrix(own + "k_proj.weight", size, x.width);
  const Value keys = net.linear(x, {net.weight(gather_rows(matrix, width, source))});
  NormSpec spec = net.rms_spec();
  spec.gain = constant("gains", gains);
  const Value means = net.norm(block_means(net, keys, tokens), spec);

  // A norm with no gain gives its bias.
  spec.kind = NormSpec::Kind::Layer;
  spec.gain = constant("zeros", std::vector<float>(width));
  spec.bias = constant("units", units);
  const Value turns = net.causal_conv({.in = net.rope(net.norm(keys, spec), size, rope),
                                       .taps = constant("delays", delays),
                                       .silu = false});
  return net.sum_groups(net.multiply(means, turns), size, SumGroups::Direction::Across);
}

// Nothing if the context is so short that every block is chosen.
std::optional<ChosenBlocks> index_blocks(Network& net, Value x, const Layer& layer) {
  const Config& config = net.config;
  const int tokens = size_within(config, "indexer_compress_ratio", 2, kMaxIndexBlock);
  const int budget = config.size("indexer_budget");
  const int size = size_within(config, "indexer_head_dim", 4, kMaxHeadSize);
  if (!std::has_single_bit<unsigned>(tokens))
    config.reject("indexer_compress_ratio", "must be 2, 4 or 8");
  if (budget % tokens != 0) config.reject("indexer_budget", "must be a whole number of blocks");
  if (config.size("indexer_kv_heads", 1) != 1) config.reject("indexer_kv_heads", "must be 1");
  const std::string own = layer / "self_attn.indexer.";
  if (net.context < budget + tokens) {
    net.checkpoint.ignore(own);
    return std::nullopt;
  }

  const RopeSpec rope = net.rope_spec(layer, config.size("head_dim"));
  const Value queries =
      net.project(x, own + "q_proj", int64_t{config.size("indexer_n_heads")} * size);
  ChooseBlocks op{.rope = rope, .block_tokens = tokens};
  if (rope.has_axes) {
    op.keys = turned_block_keys(net, x, own, rope, size, tokens);
    op.rope = {net.weight(owned_weight("no_turns", 2, std::vector<float>(2)))};
  } else {
    const Value keys = net.project(x, own + "k_proj", size);
    op.keys = net.rms_norm(block_means(net, keys, tokens), own + "k_layernorm");
  }
  op.queries = net.rope(net.rms_norm(queries, own + "q_layernorm", size), size, rope);
  return ChosenBlocks{net.choose_blocks(op, budget / tokens), tokens};
}

Value qwen4_mixer(Network& net, Value x, const Layer& layer) {
  const Config& config = net.config;
  if (layer.type != kLinearLayer) {
    return attention(net, x, layer,
                     {.head_norms = true, .gated = true, .blocks = index_blocks(net, x, layer)});
  }
  const std::string gate = config.string("output_gate_type");
  if (gate != "silu" && gate != "sigmoid")
    config.reject("output_gate_type", "must be silu or sigmoid");
  return delta_net(net, x, layer, config.size("linear_num_key_heads"),
                   {gate == "silu" ? Activation::Kind::Silu : Activation::Kind::Sigmoid});
}

Value with_qwen4_mlp(Network& net, Value streams, const Layer& layer) {
  const HyperConnection mlp(net, streams, layer / "mlp_hyper_connection");
  const Value x = mlp.read();
  return mlp.with(net.config.has("num_experts") ? add_experts(net, std::nullopt, x, layer)
                                                : dense_mlp(net, x, layer));
}

// An indexer has a recurrent state, which a draft pass cannot have. So the head sees every key, as
// it would anyway until the context passes the indexer's budget.
Value qwen4_predictor(Network& net, Value streams, const Layer& layer) {
  const HyperConnection mixer(net, streams, layer / "attn_hyper_connection");
  streams = mixer.with(attention(net, mixer.read(), layer, {.head_norms = true, .gated = true}));
  return with_qwen4_mlp(net, streams, layer);
}

Value qwen4_predictor_mixer(Network& net, Value streams, const Layer& layer) {
  return HyperConnection(net, streams, layer / "shared_head").read();
}

Value qwen4(Network& net) {
  const Config& config = net.config;
  if (!config.flag("norm_topk_prob", true)) config.reject("norm_topk_prob", "must be true");
  const std::vector<int64_t> ngram_layers = config.integers("ple_layer_ids");
  Value streams = net.repeat({.in = net.embed_tokens("embed_tokens"),
                              .copies = size_within(config, "hc_count", 2, kMaxStreams)});
  net.for_each_layer("layers", [&](const Layer& layer) {
    if (const auto found = std::ranges::find(ngram_layers, layer.index + 1);
        found != ngram_layers.end()) {
      streams = add_ngrams(net, streams, layer, static_cast<int>(found - ngram_layers.begin()));
    }
    const HyperConnection mixer(net, streams, layer / "attn_hyper_connection");
    streams = mixer.with(qwen4_mixer(net, mixer.read(), layer));
    if (layer.is_last) streams = net.pick_rows(streams);
    streams = with_qwen4_mlp(net, streams, layer);
  });
  return net.logits(HyperConnection(net, streams, "hyper_connection_mixer").read());
}

void complete_qwen4(const Config& given, Json& config) {
  complete_qwen3_5(given, config);
  for (Json& type : config["layer_types"]) {
    // The second name is an earlier Transformers'.
    if (type == "indexed_attention" || type == "qwen_sparse_attention") type = kFullLayer;
    if (type == kSlidingLayer) given.reject("layer_types", "cannot slide in this family");
  }
  fill(config, "output_gate_type", given.string("hidden_act", "silu"));
  complete_ngrams(given, config);
}

// The head's two first matrices become one, side by side, as they do in a GGUF.
void arrange_qwen4_predictor(Tensors& tensors, const Config& config) {
  const auto of_token = take(tensors, "mtp.fc_embedding.weight");
  const auto of_state = take(tensors, "mtp.fc_hidden.weight");
  if (!of_token || !of_state || of_token->rows != of_state->rows ||
      of_token->cols != of_state->cols) {
    std::erase_if(tensors, [](const auto& entry) { return entry.first.starts_with("mtp."); });
    return;
  }
  const int64_t rows = of_token->rows;
  const Weight in_turn = gather_rows(concat_rows("mtp.fc", {*of_token, *of_state}), 2 * rows,
                                     [=](int64_t row) { return row % 2 * rows + row / 2; });
  tensors["mtp.fc.weight"] = reshape(in_turn, 2 * of_token->cols);
  tensors.erase("mtp.hyper_connection_mixer.block_inject_weight.weight");  // which nothing reads
  rename_tensors(tensors,
                 {{"mtp.hyper_connection_mixer.", predictor_prefix(config) + "shared_head."}});
}

void qwen4_from_safetensors(Tensors& tensors, const Config& config) {
  arrange_qwen4_predictor(tensors, config);
  qwen3_5_from_safetensors(tensors, config);
  ngrams_from_safetensors(tensors, config);
  for (auto& [name, weight] : tensors) {
    if (name.find(".ple.norm_") != name.npos) weight = plus_one(weight);
  }
  for (int layer = 0; layer <= config.size("num_hidden_layers"); ++layer) {  // with any head
    split_last_rows(tensors, str("layers.{}.self_attn.indexer.", layer), "index_qk_proj", "q_proj",
                    "k_proj", config.size("indexer_head_dim"));
  }
}

void qwen4_from_gguf(Tensors& tensors, const Config& config) {
  qwen3_5_from_gguf(tensors, config);
  for (int layer = 0; layer <= config.size("num_hidden_layers"); ++layer) {  // with any head
    for (const char* side : {"attn", "mlp"}) {
      split_last_rows(tensors, str("layers.{}.{}_hyper_connection.", layer, side), "down_inject",
                      "input_mix_weight_down", "block_inject_weight", config.size("hc_count"));
    }
  }
}

constexpr NamePair kQwen4Names[] = {
    {"per_layer_token_embd", "ngram_embedding"},
    {"output_hc_norm", "hyper_connection_mixer.hc_norm"},
    {"output_hc_down", "hyper_connection_mixer.input_mix_weight_down"},
    {"output_hc_up", "hyper_connection_mixer.input_mix_weight_up"},
    {"blk.#.nextn.hc_head_norm", "layers.#.shared_head.hc_norm"},
    {"blk.#.nextn.hc_head_down", "layers.#.shared_head.input_mix_weight_down"},
    {"blk.#.nextn.hc_head_up", "layers.#.shared_head.input_mix_weight_up"},
    {"blk.#.hc_attn_norm", "layers.#.attn_hyper_connection.hc_norm"},
    {"blk.#.hc_attn_down", "layers.#.attn_hyper_connection.input_mix_weight_down"},
    {"blk.#.hc_attn_up", "layers.#.attn_hyper_connection.input_mix_weight_up"},
    {"blk.#.hc_attn_inject", "layers.#.attn_hyper_connection.block_inject_weight"},
    {"blk.#.hc_attn_down_inject", "layers.#.attn_hyper_connection.down_inject"},
    {"blk.#.hc_ffn_norm", "layers.#.mlp_hyper_connection.hc_norm"},
    {"blk.#.hc_ffn_down", "layers.#.mlp_hyper_connection.input_mix_weight_down"},
    {"blk.#.hc_ffn_up", "layers.#.mlp_hyper_connection.input_mix_weight_up"},
    {"blk.#.hc_ffn_inject", "layers.#.mlp_hyper_connection.block_inject_weight"},
    {"blk.#.hc_ffn_down_inject", "layers.#.mlp_hyper_connection.down_inject"},
    {"blk.#.indexer.q_proj", "layers.#.self_attn.indexer.q_proj"},
    {"blk.#.indexer.k_proj", "layers.#.self_attn.indexer.k_proj"},
    {"blk.#.indexer.q_norm", "layers.#.self_attn.indexer.q_layernorm"},
    {"blk.#.indexer.k_norm", "layers.#.self_attn.indexer.k_layernorm"},
    {"blk.#.ple_key", "layers.#.ple.key_proj"},
    {"blk.#.ple_value", "layers.#.ple.value_proj"},
    {"blk.#.ple_norm_key", "layers.#.ple.norm_key"},
    {"blk.#.ple_norm_query", "layers.#.ple.norm_query"},
    {"blk.#.ple_norm_conv", "layers.#.ple.norm_conv"},
    {"blk.#.ple_conv1d", "layers.#.ple.conv1d"},
};

// A recurrent layer has a ratio of 0.
void read_qwen4(GgufConfigReader& file) {
  Json& config = file.config;
  read_qwen3_5(file);
  read_ngrams(file);
  config["output_gate_type"] = "sigmoid";
  for (const int64_t ratio : file.by_layer("attention.compress_ratios")) {
    if (ratio > 0) config["indexer_compress_ratio"] = ratio;
  }
  for (int layer = 0; layer < file.layers; ++layer) {
    config["layer_types"].push_back(file.has_tensor(layer, "ssm_a") ? kLinearLayer : kFullLayer);
  }
}

void write_qwen4(GgufKeyWriter& file) {
  write_qwen3_5(file);
  write_ngrams(file);
  file.set_by_layer("attention.compress_ratios", file.config.size("indexer_compress_ratio"),
                    {kFullLayer});
}

Family qwen4_family(std::vector<std::string_view> model_types, std::string_view defaults,
                    std::string_view marked_by = "") {
  GgufSpelling gguf = qwen3_5_gguf("qwen4exp", qwen4_from_gguf);
  gguf.names.insert(gguf.names.begin(), kQwen4Names);
  gguf.keys.insert(gguf.keys.end(), {{"hyper_connection.count", "hc_count"},
                                     {"hyper_connection.low_rank", "hc_lowrank"},
                                     {"attention.indexer.head_count", "indexer_n_heads"},
                                     {"attention.indexer.key_length", "indexer_head_dim"},
                                     {"attention.indexer.top_k", "indexer_budget"}});
  gguf.unkeyed = R"({"hidden_act": "silu", "output_gate_type": null, "norm_topk_prob": true})";
  gguf.marked_by = marked_by;
  gguf.read = read_qwen4;
  gguf.write = write_qwen4;
  return {
      .model_types = std::move(model_types),
      .defaults = defaults,
      .aliases = {{"num_local_experts", "num_experts"}},
      .other_layer_types = {kLinearLayer},
      .complete_config = complete_qwen4,
      .from_safetensors = qwen4_from_safetensors,
      .gguf = std::move(gguf),
      .keep_precise = {.f32 = {"_conv1d."}, .as_stored = {"per_layer_token_embd.", ".indexer."}},
      .build = qwen4,
      .predictor_layer = qwen4_predictor,
      .predictor_mixer = qwen4_predictor_mixer};
}

}  // namespace

extern const Family kQwen4 =
    qwen4_family({"qwen4", "qwen4_text"},
                 R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
        "vocab_size": 248320, "num_key_value_heads": 2, "head_dim": 256,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "hc_count": 4, "hc_lowrank": 320, "indexer_n_heads": 16, "indexer_head_dim": 256,
        "indexer_budget": 2048, "indexer_compress_ratio": 4, "intermediate_size": 12288})");

extern const Family kQwen4Moe =
    qwen4_family({"qwen4_moe", "qwen4_moe_text", "qwen4_exp", "qwen4_exp_text"},
                 R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
        "vocab_size": 248320, "num_key_value_heads": 2, "head_dim": 256,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "hc_count": 4, "hc_lowrank": 320, "indexer_n_heads": 4, "indexer_head_dim": 256,
        "indexer_budget": 2048, "indexer_compress_ratio": 4, "num_experts": 512,
        "num_experts_per_tok": 10, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "ple_conv_kernel_size": 4, "ngram_size": 3,
        "heads_per_ngram": 8, "ngram_vocab_size_base": 20000000,
        "make_ngram_vocab_size_divisible_by": 128, "seed": 1234})",
                 "expert_count");

}  // namespace lanner::models
