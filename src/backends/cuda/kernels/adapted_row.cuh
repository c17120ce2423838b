#pragma once

#include "backends/cuda/kernels/products/adapters.cuh"

// What an adapter adds to a product of one row. One warp of each block works it out while the
// others multiply, since a kernel ahead of the product would cost 2.4 us. The warps share out the
// way down, and trade its pieces through memory. Nothing promises that their blocks run at once, so
// a warp that has waited long works out what it lacks for itself.
//
// Each of its loads queues behind the other warps' weights, so few of them depend on each other.

namespace lanner::cuda {

class AdaptedRow {
 public:
  LANNER_DEVICE AdaptedRow(const Product& p, const Adapters& adapters)
      : p_(p),
        adapters_(adapters),
        place_(OwnRanks::place_of(adapters.projections[min(lane_id(), kMaxLinearParts - 1)],
                                  adapters.tiles->adapter)),
        serial_(adapters.tiles->serial),
        pieces_(ceil_div(p.in.width, kRankPieceColumns)) {}

  // Fills `added` for each pair of sums of some tiles. The first `sharers` blocks go down.
  LANNER_DEVICE void run(const Matrix& part, int first_tile, int tiles, int sharers,
                         float2* added) const {
    const int pairs = 8 * min(tiles, part.tiles - first_tile);
    const int own_part = static_cast<int>(&part - p_.parts);
    const auto weights_of = [&](const OwnRanks& own, int index, int block, int pair) {
      pair = 8 * first_tile + min(pair, pairs - 1);
      return own.up_at(block, p_.gated ? pair : 2 * pair + index);
    };
    for_each_share(sharers, [&](const OwnRanks& own, int piece) {
      if (word_of(piece, lane_id() * 4) < words())
        prefetch_to_l2(down_at(own, piece, lane_id() * 4));
    });
    const OwnRanks sides[2] = {ranks_of(own_part), ranks_of(p_.gated ? 1 : own_part)};
#pragma unroll 1
    for (int pair = lane_id(); pair < pairs; pair += 32) {
      added[pair] = {0, 0};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll 1
        for (int block = 0; block < sides[i].blocks; ++block) {
          prefetch_to_l2(weights_of(sides[i], i, block, pair));
        }
      }
    }
    wait_for_inputs(nullptr);
    for_each_share(sharers, [&](const OwnRanks& own, int piece) {
      const uint64_t word = uint64_t{serial_} << 32 | __float_as_uint(multiply(own, piece));
      if (lane_id() == 0) publish(own.all.pieces + piece, word);
    });

#pragma unroll 1
    for (int block = 0; block < max(sides[0].blocks, sides[1].blocks); ++block) {
      float rank = 0;
#pragma unroll 1
      for (int first = 0; first < pairs; first += 32) {
        const int pair = first + lane_id();
        uint4 weights[4];
        const auto load_weights = [&] {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const OwnRanks& own = sides[i / 2];
            weights[i] =
                block < own.blocks ? __ldg(weights_of(own, i / 2, block, pair) + i % 2) : uint4{};
          }
        };
        load_weights();
        if (first == 0 && !collect(sides, block, rank)) {
          rank = work_out(own_part, block);
          load_weights();  // there were no registers to keep them in
        }
        float y[2] = {0, 0};
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const float2 two = __bfloat1622float2(pair_of((&weights[i / 4].x)[i % 4]));
          y[i / 8] = fmaf(__shfl_sync(kAllLanes, rank, 2 * i), two.x, y[i / 8]);
          y[i / 8] = fmaf(__shfl_sync(kAllLanes, rank, 2 * i + 1), two.y, y[i / 8]);
        }
        if (pair < pairs) added[pair] = {added[pair].x + y[0], added[pair].y + y[1]};
      }
    }
  }

 private:
  static constexpr int kPieceWords = kRankPieceColumns / 8;
  static constexpr int kPatience = 200;  // looks, of about half a microsecond each

  static LANNER_DEVICE void publish(uint64_t* at, uint64_t word) {
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(at), "l"(word));
  }
  static LANNER_DEVICE uint64_t look_at(const uint64_t* at) {
    uint64_t word;
    asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(word) : "l"(at));
    return word;
  }

  LANNER_DEVICE OwnRanks ranks_of(int projection) const {
    const auto word = [&](uint32_t own) { return __shfl_sync(kAllLanes, own, projection); };
    return {adapters_.projections[projection],
            uint4{word(place_.x), word(place_.y), word(place_.z)}};
  }

  // A projection's pieces count through its ranks. A word is eight columns.
  LANNER_DEVICE int words() const { return p_.chunks() * (kChunkColumns / 8); }
  LANNER_DEVICE int word_of(int piece, int index) const {
    return piece % pieces_ * kPieceWords + index;
  }
  LANNER_DEVICE const uint4* down_at(const OwnRanks& own, int piece, int index) const {
    return own.down + int64_t{piece / pieces_} * words() + word_of(piece, index);
  }

  // Calls visit(the ranks of a projection, one of their pieces) for this block's share.
  template <class Visit>
  LANNER_DEVICE void for_each_share(int sharers, Visit visit) const {
    int piece = blockIdx.x;
#pragma unroll 1
    for (int i = 0; i < kMaxLinearParts && blockIdx.x < sharers; ++i) {
      const LowRanks& all = adapters_.projections[i];
      const int count = all.rank_blocks * kRankBlock * pieces_;
      if (piece < count) {
        const OwnRanks own = ranks_of(i);
#pragma unroll 1
        for (; piece < count; piece += sharers) {
          if (piece < own.blocks * kRankBlock * pieces_) visit(own, piece);
        }
      }
      piece -= count;
    }
  }

  LANNER_DEVICE float multiply(const OwnRanks& own, int piece) const {
    constexpr int kEach = kPieceWords / 32;
    uint4 weights[kEach], x[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int index = i * 32 + lane_id(), word = word_of(piece, index);
      const auto* in = reinterpret_cast<const uint4*>(element_of(p_.in, 0, 8 * word));
      weights[i] = word < words() ? __ldg(down_at(own, piece, index)) : uint4{};
      x[i] = word < words() ? __ldcg(in) : uint4{};
    }
    float sums[2] = {0, 0};
#pragma unroll
    for (int i = 0; i < 4 * kEach; ++i) {
      const float2 a = __bfloat1622float2(pair_of((&weights[i / 4].x)[i % 4]));
      const float2 b = __bfloat1622float2(pair_of((&x[i / 4].x)[i % 4]));
      sums[0] = fmaf(a.x, b.x, sums[0]), sums[1] = fmaf(a.y, b.y, sums[1]);
    }
    return warp_sum(sums[0] + sums[1]);
  }

  // Each half of the warp gets a block of one side's ranks. If those are the same, the halves share
  // out the pieces. False if some have not come in time.
  LANNER_DEVICE bool collect(const OwnRanks (&sides)[2], int block, float& rank) const {
    constexpr int kAtOnce = 7;
    const bool second = lane_id() >= kRankBlock;
    const int count = block < (second ? sides[1].blocks : sides[0].blocks) ? pieces_ : 0;
    const uint64_t* own = (second ? sides[1].all.pieces : sides[0].all.pieces) +
                          (block * kRankBlock + lane_id() % kRankBlock) * pieces_;
    const int step = p_.gated ? 1 : 2;
#pragma unroll 1
    for (int look = 0; look < kPatience; ++look) {
      bool is_whole = true;
      rank = 0;
#pragma unroll 1
      for (int first = 0; first < pieces_; first += kAtOnce * step) {
        uint64_t found[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int piece = first + i * step + (second ? step - 1 : 0);
          found[i] = piece < count ? look_at(own + piece) : uint64_t{serial_} << 32;
        }
#pragma unroll
        for (const uint64_t word : found) {
          is_whole &= word >> 32 == serial_;
          rank += __uint_as_float(static_cast<uint32_t>(word));
        }
      }
      if (__all_sync(kAllLanes, is_whole)) {
        if (!p_.gated) rank += __shfl_xor_sync(kAllLanes, rank, kRankBlock);
        return true;
      }
      __nanosleep(100);
    }
    return false;
  }

  // The same ranks, with no help.
  LANNER_DEVICE float work_out(int part, int block) const {
    float rank = 0;
#pragma unroll 1
    for (int i = 0; i < 32 * pieces_; ++i) {
      const int lane = i / pieces_;
      const OwnRanks side = ranks_of(p_.gated ? lane / kRankBlock : part);
      if (block >= side.blocks) continue;
      const float piece = multiply(side, block * kRankBlock * pieces_ + i % (kRankBlock * pieces_));
      if (lane == lane_id()) rank += piece;
    }
    return rank;
  }

  const Product& p_;
  const Adapters& adapters_;
  uint4 place_;  // lane i has that of the adapter in projection i
  uint32_t serial_;
  int pieces_;  // of a rank
};

}  // namespace lanner::cuda
