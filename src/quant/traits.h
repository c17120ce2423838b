#pragma once

#include <cstdint>
#include <utility>

#include "base/half.h"
#include "quant/e4m3.h"
#include "quant/format.h"

// Every block format is `scale * value(code) - offset`, with a scale and an offset for each group
// of weights. Traits<F> reads those out of one GGUF block, on the host or a device:
//
//   kBits, kGroup, kHasOffset   bits in a code; weights in a group; whether offsets can be nonzero
//   code(block, i)              the unsigned code of weight i
//   value(code)                 the integer that it stands for
//   scale(block, g)             of group g
//   offset(block, g)
//
// The K formats and IQ4_XS also give the two levels that their scales are stored in:
// scale = block_scale(block) * group_scale(block, g), and likewise for the offset.
//
// grid_traits.h has the formats that have no codes, and run_of, which reads both kinds.

namespace lanner {

template <Format F>
struct Traits;

namespace block_detail {

LANNER_PORTABLE float half_at(const uint8_t* bytes) {
  return f16_to_float(static_cast<uint16_t>(bytes[0] | bytes[1] << 8));
}

// 32 weights in 16 bytes: the first 16 in the low nibbles.
LANNER_PORTABLE int nibble(const uint8_t* bytes, int i) {
  return bytes[i % 16] >> (i / 16 * 4) & 15;
}

// 256 weights in 64 bytes: each 32 bytes hold four runs of 32 weights.
LANNER_PORTABLE int two_bits(const uint8_t* bytes, int i) {
  return bytes[i / 128 * 32 + i % 32] >> (i % 128 / 32 * 2) & 3;
}

template <int Bits, int Group, int Zero, bool HasOffset = false>
struct Linear {
  static constexpr int kBits = Bits, kGroup = Group;
  static constexpr bool kHasOffset = HasOffset;
  LANNER_PORTABLE static int value(int code) { return code - Zero; }
};

struct NonLinear : Linear<4, 32, 0> {
  LANNER_PORTABLE static int value(int code) {
    // -127, -104, -83, -65, -49, -35, -22, -10; 1, 13, 25, 38, 53, 69, 89, 113
    const uint64_t table = code < 8 ? 0xf6eaddcfbfad9881 : 0x7159453526190d01;
    return static_cast<int8_t>(table >> (code % 8 * 8));
  }
};

// One f16 scale at the start of the block, and for some an f16 minimum after it.
template <class Codes>
struct OneLevel : Codes {
  LANNER_PORTABLE static float scale(const uint8_t* block, int) { return half_at(block); }
  LANNER_PORTABLE static float offset(const uint8_t* block, int) {
    return Codes::kHasOffset ? -half_at(block + 2) : 0.0F;
  }
};

template <Format F, class Codes, int ScaleAt>
struct TwoLevel : Codes {
  LANNER_PORTABLE static float block_scale(const uint8_t* block) {
    return half_at(block + ScaleAt);
  }
  LANNER_PORTABLE static float block_offset(const uint8_t* block) {
    return Codes::kHasOffset ? half_at(block + ScaleAt + 2) : 0.0F;
  }
  LANNER_PORTABLE static float scale(const uint8_t* block, int g) {
    return block_scale(block) * static_cast<float>(Traits<F>::group_scale(block, g));
  }
  LANNER_PORTABLE static float offset(const uint8_t* block, int g) {
    return block_offset(block) * static_cast<float>(Traits<F>::group_offset(block, g));
  }
  LANNER_PORTABLE static int group_offset(const uint8_t*, int) { return 0; }
};

// Q4_K and Q5_K: eight 6-bit scales and eight 6-bit offsets in bytes 4 to 15.
template <Format F, int Bits>
struct SixBitScales : TwoLevel<F, Linear<Bits, 32, 0, true>, 0> {
  LANNER_PORTABLE static int group_scale(const uint8_t* block, int g) {
    return g < 4 ? block[4 + g] & 63 : (block[8 + g] & 15) | (block[g] >> 6 << 4);
  }
  LANNER_PORTABLE static int group_offset(const uint8_t* block, int g) {
    return g < 4 ? block[8 + g] & 63 : (block[8 + g] >> 4) | (block[4 + g] >> 6 << 4);
  }
  LANNER_PORTABLE static int low_bits(const uint8_t* bytes, int i) {
    return bytes[i / 64 * 32 + i % 32] >> (i % 64 / 32 * 4) & 15;
  }
};

// FP4's values are doubled, so that they are integers, and its scales are halved.
template <int Group>
struct Fp4 : Linear<4, Group, 0> {
  LANNER_PORTABLE static int value(int code) {
    const int magnitude = static_cast<int>(0xc8643210U >> (code % 8 * 4) & 15);
    return code < 8 ? magnitude : -magnitude;
  }
  LANNER_PORTABLE static float offset(const uint8_t*, int) { return 0; }
};

// -1, 0 or 1, with one f16 scale at the end of the block.
template <int ScaleAt>
struct Ternary : Linear<2, 32, 1> {
  LANNER_PORTABLE static float scale(const uint8_t* block, int) { return half_at(block + ScaleAt); }
  LANNER_PORTABLE static float offset(const uint8_t*, int) { return 0; }
};

// Codes in the order of their columns. Their scales and zeros are in the row's Planes.
template <int Bits>
struct Bare : Linear<Bits, 32, 1 << (Bits - 1)> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return block[i * Bits / 8] >> (i * Bits % 8) & ((1 << Bits) - 1);
  }
  LANNER_PORTABLE static float scale(const uint8_t*, int) { return 1; }
  LANNER_PORTABLE static float offset(const uint8_t*, int) { return 0; }
};

}  // namespace block_detail

template <>
struct Traits<Format::Q8_0> : block_detail::OneLevel<block_detail::Linear<8, 32, 128>> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) { return block[2 + i] ^ 128; }
};

template <>
struct Traits<Format::Q4_0> : block_detail::OneLevel<block_detail::Linear<4, 32, 8>> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return block_detail::nibble(block + 2, i);
  }
};

template <>
struct Traits<Format::Q4_1> : block_detail::OneLevel<block_detail::Linear<4, 32, 0, true>> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return block_detail::nibble(block + 4, i);
  }
};

template <>
struct Traits<Format::Q5_0> : block_detail::OneLevel<block_detail::Linear<5, 32, 16>> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return block_detail::nibble(block + 6, i) | (block[2 + i / 8] >> i % 8 & 1) << 4;
  }
};

template <>
struct Traits<Format::Q5_1> : block_detail::OneLevel<block_detail::Linear<5, 32, 0, true>> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return block_detail::nibble(block + 8, i) | (block[4 + i / 8] >> i % 8 & 1) << 4;
  }
};

template <>
struct Traits<Format::Q2_K>
    : block_detail::TwoLevel<Format::Q2_K, block_detail::Linear<2, 16, 0, true>, 80> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return block_detail::two_bits(block + 16, i);
  }
  LANNER_PORTABLE static int group_scale(const uint8_t* block, int g) { return block[g] & 15; }
  LANNER_PORTABLE static int group_offset(const uint8_t* block, int g) { return block[g] >> 4; }
};

template <>
struct Traits<Format::Q3_K>
    : block_detail::TwoLevel<Format::Q3_K, block_detail::Linear<3, 16, 4>, 108> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return block_detail::two_bits(block + 32, i) | (block[i % 32] >> i / 32 & 1) << 2;
  }
  LANNER_PORTABLE static int group_scale(const uint8_t* block, int g) {
    const int low = block[96 + g % 8] >> (g / 8 * 4) & 15;
    const int high = block[104 + g % 4] >> (g / 4 * 2) & 3;
    return (low | high << 4) - 32;
  }
};

template <>
struct Traits<Format::Q4_K> : block_detail::SixBitScales<Format::Q4_K, 4> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) { return low_bits(block + 16, i); }
};

template <>
struct Traits<Format::Q5_K> : block_detail::SixBitScales<Format::Q5_K, 5> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return low_bits(block + 48, i) | (block[16 + i % 32] >> i / 32 & 1) << 4;
  }
};

template <>
struct Traits<Format::Q6_K>
    : block_detail::TwoLevel<Format::Q6_K, block_detail::Linear<6, 16, 32>, 208> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    const int low = block[i / 128 * 64 + i % 64] >> (i % 128 / 64 * 4) & 15;
    return low | block_detail::two_bits(block + 128, i) << 4;
  }
  LANNER_PORTABLE static int group_scale(const uint8_t* block, int g) {
    return static_cast<int8_t>(block[192 + g]);
  }
};

template <>
struct Traits<Format::IQ4_NL> : block_detail::OneLevel<block_detail::NonLinear> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return block_detail::nibble(block + 2, i);
  }
};

template <>
struct Traits<Format::IQ4_XS> : block_detail::TwoLevel<Format::IQ4_XS, block_detail::NonLinear, 0> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return block_detail::nibble(block + 8 + i / 32 * 16, i % 32);
  }
  LANNER_PORTABLE static int group_scale(const uint8_t* block, int g) {
    const int low = block[4 + g / 2] >> (g % 2 * 4) & 15;
    const int high = block[2 + g / 4] >> (g % 4 * 2) & 3;
    return (low | high << 4) - 32;
  }
};

template <>
struct Traits<Format::MXFP4> : block_detail::Fp4<32> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return block_detail::nibble(block + 1, i);
  }
  LANNER_PORTABLE static float scale(const uint8_t* block, int) {
    const uint32_t exponent = block[0];
    return std::bit_cast<float>(exponent < 2 ? 0x200000U << exponent : (exponent - 1) << 23);
  }
};

template <>
struct Traits<Format::Q1_0> : block_detail::OneLevel<block_detail::Linear<1, 32, 0>> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return block[2 + i / 8] >> i % 8 & 1;
  }
  LANNER_PORTABLE static int value(int code) { return 2 * code - 1; }
};

template <>
struct Traits<Format::Q2_0> : block_detail::OneLevel<block_detail::Linear<2, 32, 1>> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return block[2 + i / 4] >> (i % 4 * 2) & 3;
  }
};

// A byte is a fraction of 256, whose digits in base 3 are codes. Bytes 0 to 31 have five digits
// each, as do bytes 32 to 47, and bytes 48 to 51 have four.
template <>
struct Traits<Format::TQ1_0> : block_detail::Ternary<52> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    const int at = i < 160 ? i % 32 : i < 240 ? 32 + i % 16 : 48 + i % 4;
    const int digit = i < 160 ? i / 32 : i < 240 ? (i - 160) / 16 : (i - 240) / 4;
    const auto power = static_cast<int>(0x511b090301ULL >> digit * 8 & 255);
    return (block[at] * power & 255) * 3 >> 8;
  }
};

template <>
struct Traits<Format::TQ2_0> : block_detail::Ternary<64> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return block_detail::two_bits(block, i);
  }
};

// Four E4M3 scales, then for each 8 bytes, of which byte j has weights j and j + 8.
template <>
struct Traits<Format::NVFP4> : block_detail::Fp4<16> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return block[4 + i / 16 * 8 + i % 8] >> (i % 16 / 8 * 4) & 15;
  }
  // A scale has no sign, and NaN counts as 0.
  LANNER_PORTABLE static float scale(const uint8_t* block, int g) {
    const int magnitude = block[g] & 127;
    return magnitude == 127 ? 0 : 0.5F * e4m3_to_float(static_cast<uint8_t>(magnitude));
  }
};

// The one format whose values are not integers.
template <>
struct Traits<Format::F8_E4M3> : block_detail::Bare<8> {
  LANNER_PORTABLE static float value(int code) { return e4m3_to_float(static_cast<uint8_t>(code)); }
};

template <>
struct Traits<Format::INT4> : block_detail::Bare<4> {};

template <>
struct Traits<Format::INT8> : block_detail::Bare<8> {};

template <Format F>
struct FormatTag {
  static constexpr Format kFormat = F;
  static constexpr int kBlockWeights = info(F).block_weights, kBlockBytes = info(F).block_bytes;
};

// Calls visit(FormatTag<format>{}), for a quantized format.
template <class Visit>
void with_block_format(Format format, Visit&& visit) {
  constexpr int kFirst = static_cast<int>(Format::Q8_0);
  const auto visit_if = [&](auto tag) {
    if (format == decltype(tag)::kFormat) visit(tag);
  };
  [&]<int... I>(std::integer_sequence<int, I...>) {
    (visit_if(FormatTag<static_cast<Format>(kFirst + I)>{}), ...);
  }(std::make_integer_sequence<int, std::size(kFormats) - kFirst>{});
}

}  // namespace lanner
