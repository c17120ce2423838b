// Mistral 3's tower: Llama's layers, with rope by row and column, on an image at about its own
// size. A token ends each row of the image in the prompt.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/rounded_math.h"
#include "base/sizes.h"
#include "models/files/layout.h"
#include "models/settings.h"
#include "models/vision/tower_family.h"
#include "models/vision/tower_network.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

ImageLayout pixtral_layout(ImageSize size, int edge, int side, int most) {
  const double excess = std::max(1.0 * std::max(size.height, size.width) / edge, 1.0);
  const auto blocks = [&](int length) { return ceil_div(static_cast<int>(length / excess), side); };
  Grid grid{blocks(size.height), blocks(size.width)};
  if (grid.count() > most) {
    const double share = std::sqrt(1.0 * most / grid.count());
    grid = {static_cast<int>(grid.rows * share), static_cast<int>(grid.columns * share)};
  }
  grid = within(grid, most);
  ImageLayout layout{.resizes = {{grid.columns * side, grid.rows * side}}};
  for (int row = 1; row <= grid.rows; ++row) {
    layout.text += row < grid.rows ? "[IMG][IMG_BREAK]" : "[IMG][IMG_END]";
    layout.spans.push_back({1, grid.columns});
  }
  return layout;
}

void set_pixtral_layout(TowerNetwork& net) {
  Tower& tower = net.tower;
  const int side = net.block_side();
  const int edge =
      net.size_up_to(net.config.has("longest_edge") ? "longest_edge" : "image_size", kMaxTileSide);
  tower.most_rows = std::min(ceil_div(edge, side) * ceil_div(edge, side), net.image_tokens);
  tower.placeholder = tower.row_token = "[IMG]";
  tower.framing_tokens = {"[IMG_BREAK]", "[IMG_END]"};
  tower.lay_out = [=, most = tower.most_rows](ImageSize size) {
    return pixtral_layout(size, edge, side, most);
  };
}

// The stored matrix takes each channel's patches together.
Value merge_pixtral_patches(TowerNetwork& net, Value x) {
  const Value joined = net.join(x);
  Weight matrix = net.checkpoint.matrix("mm.patch_merger.weight", x.width, joined.width);
  if (is_quantized(matrix.format)) matrix = map_values(matrix, std::identity{});
  return net.linear(joined,
                    {net.weight(swap_input_axes(matrix, x.width, joined.width / x.width, 1))});
}

void pixtral_tower(TowerNetwork& net) {
  set_pixtral_layout(net);
  // Rows take the even ones of the usual frequencies, and columns the odd ones.
  std::vector<float> frequencies = net.frequencies_for_both_axes();
  const float step =
      rounded_pow(positive(net.config, "rope_theta"), 2 / static_cast<float>(net.head_size()));
  for (size_t i = frequencies.size() / 2; i < frequencies.size(); ++i) frequencies[i] /= step;
  const RopeSpec rope = net.grid_rope(frequencies, kRowAxis);

  Value x = net.linear(net.pixels(), {net.weight(net.patch_matrix("v.patch_embd.weight"))});
  x = net.rms_norm(x, "v.pre_ln");
  for (int block = 0; block < net.size_up_to("num_hidden_layers", kMaxLayers); ++block) {
    x = net.block(x, block, Bias::No, rope);
  }
  x = net.norm(x, {.epsilon = positive(net.text, "rms_norm_eps"),
                   .gain = net.vector("mm.input_norm.weight", x.width)});
  const Bias bias = net.checkpoint.has("mm.1.bias") ? Bias::Yes : Bias::No;
  x = net.dense(merge_pixtral_patches(net, x), "mm.1", bias);
  x = net.activate(x, activation(net.config, "projector_hidden_act", ""));
  net.output("rows", net.dense(x, "mm.2", bias));
}

// A GGUF has the columns of a pair side by side.
void reorder_pixtral_heads(Tensors& tensors, const Config& settings, bool to_gguf) {
  const int half = settings.size("hidden_size") / settings.size("num_attention_heads") / 2;
  for (auto& [name, weight] : tensors) {
    if (half == 0 || (!name.ends_with(".attn_q.weight") && !name.ends_with(".attn_k.weight")))
      continue;
    weight = to_gguf ? swap_output_axes(weight, 2, half, 1) : swap_output_axes(weight, half, 2, 1);
  }
}

void pixtral_pair_halves(Tensors& tensors, const Config& settings) {
  reorder_pixtral_heads(tensors, settings, /*to_gguf=*/false);
}

void read_pixtral_configs(const TowerConfigs& given, Json& settings) {
  const Config& model = given.model;
  if (const auto layers = model.integers("vision_feature_layer");
      !layers.empty() && layers != std::vector<int64_t>{-1}) {
    model.reject("vision_feature_layer", "must be -1");
  }
  settings["merge_size"] = model.size("spatial_merge_size", 2);
  settings["projector_hidden_act"] = model.string("projector_hidden_act", "gelu");
  settings["longest_edge"] = given.processor.section("size").size("longest_edge");
}

void pixtral_tower_from_safetensors(Tensors& tensors, const Config& settings) {
  rename_tensors(tensors, {{"vision_tower.", "v."},
                           {"v.patch_conv", "v.patch_embd"},
                           {"v.ln_pre", "v.pre_ln"},
                           {"v.transformer.layers", "v.blk"},
                           {".attention_norm.", ".ln1."},
                           {".ffn_norm.", ".ln2."},
                           {".attention.o_proj.", ".attn_out."},
                           {".attention.", ".attn_"},
                           {"_proj.", "."},
                           {".feed_forward.", "."},
                           {"multi_modal_projector.norm", "mm.input_norm"},
                           {"multi_modal_projector.patch_merger.merging_layer", "mm.patch_merger"},
                           {"multi_modal_projector.linear_", "mm."}});
  reorder_pixtral_heads(tensors, settings, /*to_gguf=*/true);
}

}  // namespace

extern const TowerFamily kPixtralTower{
    .model_types = {"mistral3"},
    .projector_type = "pixtral",
    .defaults = R"({"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16,
                    "hidden_act": "gelu", "projector_hidden_act": "gelu", "epsilon": 1e-5,
                    "rope_theta": 1e4, "patch_size": 16, "merge_size": 2, "image_size": 1024,
                    "resample": 3, "image_mean": [0.48145466, 0.4578275, 0.40821073],
                    "image_std": [0.26862954, 0.26130258, 0.27577711]})",
    .read_configs = read_pixtral_configs,
    .from_safetensors = pixtral_tower_from_safetensors,
    .merge_key = "spatial_merge_size",
    .break_token = "[IMG_BREAK]",
    .order_for_rope = pixtral_pair_halves,
    .build = pixtral_tower,
};

}  // namespace lanner::models
