#pragma once

#include "backends/common/low_ranks.h"
#include "backends/cuda/kernels/products/product.h"

// What adapters add to a product. One kernel takes the input down to the ranks before the product,
// and the kernel that finishes the product takes those up again. A product of one row does both.

namespace lanner::cuda {

// Of one projection; a gate and its up are two.
struct LowRanks {
  const LowRankPlace* places = nullptr;
  int adapters = 0;
  int first_block = 0, rank_blocks = 0;  // among those of all the product's projections
  int outputs = 0;                       // with their padding
  // Where the blocks of a product of one row leave each other the pieces of its ranks, as
  // [rank][piece]. Each word has a float under its step's serial, so nothing is ever cleared.
  uint64_t* pieces = nullptr;
};

inline constexpr int kRankPieceColumns = 1024;

inline constexpr int kMaxRankSplits = 16;

struct Adapters {
  LowRanks projections[kMaxLinearParts];
  int rank_blocks = 0;
  // The input's columns are cut in so many pieces, whatever the step.
  int splits = 1;
  float* ranks = nullptr;  // [row][split][rank block][kRankBlock]
  const AdapterTile* tiles = nullptr;
  int tile_count = 0;
};

int rank_splits(const Product& product);
// Also fills the product's `factors`, if its input has squares.
// If it `follows_product`, that is one of Hopper's wide ones with the same inputs. Those let the
// next kernel start only once their inputs exist, so this runs on whatever they leave idle.
void launch_down_to_ranks(Queue& queue, const Product& product, const Adapters& adapters,
                          bool follows_product, const Work& work);

// For one row: launch_skinny, with one more warp in each block for the adapter.
void launch_adapted_skinny(Queue& queue, const Product& product, const Adapters& adapters,
                           const Work& work);

// A product's plain sums, with no factor or bias, as terms to add. Each part starts at a multiple
// of four columns.
struct Terms {
  Floats first;
  int count = 1;
  int64_t stride = 0;
};

// Adds what the ranks give, and finishes the product as the skinny kernel would.
void launch_finish_adapted(Queue& queue, const Product& product, const Adapters& adapters,
                           const Terms& terms, const Work& work);

}  // namespace lanner::cuda
