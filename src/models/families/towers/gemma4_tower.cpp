// Gemma 4 scales every image to one area. Its tower has layers like its text's, with rope by column
// and row, and averages squares of patches. The 12B has no layers, and only projects large patches.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "models/files/layout.h"
#include "models/vision/tower_family.h"
#include "models/vision/tower_network.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

Grid gemma4_blocks(ImageSize size, int side, int most) {
  const double growth = std::sqrt(1.0 * most * side * side / static_cast<double>(size.area()));
  const auto blocks = [&](int length) { return static_cast<int>(growth * length / side); };
  return within({blocks(size.height), blocks(size.width)}, most);
}

void set_gemma4_layout(TowerNetwork& net) {
  Tower& tower = net.tower;
  tower.most_rows = std::min(net.config.size("max_soft_tokens"), net.image_tokens);
  tower.placeholder = tower.row_token = "<|image|>";
  tower.framing_tokens = {"<|image>", "<image|>"};
  tower.lay_out = [side = net.block_side(), most = tower.most_rows](ImageSize size) {
    const Grid grid = gemma4_blocks(size, side, most);
    return ImageLayout{.resizes = {{grid.columns * side, grid.rows * side}},
                       .text = "<|image><|image|><image|>",
                       .spans = {grid}};
  };
  // A GGUF does not say. Of the published models, only those with per-layer inputs are causal.
  if (net.config.flag("bidirectional", net.text.size("hidden_size_per_layer_input", 0) == 0)) {
    tower.input.sight = ImageInput::Sight::SlidingLayers;
  }
  tower.input.looked_up = net.text.size("pad_token_id", 0);
  if (tower.input.looked_up >= net.text.size("vocab_size")) {
    net.text.reject("pad_token_id", "is outside the vocabulary");
  }
}

// A patch's token is its column, and its type its row.
Value add_column_and_row(TowerNetwork& net, Value x) {
  const Weight both = net.checkpoint.tensor("v.position_embd.weight");
  const int64_t each = both.rows / 2, longest = int64_t{net.tower.most_rows} * net.tower.merge_side;
  const auto table = [&](int axis) {
    return net.weight(slice_rows(both, axis * each, std::min(each, longest)));
  };
  x = net.add(x, net.embed(table(0)));
  x = net.add(x, net.embed_types(table(1)));
  net.tower.look_up_positions = [last = static_cast<int>(each) - 1](Grid, Step& step) {
    step.types.resize(step.tokens.size());
    for (size_t patch = 0; patch < step.details.size(); ++patch) {
      step.tokens[patch] = std::min(step.details[patch].rope[kColumnAxis], last);
      step.types[patch] = std::min(step.details[patch].rope[kRowAxis], last);
    }
  };
  return x;
}

void output_gemma4_rows(TowerNetwork& net, Value x) {
  net.output("rows", net.dense(net.norm(x, net.rms_spec()), "mm.input_projection", Bias::No));
}

// (x - bias) * scale, as a product, since no op takes a vector for each.
Value standardize(TowerNetwork& net, Value x) {
  const std::vector<float> scales = net.checkpoint.vector("v.std_scale", x.width).floats();
  std::vector<float> biases = net.checkpoint.vector("v.std_bias", x.width).floats();
  std::vector<float> diagonal(scales.size() * scales.size());
  for (size_t i = 0; i < scales.size(); ++i) {
    diagonal[i * scales.size() + i] = scales[i];
    biases[i] *= -scales[i];
  }
  const WeightId matrix = net.weight(owned_weight("v.std_scale", x.width, diagonal));
  return net.linear(x, {matrix, net.weight(owned_weight("v.std_bias", x.width, biases))});
}

Value gemma4_block(TowerNetwork& net, Value x, const std::string& prefix, const RopeSpec& rope) {
  const int size = net.head_size();
  Value y = net.rms_norm(x, prefix + "ln1");
  Value q = net.dense(y, prefix + "attn_q", Bias::No);
  Value k = net.dense(y, prefix + "attn_k", Bias::No);
  Value v = net.dense(y, prefix + "attn_v", Bias::No);
  q = net.rms_norm(q, prefix + "attn_q_norm", size);
  k = net.rms_norm(k, prefix + "attn_k_norm", size);
  v = net.norm(v, net.rms_spec(), size);
  y = net.dense(net.attend_to_all(q, k, v, rope, 1), prefix + "attn_out", Bias::No);
  x = net.add(x, net.rms_norm(y, prefix + "attn_post_norm"));
  y = net.mlp(net.rms_norm(x, prefix + "ln2"), prefix, Bias::No, /*gated=*/true);
  return net.add(x, net.rms_norm(y, prefix + "ffn_post_norm"));
}

void gemma4_tower(TowerNetwork& net) {
  set_gemma4_layout(net);
  for (auto& channel : net.tower.levels) {
    for (float& level : channel) level = 2 * level - 1;
  }
  Value x = net.linear(net.pixels(), {net.weight(net.patch_matrix("v.patch_embd.weight"))});
  x = add_column_and_row(net, x);
  const RopeSpec rope = net.grid_rope(net.frequencies_for_both_axes(), kColumnAxis);
  for (int block = 0; block < net.size_up_to("num_hidden_layers", kMaxLayers); ++block) {
    x = gemma4_block(net, x, str("v.blk.{}.", block), rope);
  }
  const int side = net.tower.merge_side;
  x = net.sum_squares(x,
                      std::sqrt(static_cast<float>(net.width)) / static_cast<float>(side * side));
  output_gemma4_rows(net, net.checkpoint.has("v.std_bias") ? standardize(net, x) : x);
}

// Each half of a stored head is a rope of its own. Its second and third quarters change places, so
// that one rope pairs the same columns.
void gemma4_pair_halves(Tensors& tensors, const Config& settings) {
  const auto queries = tensors.find("v.blk.0.attn_q.weight");
  if (queries == tensors.end()) return;
  const int64_t quarter = queries->second.rows / settings.size("num_attention_heads") / 4;
  for (auto& [name, weight] : tensors) {
    for (const char* ending : {"_q.weight", "_k.weight", "_q_norm.weight", "_k_norm.weight"}) {
      if (name.ends_with(ending) && quarter > 0) weight = swap_output_axes(weight, 2, 2, quarter);
    }
  }
}

void gemma4_patches(TowerNetwork& net) {
  net.tower.patch_side = net.block_side();
  net.tower.merge_side = 1;
  set_gemma4_layout(net);
  const auto normalize = [&](Value in, const std::string& module) {
    return net.norm(in, {.kind = NormSpec::Kind::Layer,
                         .epsilon = 1e-5F,
                         .gain = net.vector(module + ".weight", in.width),
                         .bias = net.vector(module + ".bias", in.width)});
  };
  Value x = net.dense(normalize(net.pixels(), "v.patch_norm.1"), "v.patch_embd", Bias::Yes);
  x = add_column_and_row(net, normalize(x, "v.patch_norm.2"));
  output_gemma4_rows(net, net.pick_rows(normalize(x, "v.patch_norm.3")));
}

void read_gemma4_configs(const TowerConfigs& given, Json& settings) {
  if (given.vision.has("mm_embed_dim")) settings["hidden_size"] = given.vision.size("mm_embed_dim");
  settings["max_soft_tokens"] = given.processor.size("max_soft_tokens", 280);
  const Config text = given.model.section("text_config");
  const bool is_unified = given.model.string("model_type") == "gemma4_unified";
  settings["bidirectional"] = text.json().contains("use_bidirectional_attention")
                                  ? text.has("use_bidirectional_attention")
                                  : is_unified;
}

// Transformers has each pixel's channels together.
void put_channels_first(Tensors& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) return;
  Weight& weight = found->second;
  weight = swap_input_axes(weight, weight.cols / Image::kChannels, Image::kChannels, 1);
}

void gemma4_tower_from_safetensors(Tensors& tensors, const Config&) {
  rename_tensors(tensors, {{"vision_tower.", "v."},
                           {"v.patch_embedder.input_proj", "v.patch_embd"},
                           {"v.patch_embedder.position_embedding_table", "v.position_embd.weight"},
                           {"v.encoder.layers", "v.blk"},
                           {"embed_vision.embedding_projection", "mm.input_projection"},
                           {".linear.weight", ".weight"},
                           {".self_attn.o_proj.", ".attn_out."},
                           {".self_attn.", ".attn_"},
                           {".input_layernorm.", ".ln1."},
                           {".post_attention_layernorm.", ".attn_post_norm."},
                           {".pre_feedforward_layernorm.", ".ln2."},
                           {".post_feedforward_layernorm.", ".ffn_post_norm."}});
  put_channels_first(tensors, "v.patch_embd.weight");
}

void gemma4_patches_from_safetensors(Tensors& tensors, const Config&) {
  rename_tensors(tensors, {{"vision_embedder.", "embed_vision."},
                           {".multimodal_embedder.", "."},
                           {"embed_vision.embedding_projection", "mm.input_projection"},
                           {"embed_vision.patch_dense", "v.patch_embd"},
                           {"embed_vision.patch_ln", "v.patch_norm."},
                           {"embed_vision.pos_norm", "v.patch_norm.3"},
                           {"embed_vision.pos_embedding", "v.position_embd.weight"}});
  for (const char* name : {"v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"}) {
    put_channels_first(tensors, name);
  }
  if (const auto table = tensors.find("v.position_embd.weight"); table != tensors.end()) {
    table->second = swap_output_axes(table->second, table->second.rows / 2, 2, 1);
  }
}

}  // namespace

extern const TowerFamily kGemma4Tower{
    .model_types = {"gemma4"},
    .projector_type = "gemma4v",
    .defaults = R"({"hidden_size": 768, "num_hidden_layers": 16, "num_attention_heads": 12,
                    "hidden_act": "gelu_pytorch_tanh", "epsilon": 1e-6, "rope_theta": 100,
                    "patch_size": 16, "merge_size": 3, "image_size": 224, "max_soft_tokens": 280,
                    "resample": 3, "image_mean": 0, "image_std": 1})",
    .read_configs = read_gemma4_configs,
    .from_safetensors = gemma4_tower_from_safetensors,
    .position_tables = 2,
    .order_for_rope = gemma4_pair_halves,
    .build = gemma4_tower,
};

extern const TowerFamily kGemma4Patches{
    .model_types = {"gemma4_unified"},
    .projector_type = "gemma4uv",
    .defaults = R"({"hidden_size": 3840, "num_hidden_layers": 0, "num_attention_heads": 0,
                    "epsilon": 1e-6, "patch_size": 16, "merge_size": 3, "image_size": 224,
                    "max_soft_tokens": 280, "resample": 3, "image_mean": 0, "image_std": 1})",
    .read_configs = read_gemma4_configs,
    .from_safetensors = gemma4_patches_from_safetensors,
    .has_square_patches = false,
    .position_tables = 2,
    .build = gemma4_patches,
};

}  // namespace lanner::models
