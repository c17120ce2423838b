// SigLIP takes squares of one size, with learned positions. Gemma 3 stretches an image to one
// square and averages its patches. Idefics3 and SmolVLM cut an image into many, and join their
// patches.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/sizes.h"
#include "models/files/layout.h"
#include "models/vision/tower_family.h"
#include "models/vision/tower_network.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

constexpr int kMostTilesAlong = 6;  // the tokens that name tiles go no further

// The rows that a square gives.
Grid siglip_rows(const TowerNetwork& net) {
  const int patches = net.size_up_to("image_size", kMaxTileSide) / net.tower.patch_side;
  if (patches == 0 || patches % net.tower.merge_side != 0) {
    net.config.reject("image_size", "must be a whole number of merged patches");
  }
  return {patches / net.tower.merge_side, patches / net.tower.merge_side};
}

Value siglip(TowerNetwork& net) {
  net.tower.most_rows = siglip_rows(net).count();
  net.tower.look_up_positions = [](Grid patches, Step& step) {
    std::ranges::transform(step.details, step.tokens.begin(), [&](const RowDetails& details) {
      return details.rope[kRowAxis] * patches.columns + details.rope[kColumnAxis];
    });
  };
  Value x = net.linear(net.pixels(), {net.weight(net.patch_matrix("v.patch_embd.weight")),
                                      net.vector("v.patch_embd.bias", net.width)});
  const Weight positions =
      net.checkpoint.matrix("v.position_embd.weight", net.tower.most_patches(), net.width);
  x = net.add(x, net.embed(net.weight(positions)));
  for (int block = 0; block < net.size_up_to("num_hidden_layers", kMaxLayers); ++block) {
    x = net.block(x, block, Bias::Yes, std::nullopt);
  }
  return net.layer_norm(x, "v.post_ln");
}

void rename_siglip(Tensors& tensors) {
  rename_tensors(tensors, {{"vision_tower.vision_model.", "v."},
                           {"vision_tower.", "v."},
                           {"vision_model.", "v."},
                           {"v.embeddings.patch_embedding", "v.patch_embd"},
                           {"v.embeddings.position_embedding", "v.position_embd"},
                           {"v.encoder.layers", "v.blk"},
                           {"v.post_layernorm", "v.post_ln"},
                           {".layer_norm", ".ln"},
                           {".self_attn.out_proj.", ".attn_out."},
                           {".mlp.fc1.", ".ffn_up."},
                           {".mlp.fc2.", ".ffn_down."}});
  std::erase_if(tensors, [](const auto& entry) { return entry.first.starts_with("v.head."); });
}

void gemma3_tower(TowerNetwork& net) {
  Tower& tower = net.tower;
  Value x =
      net.sum_squares(siglip(net), 1 / static_cast<float>(tower.merge_side * tower.merge_side));
  x = net.rms_norm(x, "mm.soft_emb_norm");
  const Weight projection = transpose(net.checkpoint.tensor("mm.input_projection.weight"));
  net.output("rows", net.linear(x, {net.weight(projection)}));

  tower.placeholder = "<start_of_image>";
  tower.row_token = "<image_soft_token>";
  tower.framing_tokens = {"<end_of_image>"};
  tower.input.sight = ImageInput::Sight::AllLayers;
  const int side = net.config.size("image_size");
  tower.lay_out = [side, rows = siglip_rows(net)](ImageSize) {
    return ImageLayout{.resizes = {{side, side}},
                       .text = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n",
                       .spans = {rows}};
  };
}

void read_gemma3_configs(const TowerConfigs& given, Json& settings) {
  if (given.processor.flag("do_pan_and_scan")) {
    given.processor.reject("do_pan_and_scan", "is set, and lanner does not crop images");
  }
  const Config so_far(settings, given.model.source());
  const auto rows = static_cast<int>(std::sqrt(given.model.size("mm_tokens_per_image", 256)));
  settings["merge_size"] =
      so_far.size("image_size") / so_far.size("patch_size") / std::max(rows, 1);
}

void gemma3_tower_from_safetensors(Tensors& tensors, const Config&) {
  rename_siglip(tensors);
  rename_tensors(tensors, {{"multi_modal_projector.mm_", "mm."}, {"_weight", ".weight"}});
  if (const auto gain = tensors.find("mm.soft_emb_norm.weight"); gain != tensors.end()) {
    gain->second = plus_one(gain->second);
  }
}

// Gives the longer side `length`, and the other its share of that, through `round`.
template <class Round>
ImageSize with_longer_side(ImageSize size, int length, const Round& round) {
  const double ratio = 1.0 * size.width / size.height;
  const bool is_wide = size.width >= size.height;
  const int other = round(static_cast<int>(is_wide ? length / ratio : length * ratio));
  return is_wide ? ImageSize{length, other} : ImageSize{other, length};
}

// Lanczos is applied twice, as the model's processor does it.
ImageLayout idefics3_layout(ImageSize size, int edge, int side, Grid rows, bool splits) {
  size = with_longer_side(size, edge, [](int other) { return std::max(other + other % 2, 1); });
  ImageLayout layout{.resizes = {size, {side, side}}};
  const int longer = round_up(std::max(size.width, size.height), side);
  if (splits && longer > side) {
    size = with_longer_side(size, longer,
                            [&](int other) { return round_up(std::max(other, 1), side); });
    layout.resizes[1] = size;
    layout.tile_side = side;
    for (int row = 1; row <= size.height / side; ++row) {
      for (int column = 1; column <= size.width / side; ++column) {
        layout.text += str("<fake_token_around_image><row_{}_col_{}><image>", row, column);
        layout.spans.push_back(rows);
      }
      layout.text += '\n';
    }
    layout.text += '\n';
  }
  layout.text += "<fake_token_around_image><global-img><image><fake_token_around_image>";
  layout.spans.push_back(rows);
  return layout;
}

void idefics3_tower(TowerNetwork& net) {
  net.output("rows", net.dense(net.join(siglip(net)), "mm.model.fc", Bias::No));

  Tower& tower = net.tower;
  tower.placeholder = tower.row_token = "<image>";
  tower.framing_tokens = {"<fake_token_around_image>"};
  const int side = net.config.size("image_size");
  const int longest = std::clamp(net.config.size("longest_edge", 4 * side), 1,
                                 std::min(kMostTilesAlong * side, kMaxTileSide));
  const bool splits = net.config.flag("splits");
  tower.lay_out = [=, rows = siglip_rows(net), most = net.image_tokens](ImageSize size) {
    for (int edge = longest;; edge = (edge - 1) / side * side) {
      ImageLayout layout = idefics3_layout(size, edge, side, rows, splits);
      if (layout.rows() <= most || layout.tile_side == 0 || edge <= side) return layout;
    }
  };
}

void read_idefics3_configs(const TowerConfigs& given, Json& settings) {
  const Config& processor = given.processor;
  settings["merge_size"] = given.model.size("scale_factor", 2);
  settings["longest_edge"] = processor.section("size").size("longest_edge");
  settings["splits"] = processor.flag("do_image_splitting", true);
  if (processor.section("max_image_size").size("longest_edge") != settings["image_size"]) {
    processor.reject("max_image_size", "is not the tower's image_size");
  }
}

void idefics3_tower_from_safetensors(Tensors& tensors, const Config&) {
  rename_siglip(tensors);
  rename_tensors(tensors, {{"connector.modality_projection.proj", "mm.model.fc"}});
}

}  // namespace

extern const TowerFamily kGemma3Tower{
    .model_types = {"gemma3"},
    .projector_type = "gemma3",
    .defaults = R"({"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
                    "hidden_act": "gelu_pytorch_tanh", "epsilon": 1e-6, "patch_size": 16,
                    "merge_size": 4, "image_size": 224, "resample": 2, "image_mean": 0.5,
                    "image_std": 0.5})",
    .read_configs = read_gemma3_configs,
    .from_safetensors = gemma3_tower_from_safetensors,
    .build = gemma3_tower,
};

extern const TowerFamily kIdefics3Tower{
    .model_types = {"idefics3", "smolvlm"},
    .projector_type = "idefics3",
    .defaults = R"({"hidden_size": 1152, "num_hidden_layers": 12, "num_attention_heads": 16,
                    "hidden_act": "gelu_pytorch_tanh", "epsilon": 1e-6, "patch_size": 32,
                    "merge_size": 2, "image_size": 224, "splits": true, "resample": 1,
                    "image_mean": 0.5, "image_std": 0.5})",
    .read_configs = read_idefics3_configs,
    .from_safetensors = idefics3_tower_from_safetensors,
    .build = idefics3_tower,
};

}  // namespace lanner::models
