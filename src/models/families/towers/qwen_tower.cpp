// The tower of Qwen3-VL, Qwen3.5 and Qwen4. It takes an image at about its own size, with learned
// positions that are stretched to it and rope by row and column. In Qwen3-VL, some blocks also feed
// the first layers of the text model.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "models/files/layout.h"
#include "models/files/standard_config.h"
#include "models/vision/tower_family.h"
#include "models/vision/tower_network.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

constexpr int kCorners = 4;

// Sides round to whole blocks, halves to even, unless the area would then be out of bounds.
Grid qwen_blocks(ImageSize size, int side, double least_pixels, double most_pixels) {
  const auto blocks = [&](auto round) {
    return Grid{static_cast<int>(round(size.height)), static_cast<int>(round(size.width))};
  };
  const Grid nearest = blocks([&](double length) { return std::nearbyint(length / side); });
  const double pixels = 1.0 * nearest.rows * nearest.columns * side * side;
  const auto area = static_cast<double>(size.area());
  if (pixels > most_pixels) {
    const double excess = std::sqrt(area / most_pixels);
    return blocks([&](double length) { return std::floor(length / excess / side); });
  }
  if (pixels >= least_pixels) return nearest;
  const double growth = std::sqrt(least_pixels / area);
  return blocks([&](double length) { return std::ceil(length * growth / side); });
}

void set_qwen_layout(TowerNetwork& net) {
  Tower& tower = net.tower;
  const int side = net.block_side();
  const double most =
      std::min(net.config.number("max_pixels"), 1.0 * net.image_tokens * side * side);
  const double least = std::min(net.config.number("min_pixels"), most);
  if (!(least >= 1)) net.config.reject("min_pixels", "and max_pixels must be above 0");
  // Rounding up can take a thin image past the processor's own limit.
  tower.most_rows = std::min(net.image_tokens, 2 * static_cast<int>(most / side / side) + 128);
  tower.placeholder = tower.row_token = "<|image_pad|>";
  tower.lay_out = [=, most_rows = tower.most_rows, text = tower.row_token](ImageSize size) {
    const Grid grid = within(qwen_blocks(size, side, least, most), most_rows);
    return ImageLayout{
        .resizes = {{grid.columns * side, grid.rows * side}}, .text = text, .spans = {grid}};
  };

  const Config rope = net.text.section("rope_parameters").section(kFullLayer);
  std::vector<int64_t> sections = rope.integers("mrope_section");
  if (sections.empty()) {
    sections = {11, 11, 10};
    if (net.text.string("model_type").starts_with("qwen3_vl")) sections = {24, 20, 20};
  }
  if (sections.size() < 3 || std::ranges::min(sections) < 0 ||
      std::ranges::max(sections) > kMaxHeadSize) {
    rope.reject("mrope_section", "must be three numbers of pairs");
  }
  tower.input.row_pairs = static_cast<int>(sections[1]);
  tower.input.column_pairs = static_cast<int>(sections[2]);
}

// A patch's token is the table's entry above it and to its left, and its second input has the
// shares of the four entries around it.
void place_between_entries(int side, Grid patches, Step& step) {
  const auto stretched = [&](int index, int count) {
    const float place = count == 1 ? 0 : static_cast<float>(1.0 * index * (side - 1) / (count - 1));
    return std::pair{static_cast<int>(place), place - std::floor(place)};
  };
  std::vector<float>& shares = step.inputs[1];
  shares.clear();
  for (size_t patch = 0; patch < step.details.size(); ++patch) {
    const auto [row, down] = stretched(step.details[patch].rope[kRowAxis], patches.rows);
    const auto [column, right] = stretched(step.details[patch].rope[kColumnAxis], patches.columns);
    step.tokens[patch] = row * side + column;
    shares.insert(shares.end(),
                  {(1 - down) * (1 - right), (1 - down) * right, down * (1 - right), down * right});
  }
}

Value add_stretched_positions(TowerNetwork& net, Value x) {
  const Weight table = net.checkpoint.tensor("v.position_embd.weight");
  const auto side = static_cast<int64_t>(std::sqrt(table.rows));
  if (side * side != table.rows) fail("{} has {} rows, which is no square", table.name, table.rows);
  const Value shares = net.input("shares", kCorners);
  for (int corner = 0; corner < kCorners; ++corner) {
    const auto neighbour = [=](int64_t entry) {
      return std::min(entry / side + corner / 2, side - 1) * side +
             std::min(entry % side + corner % 2, side - 1);
    };
    const Value entry = net.embed(net.weight(gather_rows(table, table.rows, neighbour)));
    x = net.add(x, net.multiply(entry, shares.columns(corner, 1)));
  }
  net.tower.look_up_positions = [side](Grid patches, Step& step) {
    place_between_entries(static_cast<int>(side), patches, step);
  };
  return x;
}

// A still image is both frames of a video's patch, so their matrices add up.
Value project_both_frames(TowerNetwork& net) {
  const Weight first = net.patch_matrix("v.patch_embd.weight");
  const Weight second = net.patch_matrix("v.patch_embd.weight.1");
  if (second.rows != first.rows) fail("{} and {} differ in shape", first.name, second.name);
  std::vector<float> sums = first.floats();
  std::ranges::transform(sums, second.floats(), sums.begin(), std::plus());
  return net.linear(net.pixels(), {net.weight(owned_weight(first.name, first.cols, sums)),
                                   net.vector("v.patch_embd.bias", net.width)});
}

Value qwen_merger(TowerNetwork& net, Value x, const std::string& first, const std::string& second) {
  x = net.activate(net.dense(x, first, Bias::Yes), {Activation::Kind::GeluErf});
  return net.dense(x, second, Bias::Yes);
}

void qwen_tower(TowerNetwork& net) {
  set_qwen_layout(net);
  Value x = add_stretched_positions(net, project_both_frames(net));
  const RopeSpec rope = net.grid_rope(net.frequencies_for_both_axes(), kRowAxis);
  const std::vector<int64_t> deep_blocks = net.config.integers("deepstack_visual_indexes");
  std::vector<Value> deep;
  for (int block = 0; block < net.size_up_to("num_hidden_layers", kMaxLayers); ++block) {
    x = net.block(x, block, Bias::Yes, rope);
    if (std::ranges::count(deep_blocks, block) == 0) continue;
    const std::string own = str("v.deepstack.{}.", block);
    deep.push_back(
        qwen_merger(net, net.layer_norm(net.join(x), own + "norm"), own + "fc1", own + "fc2"));
  }
  if (deep.size() != deep_blocks.size()) {
    net.config.reject("deepstack_visual_indexes", "must be different blocks of the tower");
  }
  net.output("rows", qwen_merger(net, net.join(net.layer_norm(x, "v.post_ln")), "mm.0", "mm.2"));
  for (const Value features : deep) net.output("deep features", features);
  net.tower.input.deep_layers = static_cast<int>(deep.size());
}

void read_qwen_configs(const TowerConfigs& given, Json& settings) {
  if (given.vision.size("temporal_patch_size", 2) != 2) {
    given.vision.reject("temporal_patch_size", "must be 2");
  }
  if (!given.model.string("model_type").starts_with("qwen3_vl")) {
    settings["deepstack_visual_indexes"] = Json::array();
  }
  const Config size = given.processor.section("size");
  for (const auto& [key, edge] :
       {std::pair{"min_pixels", "shortest_edge"}, std::pair{"max_pixels", "longest_edge"}}) {
    if (size.has(edge)) settings[key] = size.integer(edge);
    if (given.processor.has(key)) settings[key] = given.processor.integer(key);
  }
}

void qwen_tower_from_safetensors(Tensors& tensors, const Config& settings) {
  const std::vector<int64_t> deep_blocks = settings.integers("deepstack_visual_indexes");
  for (size_t i = 0; i < deep_blocks.size(); ++i) {
    rename_tensors(tensors, {{str("visual.deepstack_merger_list.{}.", i),
                              str("v.deepstack.{}.", deep_blocks[i])}});
  }
  rename_tensors(tensors, {{"visual.patch_embed.proj", "v.patch_embd"},
                           {"visual.pos_embed", "v.position_embd"},
                           {"visual.blocks", "v.blk"},
                           {"visual.merger.norm", "v.post_ln"},
                           {"visual.merger.linear_fc1", "mm.0"},
                           {"visual.merger.linear_fc2", "mm.2"},
                           {".norm1.", ".ln1."},
                           {".norm2.", ".ln2."},
                           {".attn.qkv.", ".attn_qkv."},
                           {".attn.proj.", ".attn_out."},
                           {".mlp.linear_fc1.", ".ffn_up."},
                           {".mlp.linear_fc2.", ".ffn_down."},
                           {".linear_fc", ".fc"}});
  // It is [outputs, channels, frames, side, side].
  const std::string name = "v.patch_embd.weight";
  const auto both = take(tensors, name);
  for (int frame = 0; both && frame < 2; ++frame) {
    const int64_t side = both->cols;
    tensors[frame == 0 ? name : name + ".1"] =
        gather_rows(*both, both->rows / (2 * side) * side,
                    [=](int64_t row) { return row + (row / side + frame) * side; });
  }
}

}  // namespace

extern const TowerFamily kQwenTower{
    .model_types = {"qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe",
                    "qwen4_exp"},
    .projector_type = "qwen3vl_merger",
    .defaults = R"({"hidden_size": 1152, "num_hidden_layers": 27, "num_attention_heads": 16,
                    "hidden_act": "gelu_pytorch_tanh", "epsilon": 1e-6, "rope_theta": 1e4,
                    "patch_size": 16, "merge_size": 2, "image_size": 768,
                    "deepstack_visual_indexes": [8, 16, 24], "min_pixels": 65536,
                    "max_pixels": 16777216, "resample": 3, "image_mean": 0.5, "image_std": 0.5})",
    .read_configs = read_qwen_configs,
    .from_safetensors = qwen_tower_from_safetensors,
    .merge_key = "spatial_merge_size",
    .build = qwen_tower,
};

}  // namespace lanner::models
