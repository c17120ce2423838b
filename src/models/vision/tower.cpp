#include "models/vision/tower.h"

#include <algorithm>
#include <array>
#include <future>
#include <utility>

namespace lanner {
namespace {

Image square_of(const Image& image, int top, int left, int side) {
  Image square({side, side});
  for (int y = 0; y < side; ++y) {
    std::copy_n(image.row(top + y) + int64_t{left} * Image::kChannels, square.row_bytes(),
                square.row(y));
  }
  return square;
}

}  // namespace

int ImageLayout::rows() const {
  int count = 0;
  for (const Grid& span : spans) count += span.count();
  return count;
}

int Tower::row_floats() const {
  int floats = 0;
  for (const NamedValue& output : program.outputs) floats += output.value.width;
  return floats;
}

std::vector<Image> Tower::cut_into_tiles(Image image, const ImageLayout& layout) const {
  for (const ImageSize size : layout.resizes) {
    if (size != image.size) image = resize(image, size, resampling);
  }
  std::vector<Image> tiles;
  if (const int side = layout.tile_side; side > 0) {
    for (int top = 0; top < image.size.height; top += side) {
      for (int left = 0; left < image.size.width; left += side) {
        tiles.push_back(square_of(image, top, left, side));
      }
    }
    image = resize(image, {side, side}, resampling);
  }
  tiles.push_back(std::move(image));
  return tiles;
}

void Tower::describe(const Image& tile, Step& step) const {
  const int block_side = patch_side * merge_side, block_patches = merge_side * merge_side;
  const Grid blocks{tile.size.height / block_side, tile.size.width / block_side};
  const int patches = blocks.count() * block_patches;
  step.tokens.assign(patches, 0);
  step.sequences = {{.rows = patches}};
  step.outputs.resize(blocks.count());
  step.details.resize(patches);
  step.inputs.resize(program.inputs.size());
  step.inputs[0].resize(int64_t{patches} * program.inputs[0].value.width);

  const auto describe_patch = [&](int patch) {
    float* value = step.inputs[0].data() + int64_t{patch} * program.inputs[0].value.width;
    const int block = patch / block_patches, within = patch % block_patches;
    const int row = block / blocks.columns * merge_side + within / merge_side;
    const int column = block % blocks.columns * merge_side + within % merge_side;
    step.details[patch] = {{0, row, column}};
    if (within == 0) step.outputs[block] = {.row = patch};
    for (int channel = 0; channel < Image::kChannels; ++channel) {
      const float* level_of = levels[channel].data();
      for (int y = row * patch_side; y < (row + 1) * patch_side; ++y) {
        const uint8_t* byte =
            tile.row(y) + int64_t{column} * patch_side * Image::kChannels + channel;
        for (int x = 0; x < patch_side; ++x, byte += Image::kChannels) *value++ = level_of[*byte];
      }
    }
  };
  // On one thread this takes a tenth of a GPU's time for the tower.
  constexpr int kParts = 4;
  std::array<std::future<void>, kParts> parts;
  for (int part = 0; part < kParts; ++part) {
    parts[part] = std::async([&, part] {
      for (int i = patches * part / kParts; i < patches * (part + 1) / kParts; ++i)
        describe_patch(i);
    });
  }
  for (std::future<void>& part : parts) part.get();
  if (look_up_positions) {
    look_up_positions({blocks.rows * merge_side, blocks.columns * merge_side}, step);
  }
}

}  // namespace lanner
