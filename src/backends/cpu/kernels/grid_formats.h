#pragma once

#include "backends/cpu/kernels/strip_formats.h"
#include "quant/grid_traits.h"

// The formats of quant/grid_traits.h. Each row of a strip looks up its own entry, which holds a
// nibble for each weight (see GridTable). Those loads bound the speed, so a whole block's indices
// are worked out first, and are then read back one at a time.

namespace lanner::cpu::LANNER_ISA {

template <Format F>
class GridBlock : public Block {
 public:
  LANNER_INLINE explicit GridBlock(const Strips& panel)
      : entries_(panel.grid->entries + GridTable::kMargin),
        codes_(load<ByteTable>(panel.grid->codes)) {}

  LANNER_INLINE void move_to(const std::byte* block) {
    data = block;
    LANNER_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      indices_[pair] = StripFormat<F>::index_pair(*this, pair);
    }
    asm("" : "+m"(indices_));  // or GCC takes each index out of its register, which is slower
  }

  // Entry e of the 32 weights of group g.
  LANNER_INLINE Words entry(unsigned g, int e) const {
    const bool in_order = F == Format::IQ2_XS;
    return gather(entries_, indices_[g * (kPairs / 8) + (in_order ? e / 2 : e / 4 * 2 + e % 2)],
                  in_order ? e % 2 : e % 4 / 2);
  }
  LANNER_INLINE Words codes(Words nibbles) const { return look_up(codes_, nibbles); }

  // The field of `bits` that is the i-th from byte `at`, where a word starts, and what is above it.
  LANNER_INLINE Words from_field(int at, int bits, unsigned i) const {
    return word(at + i * bits / 32 * 4) >> i * bits % 32;
  }

 private:
  static constexpr int kPairs = 128 / Traits<F>::kEntryWeights;

  const uint32_t* entries_;
  ByteTable codes_;
  Words indices_[kPairs];
};

// Bytes 0 and 2 of a word of indices, or 1 and 3.
LANNER_INLINE Words low_pair(Words four, int pair) { return four >> pair % 2 * 8 & 0x00ff00ff; }

// The same for high bits, which `fields` has `Stride` apart, with nothing above the last.
template <int Bits, int Stride>
LANNER_INLINE Words high_pair(Words fields, int first) {
  return (fields << 8 | fields << (24 - 2 * Stride)) >> first * Stride &
         ((1U << Bits) - 1) * 0x01000100;
}

// Up to seven signs, each moved to the top bit of its weight's nibble.
LANNER_INLINE Words spread_signs(Words signs) { return signs * 0x01020408 & 0x88888888; }

// The product adds the seven up in the place of the eighth.
LANNER_INLINE Words signs_with_parity(Words signs) {
  const Words seven = spread_signs(signs & 127);
  return seven | (seven * 0x11111111 & 0x80000000);
}

LANNER_INLINE Words all_signs_of(Words word, int bit) {
  return as<Words>(as<Ints>(word << (31 - bit)) >> 31) & 0x88888888;
}

// A format gives run(block, g, r), the nibbles of the r-th 8 weights of a group.
template <Format F>
struct GridFormat {
  using Codes = CodeKind<Traits<F>::kGroup, grid_zero(F), false, false,
                         kWideDotDiffers && (grid_zero(F) > 16)>;

  LANNER_INLINE static Words codes(const GridBlock<F>& block, unsigned g, int quad) {
    return block.codes(StripFormat<F>::run(block, g, quad / 2) >> quad % 2 * 4 & 0x0f0f0f0f);
  }
  LANNER_INLINE static Floats odd_times(Floats block_scale, Words half) {
    return block_scale * Traits<F>::kScaleUnit * to_floats(as<Ints>(half + half + 1));
  }
};

template <>
struct StripFormat<Format::IQ2_XXS> : GridFormat<Format::IQ2_XXS> {
  using Own = GridBlock<Format::IQ2_XXS>;
  LANNER_INLINE static Words index_pair(Block block, int pair) {
    return low_pair(block.word(2 + pair / 2 * 8), pair);
  }
  LANNER_INLINE static Words run(const Own& block, unsigned g, int r) {
    return block.entry(g, r) | signs_with_parity(block.word(6 + 8 * g) >> 7 * r);
  }
  LANNER_INLINE static Floats scale(const Own& block, unsigned g) {
    return odd_times(block.half(0), block.word(6 + 8 * g) >> 28);
  }
};

template <>
struct StripFormat<Format::IQ2_XS> : GridFormat<Format::IQ2_XS> {
  using Own = GridBlock<Format::IQ2_XS>;
  LANNER_INLINE static Words index_pair(Block block, int pair) {
    return block.word(2 + 4 * pair) & 0x01ff01ff;
  }
  LANNER_INLINE static Words run(const Own& block, unsigned g, int r) {
    return block.entry(g, r) |
           signs_with_parity(block.word(2 + 8 * g + r / 2 * 4) >> (9 + r % 2 * 16));
  }
  LANNER_INLINE static Floats scale(const Own& block, unsigned g) {
    return odd_times(block.half(0), block.from_field(66, 4, g) & 15);
  }
};

template <>
struct StripFormat<Format::IQ2_S> : GridFormat<Format::IQ2_S> {
  using Own = GridBlock<Format::IQ2_S>;
  LANNER_INLINE static Words index_pair(const Own& block, int pair) {
    return low_pair(block.word(2 + pair / 2 * 4), pair) |
           high_pair<2, 2>(block.from_field(66, 8, pair / 2) & 255, pair % 2);
  }
  LANNER_INLINE static Words run(const Own& block, unsigned g, int r) {
    const Words signs = block.word(34 + 4 * g) >> 8 * r;
    return block.entry(g, r) | spread_signs(signs & 127) | signs >> 7 << 31;
  }
  LANNER_INLINE static Floats scale(const Own& block, unsigned g) {
    return odd_times(block.half(0), block.from_field(74, 4, g) & 15);
  }
};

template <>
struct StripFormat<Format::IQ3_XXS> : GridFormat<Format::IQ3_XXS> {
  using Own = GridBlock<Format::IQ3_XXS>;
  LANNER_INLINE static Words index_pair(Block block, int pair) {
    return low_pair(block.word(2 + pair / 2 * 4), pair);
  }
  LANNER_INLINE static Words run(const Own& block, unsigned g, int r) {
    return block.entry(g, 2 * r) | block.entry(g, 2 * r + 1) << 4 |
           signs_with_parity(block.word(66 + 4 * g) >> 7 * r);
  }
  LANNER_INLINE static Floats scale(const Own& block, unsigned g) {
    return odd_times(block.half(0), block.word(66 + 4 * g) >> 28);
  }
};

template <>
struct StripFormat<Format::IQ3_S> : GridFormat<Format::IQ3_S> {
  using Own = GridBlock<Format::IQ3_S>;
  LANNER_INLINE static Words index_pair(const Own& block, int pair) {
    return low_pair(block.word(2 + pair / 2 * 4), pair) |
           high_pair<1, 1>(block.from_field(66, 8, pair / 4) & 255, pair % 4 / 2 * 4 + pair % 2);
  }
  // With every sign stored, an entry is quicker on its own.
  LANNER_INLINE static Words codes(const Own& block, unsigned g, int quad) {
    return block.codes(block.entry(g, quad) |
                       spread_signs(block.word(74 + 4 * g) >> 4 * quad & 15));
  }
  LANNER_INLINE static Floats scale(const Own& block, unsigned g) {
    return odd_times(block.half(0), block.from_field(106, 4, g) & 15);
  }
};

template <>
struct StripFormat<Format::IQ1_S> : GridFormat<Format::IQ1_S> {
  using Own = GridBlock<Format::IQ1_S>;
  LANNER_INLINE static Words index_pair(const Own& block, int pair) {
    return low_pair(block.word(2 + pair / 2 * 4), pair) |
           high_pair<3, 3>(block.from_field(34, 16, pair / 2) & 0xfff, pair % 2);
  }
  LANNER_INLINE static Words run(const Own& block, unsigned g, int r) {
    return block.entry(g, r) | all_signs_of(block.from_field(34, 16, g), 15);
  }
  LANNER_INLINE static Floats scale(const Own& block, unsigned g) {
    return odd_times(block.half(0), block.from_field(34, 16, g) >> 12 & 7);
  }
};

template <>
struct StripFormat<Format::IQ1_M> : GridFormat<Format::IQ1_M> {
  using Own = GridBlock<Format::IQ1_M>;
  LANNER_INLINE static Words index_pair(const Own& block, int pair) {
    return low_pair(block.word(pair / 2 * 4), pair) |
           high_pair<3, 4>(block.from_field(32, 16, pair / 2) & 0xffff, pair % 2);
  }
  LANNER_INLINE static Words run(const Own& block, unsigned g, int r) {
    return block.entry(g, r) | all_signs_of(block.from_field(32, 16, g), 4 * r + 3);
  }
  LANNER_INLINE static Floats scale(const Own& block, unsigned g) {
    using Halves [[gnu::vector_size(kLanes * 2)]] = uint16_t;
    const Words low = block.word(48), high = block.word(52);
    const Halves bits = __builtin_convertvector(
        (low >> 12 & 15) | (low >> 24 & 0xf0) | (high >> 4 & 0xf00) | (high >> 16 & 0xf000),
        Halves);
    return odd_times(load_f16(&bits), block.from_field(48, 16, g / 4) >> g % 4 * 3 & 7);
  }
};

}  // namespace lanner::cpu::LANNER_ISA
