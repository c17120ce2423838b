#pragma once

#include <algorithm>

#include "backends/cuda/kernels/attention/kv_tiles.cuh"
#include "backends/cuda/kernels/e4m3.cuh"

// A span's tiles of keys are dealt out in turn to a few strands, each with an online softmax, which
// merge at the end.

namespace lanner::cuda {

// With a warp for each strand, a block takes half of the registers and leaves the rest to a
// product.
constexpr int strands_for(int size) { return size <= 128 ? 8 : 4; }

// An octet is the queries that one product weighs values for.
inline constexpr int kOctet = 8;

// What the lanes of query 2t, or of the next, have; see Softmax.
template <class Number>
LANNER_DEVICE Number of_query(Number own, int odd) {
  return __shfl_sync(kAllLanes, own, lane_id() % 4 * 8 + odd * 4);
}

// One warp's online softmax for an octet. With g = lane / 4 and t = lane % 4, a lane has the scores
// of query g, and the sums of queries 2t and 2t + 1.
//
// In a Strand, `largest` is the largest score rounded up to a coarse step. So sums are seldom
// rescaled, and then exactly, by a power of two: their bits depend only on the order in which they
// are added.
template <int Size>
struct Softmax {
  float largest = -kInfinity, total = 0;
  float sums[Size / 16][4] = {};  // [4i + j]: elements 64i + 8g + 2j, then the next

  static LANNER_DEVICE float step_above(float score) { return fmaf(rintf(score / 32), 32, 16); }

  // What to subtract from scores.
  LANNER_DEVICE float base() const { return largest == -kInfinity ? 0 : largest; }

  // Makes `largest` at least `step`. Returns by what power of two the sums are then too large.
  LANNER_DEVICE float raise_largest(float step) {
    const float before = largest;
    largest = fmaxf(largest, step);
    return before == -kInfinity ? 0 : largest - before;
  }
  LANNER_DEVICE void rescale(float excess) {
    const float factor = fast_exp2(-excess), even = of_query(factor, 0), odd = of_query(factor, 1);
    total *= factor;
#pragma unroll
    for (auto& four : sums) four[0] *= even, four[1] *= odd, four[2] *= even, four[3] *= odd;
  }

  // Of finished strands. Gives the bits of Exchange::merge, and of merging spans in order.
  LANNER_DEVICE void add(const Softmax& other) {
    if (const float excess = raise_largest(other.largest); __any_sync(kAllLanes, excess != 0)) {
      rescale(excess);
    }
    const float weight = fast_exp2(other.largest - base());
    const float weights[2] = {of_query(weight, 0), of_query(weight, 1)};
    total = fmaf(weight, other.total, total);
#pragma unroll
    for (int i = 0; i < Size / 4; ++i) {
      sums[i / 4][i % 4] = fmaf(weights[i % 2], other.sums[i / 4][i % 4], sums[i / 4][i % 4]);
    }
  }

  // Once it has all keys. The row and head are query g's; a spare query has a negative row.
  LANNER_DEVICE void store(const Attention& p, int own_row, int own_head) const {
    const float own_factor = softmax_factor(sink_of(p, own_head), largest, total);
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int row = of_query(own_row, odd), head = of_query(own_head, odd);
      const float factor = of_query(own_factor, odd);
      const auto pair = [&](int i) {
        return float2{sums[i][odd] * factor, sums[i][odd + 2] * factor};
      };
      if (Size >= kE4m3Columns && p.out.operand.scales) {
#pragma unroll
        for (int block = 0; block < Size / kE4m3Columns; ++block) {
          store_e4m3(p.out.operand, row, head * (Size / kE4m3Columns) + block,
                     [&](int i) { return pair(block * 8 + i); });
        }
      } else if (row >= 0) {
#pragma unroll
        for (int i = 0; i < Size / 16; ++i) {
          store_attended(p, row, head, i / 4 * 64 + lane_id() / 4 * 8 + i % 4 * 2, pair(i));
        }
      }
    }
  }

 private:
  template <class Pair>
  static LANNER_DEVICE void store_e4m3(const Operand& out, int row, int block, Pair pair) {
    float most = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) most = fmaxf(most, fmaxf(fabsf(pair(i).x), fabsf(pair(i).y)));
#pragma unroll
    for (int step = 4; step < 32; step *= 2) {
      most = fmaxf(most, __shfl_xor_sync(kAllLanes, most, step));
    }
    if (row < 0) return;
    const E4m3Scale scale(most);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      *reinterpret_cast<uint16_t*>(e4m3_byte(out, row, block, i * 16 + lane_id() / 4 * 2)) =
          scale.round(pair(i).x, pair(i).y);
    }
    if (lane_id() < 4) out.scales[int64_t{block} * out.pitch + row] = scale.scale;
  }
};

// A query's bits do not depend on the number of octets, or on its place among them. The order of a
// head's elements is free, so a lane reads whole pieces: of keys, pieces t, t + 4...; of values,
// pieces g, g + 8...
template <int Size, Reading R, int Octets = 1>
class Strand {
  static_assert(Octets <= 2, "one product scores sixteen queries");
  static constexpr bool kIsBytes = TileShape<Size, R>::kIsBytes;

 public:
  static constexpr int kTileKeys = TileShape<Size, R>::kKeys;

  Softmax<Size> octets[Octets];

  // query(octet, i) is piece 4i + t of the lane's query, in bf16. score(octet, for_each_key) turns
  // its dot products into base-2 scores, through calls of for_each_key(change), which replaces each
  // x by change(x, its key's place in the tile).
  template <class Tile, class Query, class Score>
  LANNER_DEVICE void add_tile(const Tile& tile, Query query, Score score) {
    constexpr bool kLoadsTogether = std::is_same_v<Tile, CachedTile<Size, R>> && kSlab == Size &&
                                    R != Reading::Converted && Octets == 1;
    const int g = lane_id() / 4, t = lane_id() % 4;
    const auto load = [&](bool is_value, int eight, int token, int atom, int piece) {
      return tile.piece(is_value, eight * Size / 64 + atom, piece_index<Size>(token, piece));
    };
    Piece keys[kEights][kSlab / 32], values[kEights][2][kSlab / 64];
    const auto load_keys = [&](int slab) {
#pragma unroll
      for (int i = 0; i < kEights * kSlab / 32; ++i) {
        const int eight = i / (kSlab / 32), at = i % (kSlab / 32);
        keys[eight][at] = load(false, eight, g, slab * kSlab / 64 + at / 2, at % 2 * 4 + t);
      }
    };
    const auto load_values = [&](int slab) {
#pragma unroll
      for (int i = 0; i < kEights * kSlab / 32; ++i) {
        const int eight = i / (kSlab / 32), odd = i / (kSlab / 64) % 2, at = i % (kSlab / 64);
        values[eight][odd][at] = load(true, eight, 2 * t + odd, slab * kSlab / 64 + at, g);
      }
    };
    const auto scales = [&](bool is_value, int eight) {
      return kIsBytes ? tile.scales(is_value, eight * 4 + t) : float2{1, 1};
    };

    float dots[kEights][4] = {};
    float2 key_scales[kEights], value_scales[kEights];
#pragma unroll
    for (int slab = 0; slab < Size / kSlab; ++slab) {
      load_keys(slab);
      if (slab == 0) {
        if (kLoadsTogether) load_values(0);
#pragma unroll
        for (int eight = 0; eight < kEights; ++eight) {
          key_scales[eight] = scales(false, eight);
          value_scales[eight] = scales(true, eight);
        }
      }
#pragma unroll
      for (int at = 0; at < kSlab / 32; ++at) {
        const int piece = slab * kSlab / 32 + at;
        const uint4 a = raised(query(0, piece)),
                    b = Octets == 2 ? raised(query(1, piece)) : uint4{};
#pragma unroll
        for (int eight = 0; eight < kEights; ++eight) {
          const uint4 k = as_bf16(keys[eight][at]);
          mma(dots[eight], {a.x, b.x, a.y, b.y}, k.x, k.y);
          mma(dots[eight], {a.z, b.z, a.w, b.w}, k.z, k.w);
        }
      }
    }

    float excess[Octets];
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) {
      const auto dot = [&](int i) -> float& { return dots[i / 2][octet * 2 + i % 2]; };
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        dot(2 * i) *= key_scales[i].x * kRest, dot(2 * i + 1) *= key_scales[i].y * kRest;
      }
      score(octet, [&](auto change) {
#pragma unroll
        for (int i = 0; i < 2 * kEights; ++i) dot(i) = change(dot(i), i / 2 * 8 + 2 * t + i % 2);
      });
      float most = fmaxf(dot(0), dot(1));
#pragma unroll
      for (int i = 2; i < 2 * kEights; ++i) most = fmaxf(most, dot(i));
      excess[octet] = octets[octet].raise_largest(Softmax<Size>::step_above(warp_max<4>(most)));
    }
    if (__any_sync(kAllLanes, excess[0] != 0 || excess[Octets - 1] != 0)) {
#pragma unroll
      for (int octet = 0; octet < Octets; ++octet) octets[octet].rescale(excess[octet]);
    }

    uint32_t weights[Octets][kEights];
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) {
      const float base = octets[octet].base();
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        const float even = fast_exp2(dots[i][2 * octet] - base);
        const float odd = fast_exp2(dots[i][2 * octet + 1] - base);
        octets[octet].total += even + odd;
        weights[octet][i] =
            to_bf16_pair(even * (value_scales[i].x * kRaise), odd * (value_scales[i].y * kRaise));
      }
    }

#pragma unroll
    for (int slab = 0; slab < Size / kSlab; ++slab) {
      if (!kLoadsTogether) load_values(slab);
#pragma unroll
      for (int i = 0; i < kEights / 2 * kSlab / 64; ++i) {
        const int eight = i / (kSlab / 64) * 2, at = i % (kSlab / 64);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const auto two_keys = [&](int of_eight, int element) {
            return transposed_pair(values[of_eight][0][at], values[of_eight][1][at], element);
          };
          const uint32_t transposed[4] = {two_keys(eight, 2 * j), two_keys(eight, 2 * j + 1),
                                          two_keys(eight + 1, 2 * j),
                                          two_keys(eight + 1, 2 * j + 1)};
#pragma unroll
          for (int octet = 0; octet < Octets; ++octet) {
            mma(octets[octet].sums[(slab * kSlab / 64 + at) * 4 + j], transposed,
                weights[octet][eight], weights[octet][eight + 1]);
          }
        }
      }
    }
  }

  // After the last tile.
  LANNER_DEVICE void finish() {
#pragma unroll
    for (Softmax<Size>& softmax : octets) {
      softmax.total = warp_sum<4>(softmax.total);
#pragma unroll
      for (auto& four : softmax.sums)
        four[0] *= kRest, four[1] *= kRest, four[2] *= kRest, four[3] *= kRest;
    }
  }

 private:
  // FP8 keys and values stay tiny. Queries and weights make up for most of that, and the sums for
  // the rest, so that nothing overflows.
  static constexpr float kRaise = R == Reading::Fp8 ? 0x1p100F : 1,
                         kRest = R == Reading::Fp8 ? 0x1p20F : 1;
  using Piece = typename TileShape<Size, R>::Piece;
  static constexpr int kEights = kTileKeys / 8;
  // The elements that fit in registers at once.
  static constexpr int kSlab = std::min(Size, R == Reading::Converted ? 64 : 256);

  static LANNER_DEVICE uint4 raised(uint4 query) {
    return R == Reading::Fp8 ? times(query, to_bf16_pair(kRaise, kRaise)) : query;
  }

  static LANNER_DEVICE uint4 as_bf16(Piece piece) {
    if constexpr (R == Reading::Fp8) {
      return e4m3_to_tiny(piece);
    } else if constexpr (R == Reading::Q8) {
      return widen(KvType::Q8, piece);
    } else {
      return piece;
    }
  }

  // One element of two tokens' pieces.
  static LANNER_DEVICE uint32_t transposed_pair(Piece first, Piece second, int element) {
    const int word = element / (kIsBytes ? 4 : 2), byte = element % 2 * 2 + element / 2 % 2;
    const uint32_t low = (&first.x)[word], high = (&second.x)[word];
    if (R == Reading::Fp8) return e4m3_to_tiny(low, high, 0xc480 + 0x1111 * byte);
    if (R == Reading::Q8) return bytes_to_bf16(pick_bytes(low, high, 0x4400 + 0x1111 * byte));
    return __byte_perm(low, high, element % 2 ? 0x7632 : 0x5410);
  }
};

// Where a block's strands add up an octet's sums, 8,192 floats at a time.
template <int Size>
struct Exchange {
  static constexpr int kStrands = strands_for(Size);
  static constexpr int kPassPairs = std::min(Size, 1024 / kStrands) / 2;
  float largest[kOctet][kStrands], totals[kOctet][kStrands];
  float2 sums[kStrands][kOctet][kPassPairs + 1];

  LANNER_DEVICE void put(const Softmax<Size>& softmax, int strand, int queries,
                         int first_pair = 0) {
    const int g = lane_id() / 4, t = lane_id() % 4;
    if (first_pair == 0 && t == 0) {
      largest[g][strand] = softmax.largest, totals[g][strand] = softmax.total;
    }
#pragma unroll
    for (int i = 0; i < kPassPairs / 8; ++i) {
      const float* four = softmax.sums[first_pair / 8 + i];
      const int pair = i / 4 * 32 + g * 4 + i % 4;
      if (2 * t < queries) sums[strand][2 * t][pair] = {four[0], four[2]};
      if (2 * t + 1 < queries) sums[strand][2 * t + 1][pair] = {four[1], four[3]};
    }
  }

  // After each strand's put(). A head that needs a second pass has a warp for each strand. Calls
  // store(query, pair of elements, their sums, the largest score, the total).
  template <int Warps, class Store>
  LANNER_DEVICE void merge(const Softmax<Size>& softmax, int queries, Store store) {
#pragma unroll
    for (int first = 0; first < Size / 2; first += kPassPairs) {
      if (first > 0) {
        __syncthreads();
        put(softmax, warp_id(), queries, first);
      }
      __syncthreads();
#pragma unroll 2
      for (int i = threadIdx.x; i < queries * kPassPairs; i += Warps * 32) {
        const int query = i / kPassPairs, pair = i % kPassPairs;
        float overall = -kInfinity, sum = 0;
#pragma unroll
        for (const float own : largest[query]) overall = fmaxf(overall, own);
        float2 y = {0, 0};
#pragma unroll
        for (int from = 0; from < kStrands; ++from) {
          const float weight =
              fast_exp2(largest[query][from] - (overall == -kInfinity ? 0 : overall));
          const float2 x = sums[from][query][pair];
          y = {fmaf(weight, x.x, y.x), fmaf(weight, x.y, y.y)};
          sum = fmaf(weight, totals[query][from], sum);
        }
        store(query, first + pair, y, overall, sum);
      }
    }
  }
};

// A lane's pieces of a ready query, for Strand::add_tile.
template <int Size>
struct HeldQuery {
  uint4 pieces[Size / 32];

  LANNER_DEVICE void load(const Heads& heads, int row, int head) {
    const uint4* ready = reinterpret_cast<const uint4*>(heads.ready_queries) +
                         (int64_t{row} * heads.query_heads + head) * (Size / 8);
#pragma unroll
    for (int i = 0; i < Size / 32; ++i) pieces[i] = __ldcg(ready + 4 * i + lane_id() % 4);
  }
};

// Turns the dot products of a query with a tile into base-2 scores; see Strand::add_tile.
// full(dot, key) is full_score() for that query.
template <class ForEachKey, class Full>
LANNER_DEVICE void score_tile(const Attention& p, bool plain, KeyRange visible, int first_key,
                              ForEachKey for_each_key, Full full) {
  if (plain) {
    for_each_key([&](float dot, int) { return dot * (p.scale * kLog2E); });
  } else {
    for_each_key([&](float dot, int i) { return full(dot, first_key + i) * kLog2E; });
  }
  const int first = visible.first - first_key, end = visible.end - first_key;
  for_each_key([&](float score, int i) { return i >= first && i < end ? score : -kInfinity; });
}

}  // namespace lanner::cuda
