#pragma once

#include <cstdint>
#include <optional>

#include "base/token.h"

namespace lanner {

// What a tower asks of the text model that takes its rows.
struct ImageInput {
  // The layers in which an image's rows see each other, and not only those before them.
  enum class Sight : uint8_t { None, SlidingLayers, AllLayers };

  Sight sight = Sight::None;
  // After each of the first so many layers, an image's rows get further features added.
  int deep_layers = 0;
  // Of every three pairs of rope, the second turns by an image's row and the third by its column,
  // until so many have. With none, an image's rows have consecutive positions.
  int row_pairs = 0, column_pairs = 0;
  // What an image's rows look up in tables of tokens, if that matters.
  std::optional<Token> looked_up;

  bool has_grid_positions() const { return row_pairs + column_pairs > 0; }
};

}  // namespace lanner
