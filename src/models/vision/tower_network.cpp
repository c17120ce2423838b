#include "models/vision/tower_network.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/rounded_math.h"
#include "models/settings.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

std::vector<double> for_each_channel(const Config& config, std::string_view key) {
  std::vector<double> values = config.numbers(key);
  if (values.size() == 1) values.resize(Image::kChannels, values[0]);
  if (values.size() != Image::kChannels) config.reject(key, "must have three numbers");
  return values;
}

}  // namespace

TowerNetwork::TowerNetwork(const Checkpoint& checkpoint, const Config& text, int image_tokens)
    : Network(checkpoint, 1), text(text), image_tokens(image_tokens) {
  tower.patch_side = size_up_to("patch_size", kMaxPatchSide);
  tower.merge_side = size_up_to("merge_size", kMaxMergeSide);
  const int64_t resample = config.integer("resample");
  if (resample < 1 || resample > 3) {
    config.reject("resample",
                  str("is {}; lanner has 1 (Lanczos), 2 (bilinear) and 3 (bicubic)", resample));
  }
  tower.resampling = static_cast<Resampling>(resample);
  const std::vector<double> means = for_each_channel(config, "image_mean");
  const std::vector<double> deviations = for_each_channel(config, "image_std");
  for (int channel = 0; channel < Image::kChannels; ++channel) {
    if (!(deviations[channel] > 0)) config.reject("image_std", "must be above 0");
    for (int byte = 0; byte < 256; ++byte) {
      tower.levels[channel][byte] =
          static_cast<float>((byte / 255.0 - means[channel]) / deviations[channel]);
    }
  }
}

int TowerNetwork::size_up_to(std::string_view key, int most) const {
  const int size = config.size(key);
  if (size > most) config.reject(key, str("is {}; lanner supports up to {}", size, most));
  return size;
}

int TowerNetwork::head_size() const {
  const std::string separate = "v.blk.0.attn_q.weight";
  const int64_t queries = checkpoint.has(separate) ? checkpoint.tensor(separate).rows : width;
  const int heads = config.size("num_attention_heads");
  if (queries % heads != 0 || queries / heads > kMaxHeadSize) {
    config.reject("num_attention_heads",
                  str("is {}, which does not suit {} queries", heads, queries));
  }
  return static_cast<int>(queries / heads);
}

Value TowerNetwork::pixels() {
  return input("pixels", Image::kChannels * tower.patch_side * tower.patch_side);
}

Weight TowerNetwork::patch_matrix(const std::string& tensor) const {
  return reshape(checkpoint.tensor(tensor),
                 int64_t{Image::kChannels} * tower.patch_side * tower.patch_side);
}

Value TowerNetwork::clamp(Value x, const std::string& bounds) {
  if (!checkpoint.has(bounds + "_min")) return x;
  const float least = checkpoint.vector(bounds + "_min", 1).floats()[0];
  const float most = checkpoint.vector(bounds + "_max", 1).floats()[0];
  if (!(least <= most)) fail("{}: {}_min is above its maximum", checkpoint.source(), bounds);
  if (std::isinf(least) && std::isinf(most)) return x;
  return activate(x, {.kind = Activation::Kind::Clamp, .limit = most, .alpha = least});
}

Value TowerNetwork::dense(Value x, const std::string& module, Bias bias) {
  x = clamp(x, module + ".input");
  x = project(x, module, checkpoint.tensor(module + ".weight").rows, bias);
  return clamp(x, module + ".output");
}

RopeSpec TowerNetwork::grid_rope(std::span<const float> frequencies, int first_axis) {
  if (head_size() % 4 != 0) {
    config.reject("num_attention_heads", "must leave heads of a multiple of 4, for rope");
  }
  const size_t pairs = frequencies.size();
  std::vector<float> table(frequencies.begin(), frequencies.end());
  table.insert(table.end(), pairs / 2, static_cast<float>(first_axis));
  table.insert(table.end(), pairs / 2, static_cast<float>(kRowAxis + kColumnAxis - first_axis));
  return {.frequencies = weight(owned_weight("rope", std::ssize(frequencies), table)),
          .has_axes = true};
}

std::vector<float> TowerNetwork::frequencies_for_both_axes() const {
  const int each = head_size() / 4;
  const float theta = positive(config, "rope_theta");
  std::vector<float> frequencies(2 * static_cast<size_t>(each));
  for (int i = 0; i < 2 * each; ++i) {
    frequencies[i] =
        1 / rounded_pow(theta, static_cast<float>(i % each) / static_cast<float>(each));
  }
  return frequencies;
}

Value TowerNetwork::attend_to_all(Value queries, Value keys, Value values,
                                  const std::optional<RopeSpec>& spec, float scale) {
  const int size = head_size();
  if (spec) {
    queries = rope(queries, size, *spec);
    keys = rope(keys, size, *spec);
  }
  return attend({.queries = queries,
                 .cache = write_cache(keys, values, keys.width / size),
                 .scale = scale,
                 .causal = false});
}

Value TowerNetwork::block(Value x, int index, Bias bias, const std::optional<RopeSpec>& spec) {
  const std::string prefix = str("v.blk.{}.", index);
  const auto normalize = [&](Value in, const char* name) {
    return bias == Bias::Yes ? layer_norm(in, prefix + name) : rms_norm(in, prefix + name);
  };
  Value y = normalize(x, "ln1");
  std::array<Value, 3> heads;
  if (checkpoint.has(prefix + "attn_qkv.weight")) {
    y = project(y, prefix + "attn_qkv", int64_t{3} * width, bias);
    heads = {y.columns(0, width), y.columns(width, width), y.columns(2 * width, width)};
  } else {
    for (int i = 0; i < 3; ++i) heads[i] = project(y, prefix + "attn_" + "qkv"[i], width, bias);
  }
  y = attend_to_all(heads[0], heads[1], heads[2], spec,
                    1 / std::sqrt(static_cast<float>(head_size())));
  x = add(x, dense(y, prefix + "attn_out", bias));
  return add(x, mlp(normalize(x, "ln2"), prefix, bias, /*gated=*/bias == Bias::No));
}

Value TowerNetwork::mlp(Value x, const std::string& prefix, Bias bias, bool gated) {
  const Value first = dense(x, prefix + (gated ? "ffn_gate" : "ffn_up"), bias);
  const auto up = gated ? std::optional(dense(x, prefix + "ffn_up", bias)) : std::nullopt;
  return dense(activate(first, activation(config, "hidden_act", ""), up), prefix + "ffn_down",
               bias);
}

Value TowerNetwork::join(Value x) { return join_rows(x, tower.merge_side * tower.merge_side); }

Value TowerNetwork::sum_squares(Value x, float factor) {
  const Value joined = join(x);
  Value sum = joined.columns(0, x.width);
  for (int at = x.width; at < joined.width; at += x.width) {
    sum = add(sum, joined.columns(at, x.width));
  }
  return scale(sum, factor);
}

Grid within(Grid grid, int most) {
  int& longer = grid.rows > grid.columns ? grid.rows : grid.columns;
  int& shorter = grid.rows > grid.columns ? grid.columns : grid.rows;
  shorter = std::clamp(shorter, 1, most);
  longer = std::clamp(longer, 1, most / shorter);
  return grid;
}

}  // namespace lanner::models
