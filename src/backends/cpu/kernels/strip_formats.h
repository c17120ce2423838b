#pragma once

#include "backends/cpu/kernels/simd.h"
#include "quant/traits.h"

// The formats of quant/traits.h, read for all the rows of a strip at once. Byte offsets are those
// of the GGUF block. StripFormat<F> gives:
//
//   Codes               what a product needs to know of them
//   codes(block, i)     those of weights i to i + 3, a byte each
//   scale(block, g), offset(block, g)

namespace lanner::cpu::LANNER_ISA {

// One block of each row of a strip.
struct Block {
  const std::byte* data = nullptr;

  LANNER_INLINE void move_to(const std::byte* block) { data = block; }

  LANNER_INLINE const std::byte* field(int at) const { return data + at * kLanes; }
  LANNER_INLINE Words word(int at) const { return load<Words>(field(at)); }
  LANNER_INLINE Floats half(int at) const { return load_f16(field(at)); }

  // Bits [from, from + count) of four bytes, moved to bit `to` of each.
  LANNER_INLINE Words bits(int at, int from, int count, int to = 0) const {
    const Words moved = from > to ? word(at) >> (from - to) : word(at) << (to - from);
    return moved & (((1U << count) - 1) << to) * 0x01010101U;
  }
  LANNER_INLINE Words nibbles(int at, int i) const { return bits(at + i % 16, i / 16 * 4, 4); }
  LANNER_INLINE Words two_bits(int at, int i, int to = 0) const {
    return bits(at + i / 128 * 32 + i % 32, i % 128 / 32 * 2, 2, to);
  }
  // Of codes that were in the order of their columns, until packing spread each four over a word.
  template <int Bits>
  LANNER_INLINE Words quad_of(int at, int i, int to = 0) const {
    return bits(at + i * Bits / 32 * 4, i * Bits % 32 / 4, Bits, to);
  }
};

LANNER_INLINE Ints byte_of(Words word, int index) { return as<Ints>(word >> index % 4 * 8 & 255); }

// A weight's integer is its code minus Zero. See dot_add for Wide. With LongSums, codes are under
// 128 but a group's sums may pass 16 bits.
template <int Group, int Zero, bool HasOffset, bool Wide, bool LongSums = false>
struct CodeKind {
  static constexpr int kGroup = Group, kZero = Zero;
  static constexpr bool kHasOffset = HasOffset, kWide = Wide, kLongSums = LongSums;
};

// `Reach` is the largest magnitude of an integer.
template <Format F, int Zero, int Reach>
struct Coded {
  using Codes = CodeKind<Traits<F>::kGroup, Zero, Traits<F>::kHasOffset,
                         kWideDotDiffers && (Reach * Traits<F>::kGroup > 512)>;
};

template <Format F, int Zero, int Reach>
struct OneLevel : Coded<F, Zero, Reach> {
  LANNER_INLINE static Floats scale(Block block, int) { return block.half(0); }
  LANNER_INLINE static Floats offset(Block block, int) { return -block.half(2); }
};

template <Format F, int Zero>
LANNER_INLINE Words through_table(Words codes) {
  ByteTable table;
  LANNER_UNROLL for (int code = 0; code < 16; ++code) {
    table.bytes[code] = static_cast<uint8_t>(Traits<F>::value(code) + Zero);
  }
  return look_up(table, codes);
}

// Q5_0 and Q5_1 keep a row's fifth bits in one word. The product spreads four over as many bytes.
LANNER_INLINE Words five_bits(Block block, int at, int i) {
  return block.nibbles(at + 4, i) | ((block.word(at) >> i & 15) * 0x02040810 & 0x10101010);
}

template <Format F, int Reach>
struct SixBitScales : Coded<F, 0, Reach> {
  LANNER_INLINE static Floats six_bits(Block block, int g, int which) {
    const int at = 4 + 4 * which;
    const Words four =
        g < 4 ? block.bits(at, 0, 6) : block.bits(12, 4 * which, 4) | block.bits(at, 6, 2, 4);
    return block.half(2 * which) * to_floats(byte_of(four, g));
  }
  LANNER_INLINE static Floats scale(Block block, int g) { return six_bits(block, g, 0); }
  LANNER_INLINE static Floats offset(Block block, int g) { return six_bits(block, g, 1); }
  LANNER_INLINE static Words low_bits(Block block, int at, int i) {
    return block.bits(at + i / 64 * 32 + i % 32, i % 64 / 32 * 4, 4);
  }
};

template <Format F>
struct StripFormat;

template <>
struct StripFormat<Format::Q8_0> : OneLevel<Format::Q8_0, kWideZero, 128> {
  LANNER_INLINE static Words codes(Block block, int i) {
    return block.word(2 + i) ^ kWideZero * 0x01010101U;
  }
};

template <>
struct StripFormat<Format::Q4_0> : OneLevel<Format::Q4_0, 8, 8> {
  LANNER_INLINE static Words codes(Block block, int i) { return block.nibbles(2, i); }
};

template <>
struct StripFormat<Format::Q4_1> : OneLevel<Format::Q4_1, 0, 15> {
  LANNER_INLINE static Words codes(Block block, int i) { return block.nibbles(4, i); }
};

template <>
struct StripFormat<Format::Q5_0> : OneLevel<Format::Q5_0, 16, 16> {
  LANNER_INLINE static Words codes(Block block, int i) { return five_bits(block, 2, i); }
};

template <>
struct StripFormat<Format::Q5_1> : OneLevel<Format::Q5_1, 0, 31> {
  LANNER_INLINE static Words codes(Block block, int i) { return five_bits(block, 4, i); }
};

template <>
struct StripFormat<Format::Q2_K> : Coded<Format::Q2_K, 0, 3> {
  LANNER_INLINE static Words codes(Block block, int i) { return block.two_bits(16, i); }
  LANNER_INLINE static Floats scale(Block block, int g) {
    return block.half(80) * to_floats(byte_of(block.bits(g / 4 * 4, 0, 4), g));
  }
  LANNER_INLINE static Floats offset(Block block, int g) {
    return block.half(82) * to_floats(byte_of(block.bits(g / 4 * 4, 4, 4), g));
  }
};

template <>
struct StripFormat<Format::Q3_K> : Coded<Format::Q3_K, 4, 4> {
  LANNER_INLINE static Words codes(Block block, int i) {
    return block.two_bits(32, i) | block.bits(i % 32, i / 32, 1, 2);
  }
  LANNER_INLINE static Floats scale(Block block, int g) {
    const Words four =
        block.bits(96 + g % 8 / 4 * 4, g / 8 * 4, 4) | block.bits(104, g / 4 * 2, 2, 4);
    return block.half(108) * to_floats(byte_of(four, g) - 32);
  }
};

template <>
struct StripFormat<Format::Q4_K> : SixBitScales<Format::Q4_K, 15> {
  LANNER_INLINE static Words codes(Block block, int i) { return low_bits(block, 16, i); }
};

template <>
struct StripFormat<Format::Q5_K> : SixBitScales<Format::Q5_K, 31> {
  LANNER_INLINE static Words codes(Block block, int i) {
    return low_bits(block, 48, i) | block.bits(16 + i % 32, i / 32, 1, 4);
  }
};

template <>
struct StripFormat<Format::Q6_K> : Coded<Format::Q6_K, 32, 32> {
  LANNER_INLINE static Words codes(Block block, int i) {
    return block.bits(i / 128 * 64 + i % 64, i % 128 / 64 * 4, 4) | block.two_bits(128, i, 4);
  }
  LANNER_INLINE static Floats scale(Block block, int g) {
    return block.half(208) *
           to_floats(as<Ints>(block.word(192 + g / 4 * 4) << (24 - g % 4 * 8)) >> 24);
  }
};

template <>
struct StripFormat<Format::IQ4_NL> : OneLevel<Format::IQ4_NL, kWideZero, 127> {
  LANNER_INLINE static Words codes(Block block, int i) {
    return through_table<Format::IQ4_NL, kWideZero>(block.nibbles(2, i));
  }
};

template <>
struct StripFormat<Format::IQ4_XS> : Coded<Format::IQ4_XS, kWideZero, 127> {
  LANNER_INLINE static Words codes(Block block, int i) {
    return through_table<Format::IQ4_XS, kWideZero>(block.nibbles(8 + i / 32 * 16, i % 32));
  }
  LANNER_INLINE static Floats scale(Block block, int g) {
    const Words low = block.word(4) >> g * 4 & 15, high = load_uint16(block.field(2)) >> g * 2 & 3;
    return block.half(0) * to_floats(as<Ints>(low | high << 4) - 32);
  }
};

template <>
struct StripFormat<Format::MXFP4> : Coded<Format::MXFP4, 16, 12> {
  LANNER_INLINE static Words codes(Block block, int i) {
    return through_table<Format::MXFP4, 16>(block.nibbles(1, i));
  }
  LANNER_INLINE static Floats scale(Block block, int) {
    const Ints exponent = load_int8(block.field(0)) & 255;
    return as<Floats>(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
  }
};

template <>
struct StripFormat<Format::Q1_0> : OneLevel<Format::Q1_0, 1, 1> {
  LANNER_INLINE static Words codes(Block block, int i) { return block.quad_of<1>(2, i, 1); }
};

template <>
struct StripFormat<Format::Q2_0> : OneLevel<Format::Q2_0, 1, 2> {
  LANNER_INLINE static Words codes(Block block, int i) { return block.quad_of<2>(2, i); }
};

template <>
struct StripFormat<Format::TQ1_0> : Coded<Format::TQ1_0, 1, 1> {
  LANNER_INLINE static Words codes(Block block, int i) {
    constexpr uint32_t kPowers[] = {1, 3, 9, 27, 81}, kEvenBytes = 0x00ff00ff;
    const Words four = block.word(i < 160 ? i % 32 : i < 240 ? 32 + i % 16 : 48);
    const uint32_t power = kPowers[i < 160 ? i / 32 : i < 240 ? (i - 160) / 16 : (i - 240) / 4];
    const Words even = (four & kEvenBytes) * power & kEvenBytes;
    const Words odd = (four >> 8 & kEvenBytes) * power & kEvenBytes;
    return (even * 3 >> 8 & 0x00030003) | (odd * 3 & 0x03000300);
  }
  LANNER_INLINE static Floats scale(Block block, int) { return block.half(52); }
};

template <>
struct StripFormat<Format::TQ2_0> : Coded<Format::TQ2_0, 1, 2> {
  LANNER_INLINE static Words codes(Block block, int i) { return block.two_bits(0, i); }
  LANNER_INLINE static Floats scale(Block block, int) { return block.half(64); }
};

}  // namespace lanner::cpu::LANNER_ISA
