#pragma once

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "media/resize.h"
#include "models/vision/image_input.h"
#include "program/program.h"
#include "program/step.h"

namespace lanner {

struct Grid {
  int rows = 0, columns = 0;

  int count() const { return rows * columns; }
};

// What becomes of an image of some size.
struct ImageLayout {
  std::vector<ImageSize> resizes;  // one after another
  // Unless 0, it is then cut into squares, in row order, and also squeezed whole into a last one.
  int tile_side = 0;
  // Replaces the placeholder. Each Tower::row_token in it stands for the rows of the next span.
  std::string text;
  std::vector<Grid> spans;

  int rows() const;
};

// A model's way from pixels to rows of its prompt. The program takes one tile in a step, a patch to
// a row. Each square of `merge_side` patches lies together, and its first row is picked. A row of
// the prompt is the program's outputs, side by side.
struct Tower {
  Program program;  // not yet fused
  int patch_side = 0, merge_side = 1;
  int most_rows = 0;  // of the prompt, that one tile gives
  Resampling resampling = Resampling::kBicubic;
  std::array<std::array<float, 256>, Image::kChannels> levels{};  // what each byte stands for

  std::string placeholder;  // the token that the chat template writes for an image
  std::string row_token;
  std::vector<std::string> framing_tokens;  // others that the tokenizer must have
  ImageInput input;

  std::function<ImageLayout(ImageSize)> lay_out;
  // Sets the tokens, types and further inputs of a step from its details, for tables of positions.
  std::function<void(Grid patches, Step& step)> look_up_positions;

  int row_floats() const;
  int most_patches() const { return most_rows * merge_side * merge_side; }

  std::vector<Image> cut_into_tiles(Image image, const ImageLayout& layout) const;
  // Fills in all of the step but its pages.
  void describe(const Image& tile, Step& step) const;
};

}  // namespace lanner
