#pragma once

#include "backends/cpu/kernels/simd.h"

// What the products share: tiles of sums in registers.

namespace lanner::cpu::LANNER_ISA {

inline constexpr int kPanelColumns = kPanelStrips * kLanes;
inline constexpr int kFloatTileRows = 6;

template <int N>
struct Count {
  static constexpr int kValue = N;
};

// Calls visit(Count<count>{}), for a count from 1 to Max.
template <int Max, class Visit>
LANNER_INLINE void with_count(int count, Visit visit) {
  if (Max == 1 || count == Max) return visit(Count<Max>{});
  if constexpr (Max > 1) with_count<Max - 1>(count, visit);
}

// Calls visit(first row, Count<rows>{}) for tiles of up to Max rows. The last two share what is
// left evenly, since a tile of one row cannot fill the pipelines.
template <int Max, class Visit>
LANNER_INLINE void for_each_tile(int rows, Visit visit) {
  for (int first = 0; first < rows;) {
    const int left = rows - first;
    const int count = left >= 2 * Max ? Max : left > Max ? (left + 1) / 2 : left;
    with_count<Max>(count, [&](auto tile_rows) { visit(first, tile_rows); });
    first += count;
  }
}

// Prefetches some bytes, and moves past them.
template <int Bytes>
LANNER_INLINE void fetch(const std::byte*& ahead) {
  LANNER_UNROLL for (int i = 0; i < Bytes; i += kLineBytes) __builtin_prefetch(ahead + i);
  ahead += Bytes;
}

// Sums of floats. Each lane adds its terms one at a time, in order, whatever the tile's shape.
template <int Rows, int Vectors>
struct FloatTile {
  Floats sums[Rows][Vectors];

  // Calls visit(sum, row, vector).
  template <class Visit>
  LANNER_INLINE void for_each(Visit visit) {
    LANNER_UNROLL for (int r = 0; r < Rows; ++r) {
      LANNER_UNROLL for (int v = 0; v < Vectors; ++v) visit(sums[r][v], r, v);
    }
  }

  LANNER_INLINE void clear() {
    for_each([](Floats& sum, int, int) { sum = Floats{}; });
  }

  // sums[r][v] += vector(v) * factor(r)
  template <class Vector, class Factor>
  LANNER_INLINE void add(Vector vector, Factor factor) {
    Floats vectors[Vectors];
    LANNER_UNROLL for (int v = 0; v < Vectors; ++v) vectors[v] = vector(v);
    for_each([&](Floats& sum, int r, int v) { sum = mul_add(vectors[v], splat(factor(r)), sum); });
  }

#ifdef LANNER_ISA_AVX512
  // The same for two terms at once: each lane, and each factor, is a pair of bf16 values.
  template <class Vector, class Factor>
  LANNER_INLINE void add_pairs(Vector vector, Factor factor) {
    Words vectors[Vectors];
    LANNER_UNROLL for (int v = 0; v < Vectors; ++v) vectors[v] = vector(v);
    for_each(
        [&](Floats& sum, int r, int v) { sum = dot_add_bf16(sum, vectors[v], splat(factor(r))); });
  }
#endif
};

}  // namespace lanner::cpu::LANNER_ISA
