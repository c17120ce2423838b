#pragma once

#include "backends/cuda/kernels/attention/strands.cuh"
#include "backends/cuda/kernels/hopper.cuh"

// An online softmax over an FP8 cache in half the instructions of a Strand, for plain scores on
// Hopper. One instruction there widens two bytes, but only to f16, whose range is small. So each
// query is scaled into that range, and weights are kept near the top of it.
//
// Keys are the rows of the first product, so that none of it is spent on a second octet. With
// g = lane / 4 and t = lane % 4, a lane scores keys g and g + 8 of every 16 for queries 2t and
// 2t + 1.

namespace lanner::cuda {

// As it lies in the cache.
template <int Size>
struct E4m3Tile {
  static constexpr int kKeys = TileShape<Size, Reading::Fp8>::kKeys;
  uint2 pieces[2][kKeys * Size / 8];  // of the keys, then of the values
  float scales[2][kKeys];
};

// A warp's tiles on their way, by bulk copies; see StagedRing in attend_batch.cu.
template <int Size>
class alignas(128) E4m3Ring {
 public:
  static constexpr int kStages = 2;
  using Tile = E4m3Tile<Size>;

#ifdef LANNER_HOPPER
  LANNER_DEVICE void clear() {
    for (int i = lane_id(); i < sizeof(tiles_) / 16; i += 32) {
      reinterpret_cast<uint4*>(tiles_)[i] = {};
    }
    if (lane_id() < kStages) full(lane_id()).init(1);
    fence_shared_writes();
    __syncwarp();
  }
  LANNER_DEVICE void fetch(unsigned turn, const CachedTile<Size, Reading::Fp8>& from, int keys) {
    Tile& tile = tiles_[turn % kStages];
    if (constexpr int kCopies = Tile::kKeys / 4; keys > 0 && lane_id() < 2 * kCopies) {
      const float* scales = lane_id() < kCopies ? from.cache.keys.scales : from.cache.values.scales;
      copy16_async(shared_address(tile.scales) + lane_id() * 16,
                   scales + from.first_token + lane_id() % kCopies * 4);
    }
    commit_copies();
    if (keys <= 0 || lane_id() != 0) return;
    const int bytes = min(round_up(keys, 8), Tile::kKeys) * Size;
    full(turn).arrive_expecting(2 * bytes);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      copy_bulk(tile.pieces[side], from.pool(side).data + from.first_token * Size, bytes,
                full(turn), evict_first());
    }
  }
  LANNER_DEVICE const Tile& wait(unsigned turn) {
    wait_for_copies<kStages - 1>();
    full(turn).wait(turn / kStages % 2);
    __syncwarp();
    return tiles_[turn % kStages];
  }
  LANNER_DEVICE Barrier& full(unsigned turn) {
    return reinterpret_cast<Barrier&>(full_[turn % kStages]);
  }
#endif

 private:
  Tile tiles_[kStages];
  uint64_t full_[kStages];
};

template <int Size>
class E4m3Strand {
 public:
  using Tile = E4m3Tile<Size>;

  LANNER_DEVICE E4m3Strand(const HeldQuery<Size>& query, float to_log2) {
    __nv_bfloat162 most = {};
#pragma unroll
    for (const uint4& piece : query.pieces) {
      for (const uint32_t two : {piece.x, piece.y, piece.z, piece.w}) {
        most = __hmax2(most, __habs2(pair_of(two)));
      }
    }
    const float scale = fp8_cache_scale(warp_max<4>(fmaxf(most.x, most.y)));
    const float inverse = __fdividef(1, scale);
    // In the order of the cache's bytes.
    const auto reorder = [&](uint32_t low, uint32_t high, uint32_t* out) {
      const float2 a = __bfloat1622float2(pair_of(low)), b = __bfloat1622float2(pair_of(high));
      out[0] = to_f16_pair(a.x * inverse, b.x * inverse);
      out[1] = to_f16_pair(a.y * inverse, b.y * inverse);
    };
#pragma unroll
    for (int i = 0; i < Size / 32; ++i) {
      reorder(query.pieces[i].x, query.pieces[i].y, query_[i]);
      reorder(query.pieces[i].z, query.pieces[i].w, query_[i] + 2);
    }
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) factors_[odd] = of_query(scale * to_log2, odd);
  }

  // `visible` counts from the tile's first key, and has one of them.
  LANNER_DEVICE void add_tile(const Tile& tile, KeyRange visible) {
    Scores scores = {}, powers;
    score(tile, visible, scores);
    float scales[kEights];
#pragma unroll
    for (int i = 0; i < kEights; ++i) scales[i] = tile.scales[1][own_key(i)];
    if (__any_sync(kAllLanes, exponentiate(scores, scales, powers) > kMostWeight)) {
      rebase(scores, scales);
      exponentiate(scores, scales, powers);
    }
    uint32_t weights[kEights];
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      const float* two = powers + 2 * i;
      totals_[0] += two[0], totals_[1] += two[1];
      weights[i] = transposed(to_f16_pair(two[0] * scales[i], two[1] * scales[i]));
    }
    weigh_values(tile, weights);
  }

  LANNER_DEVICE Softmax<Size>& finish() {
#pragma unroll
    for (int step = 4; step < 32; step *= 2) {
      for (float& total : totals_) total += __shfl_xor_sync(kAllLanes, total, step);
    }
    const auto of_own_query = [](const float (&two)[2]) {
      const int from = lane_id() / 8;
      const float even = __shfl_sync(kAllLanes, two[0], from);
      const float odd = __shfl_sync(kAllLanes, two[1], from);
      return lane_id() / 4 % 2 ? odd : even;
    };
    softmax_.largest = of_own_query(bases_), softmax_.total = of_own_query(totals_);
    return softmax_;
  }

 private:
  static constexpr int kEights = Tile::kKeys / 8;
  using Scores = float[2 * kEights];  // [eight][query]
  // A weight includes its value's scale. The largest starts at 2^8, and may grow to this.
  static constexpr float kFirstWeightBits = 8, kMostWeight = 0x1p15F;
  // Values count as at least this large, so that the totals stay finite.
  static constexpr float kLeastScale = 0x1p-60F;

  // The key that a place among eight stands for. In this order, lanes that read together find their
  // pieces in different banks.
  static LANNER_DEVICE int key_at(int place) { return 0x35247160 >> place * 4 & 7; }
  static LANNER_DEVICE int own_key(int eight) { return eight * 8 + key_at(lane_id() / 4); }

  LANNER_DEVICE void score(const Tile& tile, KeyRange visible, Scores& scores) const {
#pragma unroll
    for (int i = 0; i < Size / 32; ++i) {
#pragma unroll
      for (int eight = 0; eight < kEights; eight += 2) {
        const int at = piece_index<Size>(own_key(0), i % 2 * 4 + lane_id() % 4);
        const uint2 low = (tile.pieces[0] + at)[eight * Size + i / 2 * 64];
        const uint2 high = (tile.pieces[0] + at)[(eight + 1) * Size + i / 2 * 64];
#pragma unroll
        for (int word = 0; word < 2; ++word) {
          const uint2 a = widened((&low.x)[word]), b = widened((&high.x)[word]);
          mma_f16(scores + 2 * eight, {a.x, b.x, a.y, b.y}, query_[i][2 * word],
                  query_[i][2 * word + 1]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) {
      scores[i] *= tile.scales[0][own_key(i / 2)] * factors_[i % 2];
    }
    if (visible.first <= 0 && visible.end >= Tile::kKeys) return;
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) {
      const int key = own_key(i / 2);
      if (key < visible.first || key >= visible.end) scores[i] = -kInfinity;
    }
  }

  // Returns the lane's largest weight.
  LANNER_DEVICE float exponentiate(const Scores& scores, const float (&scales)[kEights],
                                   Scores& powers) const {
    float most = 0;
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) powers[i] = fast_exp2(scores[i] - bases_[i % 2]);
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      most = fmaxf(most, fmaxf(powers[2 * i], powers[2 * i + 1]) * fmaxf(scales[i], kLeastScale));
    }
    return most;
  }

  LANNER_DEVICE void rebase(const Scores& scores, const float (&scales)[kEights]) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      float base = bases_[odd];
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        const float bits = __log2f(fmaxf(scales[i], kLeastScale)) - kFirstWeightBits;
        base = fmaxf(base, __fadd_ru(scores[2 * i + odd], bits));
      }
#pragma unroll
      for (int step = 4; step < 32; step *= 2) {
        base = fmaxf(base, __shfl_xor_sync(kAllLanes, base, step));
      }
      const float factor = fast_exp2(bases_[odd] - base);
      bases_[odd] = base, totals_[odd] *= factor;
#pragma unroll
      for (auto& four : softmax_.sums) four[odd] *= factor, four[odd + 2] *= factor;
    }
  }

  LANNER_DEVICE void weigh_values(const Tile& tile, const uint32_t (&weights)[kEights]) {
#pragma unroll
    for (int i = 0; i < kEights / 2 * Size / 64; ++i) {
      const int eight = i / (Size / 64) * 2, atom = i % (Size / 64);
      uint2 pieces[2][2];  // by eight and token
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int at = piece_index<Size>(key_at(lane_id() % 4 * 2 + j % 2), lane_id() / 4);
        pieces[j / 2][j % 2] = (tile.pieces[1] + at)[(eight + j / 2) * Size + atom * 64];
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        // Elements 2j and 2j + 1, each of both tokens.
        const auto elements = [&](const uint2(&two)[2]) {
          return widened(
              __byte_perm((&two[0].x)[j / 2], (&two[1].x)[j / 2], 0x6240 + j % 2 * 0x1111));
        };
        const uint2 low = elements(pieces[0]), high = elements(pieces[1]);
        mma_f16(softmax_.sums[atom * 4 + j], {low.x, low.y, high.x, high.y}, weights[eight],
                weights[eight + 1]);
      }
    }
  }

  static LANNER_DEVICE uint32_t to_f16_pair(float low, float high) {
    const __half2 pair = __floats2half2_rn(low, high);
    return *reinterpret_cast<const uint32_t*>(&pair);
  }

  static LANNER_DEVICE uint2 widened(uint32_t bytes) {
    uint2 pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(bytes));
    return pairs;
  }

  // Of an 8 x 8 matrix.
  static LANNER_DEVICE uint32_t transposed(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
  }

  uint32_t query_[Size / 32][4];
  float factors_[2], bases_[2] = {-3e38F, -3e38F}, totals_[2] = {};
  Softmax<Size> softmax_;  // only its sums, until finish()
};

}  // namespace lanner::cuda
