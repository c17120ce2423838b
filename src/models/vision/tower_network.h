#pragma once

#include <optional>
#include <span>
#include <string>

#include "models/network.h"
#include "models/vision/tower.h"

namespace lanner::models {

inline constexpr int kMaxPatchSide = 64, kMaxMergeSide = 16, kMaxTileSide = 4096;

// The Network of a tower, and the blocks that towers share. Its config is the tower's.
class TowerNetwork : public Network {
 public:
  TowerNetwork(const Checkpoint& checkpoint, const Config& text, int image_tokens);

  const Config& text;      // the text model's config
  const int image_tokens;  // a larger image is scaled down to about so many rows
  Tower tower;             // the family fills in what the config does not say

  // A setting that must be from 1 to `most`.
  int size_up_to(std::string_view key, int most) const;
  int head_size() const;
  int block_side() const { return tower.patch_side * tower.merge_side; }

  // Each row's pixels, a channel after another.
  Value pixels();
  // A convolution's weight, as the matrix that multiplies them.
  Weight patch_matrix(const std::string& tensor) const;
  // As many outputs as the matrix has. Its input and output are clamped if the file has bounds.
  Value dense(Value x, const std::string& module, Bias bias);

  // The first quarter of a head turns by `first_axis`, at the first half of the frequencies, and
  // the second quarter by the other axis, at the rest.
  RopeSpec grid_rope(std::span<const float> frequencies, int first_axis);
  // theta^(-4j / head size), twice over.
  std::vector<float> frequencies_for_both_axes() const;

  // Every row sees every other.
  Value attend_to_all(Value queries, Value keys, Value values, const std::optional<RopeSpec>& rope,
                      float scale);
  // x += attention(norm(x)); x += mlp(norm(x)). With biases, the norms are layer norms.
  Value block(Value x, int index, Bias bias, const std::optional<RopeSpec>& rope);
  Value mlp(Value x, const std::string& prefix, Bias bias, bool gated);

  // The patches of each merged square, side by side or added up.
  Value join(Value x);
  Value sum_squares(Value x, float factor);

 private:
  Value clamp(Value x, const std::string& bounds);
};

inline constexpr int kRowAxis = 1, kColumnAxis = 2;  // of RowDetails::rope

// Shortens the longer side until the grid has at most `most` cells.
Grid within(Grid grid, int most);

}  // namespace lanner::models
