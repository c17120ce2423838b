#pragma once

#include "backends/cuda/kernels/products/adapters.h"
#include "backends/cuda/kernels/values.cuh"

namespace lanner::cuda {

// One adapter's matrices for one projection; see LowRankPlace.
struct OwnRanks {
  const LowRanks& all;
  const uint4 *down, *up;
  int blocks;

  // Of a LowRankPlace, in one word.
  static LANNER_DEVICE uint4 place_of(const LowRanks& projection, int adapter) {
    if (adapter < 0 || adapter >= projection.adapters) return {};
    return __ldg(reinterpret_cast<const uint4*>(projection.places) + adapter);
  }

  LANNER_DEVICE OwnRanks(const LowRanks& projection, uint4 place)
      : all(projection),
        down(reinterpret_cast<const uint4*>(all.places) + place.y),
        up(reinterpret_cast<const uint4*>(all.places) + place.z),
        blocks(static_cast<int>(place.x)) {}
  LANNER_DEVICE OwnRanks(const LowRanks& projection, int adapter)
      : OwnRanks(projection, place_of(projection, adapter)) {}

  // The two words of a rank block's weights for one output.
  LANNER_DEVICE const uint4* up_at(int block, int output) const {
    return up + (int64_t{block} * all.outputs + output) * 2;
  }
};

// Of neighbouring sums, side 0 is the first. In a gated product that is the gate's.
LANNER_DEVICE OwnRanks ranks_of_side(const Product& p, const Matrix& part, const Adapters& adapters,
                                     int adapter, int side) {
  return {adapters.projections[p.gated ? side : &part - p.parts], adapter};
}

LANNER_DEVICE float* ranks_at(const Adapters& adapters, int row, int split, int block) {
  return adapters.ranks +
         ((int64_t{row} * adapters.splits + split) * adapters.rank_blocks + block) * kRankBlock;
}

}  // namespace lanner::cuda
