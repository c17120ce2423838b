#pragma once

#include "backends/cuda/kernels/adapters.h"
#include "backends/cuda/kernels/device.cuh"

namespace lanner::cuda {

// One adapter's matrices for one projection; see LowRankPlace.
struct OwnRanks {
  const uint4 *down = nullptr, *up = nullptr;
  int first_block, blocks = 0;

  LANNER_DEVICE OwnRanks(const LowRanks& all, int adapter) : first_block(all.first_block) {
    if (adapter < 0 || adapter >= all.adapters) return;
    const uint4* start = reinterpret_cast<const uint4*>(all.places);
    const uint4 place = __ldg(start + adapter);
    blocks = static_cast<int>(place.x), down = start + place.y, up = start + place.z;
  }

  // The two words of a rank block's weights for one of `outputs`, which counts the padding.
  LANNER_DEVICE const uint4* up_at(int block, int output, int outputs) const {
    return up + (int64_t{block} * outputs + output) * 2;
  }
};

// Of neighbouring sums, side 0 is the first. In a gated product that is the gate's.
LANNER_DEVICE OwnRanks ranks_of_side(const Product& p, const Matrix& part, const Adapters& adapters,
                                     int adapter, int side) {
  return {adapters.projections[p.gated ? side : &part - p.parts], adapter};
}

LANNER_DEVICE int padded_outputs(const Product& p, const Matrix& part) {
  return part.tiles * (p.gated ? kTileRows / 2 : kTileRows);
}

LANNER_DEVICE float* ranks_at(const Adapters& adapters, int row, int split, int block) {
  return adapters.ranks +
         ((int64_t{row} * adapters.splits + split) * adapters.rank_blocks + block) * kRankBlock;
}

// A warp works out what the only row's adapter adds to each pair of sums of some tiles.
LANNER_DEVICE void take_row_up(const Product& p, const Matrix& part, const Adapters& adapters,
                               int first_tile, int tiles, float2* added) {
  const int adapter = adapters.tiles->adapter, outputs = padded_outputs(p, part);
  const OwnRanks sides[2] = {ranks_of_side(p, part, adapters, adapter, 0),
                             ranks_of_side(p, part, adapters, adapter, 1)};
  const int pairs = 8 * min(tiles, part.tiles - first_tile);
  const auto weights_of = [&](int side, int block, int index) {
    const int pair = 8 * first_tile + min(index, pairs - 1);
    return sides[side].up_at(block, p.gated ? pair : 2 * pair + side, outputs);
  };
#pragma unroll 1
  for (int index = lane_id(); index < pairs; index += 32) {
    added[index] = {0, 0};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll 1
      for (int block = 0; block < sides[side].blocks; ++block) {
        prefetch_to_l2(weights_of(side, block, index));
      }
    }
  }
  wait_for_inputs(nullptr);

  // Each half of the warp holds the ranks of one side.
  const bool second = lane_id() >= kRankBlock;
  const int own_first = second ? sides[1].first_block : sides[0].first_block;
  const int own_blocks = second ? sides[1].blocks : sides[0].blocks;
#pragma unroll 1
  for (int block = 0; block < max(sides[0].blocks, sides[1].blocks); ++block) {
    float pieces[kMaxRankSplits], rank = 0;
#pragma unroll
    for (int i = 0; i < kMaxRankSplits; ++i) {
      pieces[i] = i < adapters.splits && block < own_blocks
                      ? __ldcg(ranks_at(adapters, 0, i, own_first + block) + lane_id() % kRankBlock)
                      : 0;
    }
#pragma unroll
    for (const float piece : pieces) rank += piece;
#pragma unroll 1
    for (int first = 0; first < pairs; first += 32) {
      const int index = first + lane_id();
      uint4 weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights[i] =
            block < sides[i / 2].blocks ? __ldg(weights_of(i / 2, block, index) + i % 2) : uint4{};
      }
      float y[2] = {0, 0};
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float2 two = __bfloat1622float2(pair_of((&weights[i / 4].x)[i % 4]));
        y[i / 8] = fmaf(__shfl_sync(kAllLanes, rank, 2 * i), two.x, y[i / 8]);
        y[i / 8] = fmaf(__shfl_sync(kAllLanes, rank, 2 * i + 1), two.y, y[i / 8]);
      }
      if (index < pairs) added[index] = {added[index].x + y[0], added[index].y + y[1]};
    }
  }
}

}  // namespace lanner::cuda
