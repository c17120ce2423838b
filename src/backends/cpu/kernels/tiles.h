#pragma once

#include "backends/cpu/kernels/simd.h"

// What the products share: sums in registers, and weights fetched ahead of their use.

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
};

LANNER_INLINE void prefetch(const std::byte* address) { __builtin_prefetch(address, 0, 2); }

// Fetches the chunk after the one in use, a little for each group that a tile multiplies. Asked
// for all at once, the lines would stall the arithmetic that they should hide behind.
class ChunkPrefetcher {
 public:
  // `offset` is where the chunk in use starts in each strip. `steps` calls will share the work.
  LANNER_INLINE ChunkPrefetcher(const Strips& panel, int64_t offset, int64_t chunk_bytes, int steps)
      : strip_bytes_(panel.strip_bytes) {
    offset += chunk_bytes;
    next_ = panel.data + (offset < strip_bytes_ ? offset : kPanelStrips * strip_bytes_);
    end_ = next_ + chunk_bytes;
    step_bytes_ = (chunk_bytes / steps + kLineBytes - 1) / kLineBytes * kLineBytes;
  }

  LANNER_INLINE void step() {
    for (const auto* end = next_ + min(step_bytes_, end_ - next_); next_ < end;
         next_ += kLineBytes) {
      LANNER_UNROLL for (int s = 0; s < kPanelStrips; ++s) prefetch(next_ + s * strip_bytes_);
    }
  }

 private:
  const std::byte *next_, *end_;
  int64_t strip_bytes_, step_bytes_;
};

}  // namespace lanner::cpu::LANNER_ISA
