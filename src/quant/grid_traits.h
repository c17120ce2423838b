#pragma once

#include <cstdint>

#include "quant/traits.h"

// The formats that look a run of 8 weights up in a fixed grid, which grid_of gives. In place of
// codes and values, their Traits have:
//
//   kEntryWeights, kEntries   weights in an entry of the grid, 8 or 4; entries in the grid
//   index(block, e)           of the entry for the block's e-th 8 or 4 weights
//   signs(block, r)           for IQ2 and IQ3: bit i negates weight i of run r
//   delta(block, r)           for IQ1: 1 or -1; a weight is 8 times its entry, plus this
//
// No offsets, and scale = block_scale * group_scale * kScaleUnit.

namespace lanner {
namespace block_detail {

LANNER_PORTABLE int u16_at(const uint8_t* bytes) { return bytes[0] | bytes[1] << 8; }

LANNER_PORTABLE uint32_t u32_at(const uint8_t* bytes) {
  return u16_at(bytes) | static_cast<uint32_t>(u16_at(bytes + 2)) << 16;
}

// The eighth sign is not stored: it makes the number of negated weights even.
LANNER_PORTABLE int with_parity(uint32_t seven_signs) {
  seven_signs &= 127;
  const uint32_t parity = 0x6996U >> ((seven_signs ^ seven_signs >> 4) & 15) & 1;
  return static_cast<int>(seven_signs | parity << 7);
}

LANNER_PORTABLE int odd_nibble(const uint8_t* bytes, int i) {
  return 2 * (bytes[i / 2] >> (i % 2 * 4) & 15) + 1;
}

template <Format F, int Group, int EntryWeights, int Entries, int ScaleDivisor>
struct Grid {
  static constexpr int kGroup = Group, kEntryWeights = EntryWeights, kEntries = Entries;
  static constexpr bool kHasOffset = false;
  static constexpr float kScaleUnit = 1.0F / ScaleDivisor;

  LANNER_PORTABLE static float block_scale(const uint8_t* block) { return half_at(block); }
  LANNER_PORTABLE static float scale(const uint8_t* block, int g) {
    return Traits<F>::block_scale(block) * static_cast<float>(Traits<F>::group_scale(block, g)) *
           kScaleUnit;
  }
  LANNER_PORTABLE static float offset(const uint8_t*, int) { return 0; }
};

}  // namespace block_detail

// For each 32 weights: four indices, and a word of four times seven signs and a scale.
template <>
struct Traits<Format::IQ2_XXS> : block_detail::Grid<Format::IQ2_XXS, 32, 8, 256, 8> {
  LANNER_PORTABLE static int index(const uint8_t* block, int e) {
    return block[2 + e / 4 * 8 + e % 4];
  }
  LANNER_PORTABLE static int signs(const uint8_t* block, int r) {
    return block_detail::with_parity(block_detail::u32_at(block + 6 + r / 4 * 8) >> r % 4 * 7);
  }
  LANNER_PORTABLE static int group_scale(const uint8_t* block, int g) {
    return block_detail::odd_nibble(block + 9 + g * 8, 1);
  }
};

// For each run, nine bits of index and seven signs. The scales follow.
template <>
struct Traits<Format::IQ2_XS> : block_detail::Grid<Format::IQ2_XS, 16, 8, 512, 8> {
  LANNER_PORTABLE static int index(const uint8_t* block, int e) {
    return block_detail::u16_at(block + 2 + 2 * e) & 511;
  }
  LANNER_PORTABLE static int signs(const uint8_t* block, int r) {
    return block_detail::with_parity(block[3 + 2 * r] >> 1);
  }
  LANNER_PORTABLE static int group_scale(const uint8_t* block, int g) {
    return block_detail::odd_nibble(block + 66, g);
  }
};

template <>
struct Traits<Format::IQ2_S> : block_detail::Grid<Format::IQ2_S, 16, 8, 1024, 8> {
  LANNER_PORTABLE static int index(const uint8_t* block, int e) {
    return block[2 + e] | (block[66 + e / 4] >> (e % 4 * 2) & 3) << 8;
  }
  LANNER_PORTABLE static int signs(const uint8_t* block, int r) { return block[34 + r]; }
  LANNER_PORTABLE static int group_scale(const uint8_t* block, int g) {
    return block_detail::odd_nibble(block + 74, g);
  }
};

// All the indices, then the words of signs and a scale that IQ2_XXS has.
template <>
struct Traits<Format::IQ3_XXS> : block_detail::Grid<Format::IQ3_XXS, 32, 4, 256, 4> {
  LANNER_PORTABLE static int index(const uint8_t* block, int e) { return block[2 + e]; }
  LANNER_PORTABLE static int signs(const uint8_t* block, int r) {
    return block_detail::with_parity(block_detail::u32_at(block + 66 + r / 4 * 4) >> r % 4 * 7);
  }
  LANNER_PORTABLE static int group_scale(const uint8_t* block, int g) {
    return block_detail::odd_nibble(block + 69 + g * 4, 1);
  }
};

template <>
struct Traits<Format::IQ3_S> : block_detail::Grid<Format::IQ3_S, 32, 4, 512, 1> {
  LANNER_PORTABLE static int index(const uint8_t* block, int e) {
    return block[2 + e] | (block[66 + e / 8] >> e % 8 & 1) << 8;
  }
  LANNER_PORTABLE static int signs(const uint8_t* block, int r) { return block[74 + r]; }
  LANNER_PORTABLE static int group_scale(const uint8_t* block, int g) {
    return block_detail::odd_nibble(block + 106, g);
  }
};

// The indices' low bytes, then for each 32 weights: their four times three high bits, three bits of
// scale, and the delta's sign.
template <>
struct Traits<Format::IQ1_S> : block_detail::Grid<Format::IQ1_S, 32, 8, 2048, 8> {
  LANNER_PORTABLE static int index(const uint8_t* block, int e) {
    return block[2 + e] | (block_detail::u16_at(block + 34 + e / 4 * 2) >> (e % 4 * 3) & 7) << 8;
  }
  LANNER_PORTABLE static int delta(const uint8_t* block, int r) {
    return block[35 + r / 4 * 2] & 128 ? -1 : 1;
  }
  LANNER_PORTABLE static int group_scale(const uint8_t* block, int g) {
    return 2 * (block[35 + g * 2] >> 4 & 7) + 1;
  }
};

// The indices' low bytes; a nibble for each run, of three high bits and the delta's sign; and four
// 16-bit fields, each of four 3-bit scales and a quarter of the block's f16 scale.
template <>
struct Traits<Format::IQ1_M> : block_detail::Grid<Format::IQ1_M, 16, 8, 2048, 8> {
  LANNER_PORTABLE static int index(const uint8_t* block, int e) {
    return block[e] | (block[32 + e / 2] >> (e % 2 * 4) & 7) << 8;
  }
  LANNER_PORTABLE static int delta(const uint8_t* block, int r) {
    return block[32 + r / 2] >> (r % 2 * 4) & 8 ? -1 : 1;
  }
  LANNER_PORTABLE static float block_scale(const uint8_t* block) {
    return f16_to_float(static_cast<uint16_t>(block[49] >> 4 | (block[51] & 240) |
                                              (block[53] & 240) << 4 | (block[55] & 240) << 8));
  }
  LANNER_PORTABLE static int group_scale(const uint8_t* block, int g) {
    return 2 * (block_detail::u16_at(block + 48 + g / 4 * 2) >> (g % 4 * 3) & 7) + 1;
  }
};

template <Format F>
inline constexpr bool kUsesGrid = uses_grid(F);

// Weights 8r to 8r + 7 of a block of any format but F8_E4M3, as signed bytes with the first in the
// lowest. A weight is its group's scale times its byte, less the offset. `grid` is grid_of(F) or a
// copy of it, and may be null for a format that has none.
template <Format F>
LANNER_PORTABLE uint64_t run_of(const uint8_t* block, int r, [[maybe_unused]] const int8_t* grid) {
  using T = Traits<F>;
  uint64_t run = 0;
  for (int i = 0; i < 8; ++i) {
    int value = 0;
    if constexpr (kUsesGrid<F>) {
      constexpr int kWeights = T::kEntryWeights;
      value = grid[T::index(block, (8 * r + i) / kWeights) * kWeights + i % kWeights];
      if constexpr (F == Format::IQ1_S || F == Format::IQ1_M) {
        value = 8 * value + T::delta(block, r);
      } else if (T::signs(block, r) >> i & 1) {
        value = -value;
      }
    } else {
      value = T::value(T::code(block, 8 * r + i));
    }
    run |= uint64_t{static_cast<uint8_t>(value)} << 8 * i;
  }
  return run;
}

}  // namespace lanner
