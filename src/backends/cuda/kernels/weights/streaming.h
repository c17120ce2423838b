#pragma once

#include "backends/cuda/kernels/products/product.h"
#include "quant/strips.h"

// What a piece of the host's experts needs besides packing.

namespace lanner::cuda {

// Puts each row's bytes back in order, with its codes still spread.
struct StripsToRows {
  StripLayout layout;
  int lanes, strips;
  const uint8_t* in;
  uint8_t* out;
  int pitch;  // of its rows, a multiple of 32 bytes
};
void launch_strips_to_rows(Queue& queue, const StripsToRows& move);

// Copies the tiles of experts [first, end), and their count.
struct TileChoice {
  ExpertOrder all, chosen;
  int first, end;
};
void launch_choose_tiles(Queue& queue, const TileChoice& choice);

}  // namespace lanner::cuda
