#pragma once

#include <cstdint>

#include "base/half.h"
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
// Formats with 256-weight blocks also give the two levels that their scales are stored in:
// scale = block_scale(block) * group_scale(block, g), and likewise for the offset.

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

// Values are doubled, so that they are integers, and the scale is halved.
template <>
struct Traits<Format::MXFP4> : block_detail::Linear<4, 32, 0> {
  LANNER_PORTABLE static int code(const uint8_t* block, int i) {
    return block_detail::nibble(block + 1, i);
  }
  LANNER_PORTABLE static int value(int code) {
    const int magnitude = static_cast<int>(0xc8643210U >> (code % 8 * 4) & 15);
    return code < 8 ? magnitude : -magnitude;
  }
  LANNER_PORTABLE static float scale(const uint8_t* block, int) {
    const uint32_t exponent = block[0];
    return std::bit_cast<float>(exponent < 2 ? 0x200000U << exponent : (exponent - 1) << 23);
  }
  LANNER_PORTABLE static float offset(const uint8_t*, int) { return 0; }
};

template <Format F>
struct FormatTag {
  static constexpr Format kFormat = F;
  static constexpr int kBlockWeights = info(F).block_weights, kBlockBytes = info(F).block_bytes;
};

// Calls visit(FormatTag<format>{}), for a quantized format.
template <class Visit>
void with_block_format(Format format, Visit&& visit) {
  switch (format) {
    case Format::Q8_0: return visit(FormatTag<Format::Q8_0>{});
    case Format::Q4_0: return visit(FormatTag<Format::Q4_0>{});
    case Format::Q4_1: return visit(FormatTag<Format::Q4_1>{});
    case Format::Q5_0: return visit(FormatTag<Format::Q5_0>{});
    case Format::Q5_1: return visit(FormatTag<Format::Q5_1>{});
    case Format::Q2_K: return visit(FormatTag<Format::Q2_K>{});
    case Format::Q3_K: return visit(FormatTag<Format::Q3_K>{});
    case Format::Q4_K: return visit(FormatTag<Format::Q4_K>{});
    case Format::Q5_K: return visit(FormatTag<Format::Q5_K>{});
    case Format::Q6_K: return visit(FormatTag<Format::Q6_K>{});
    case Format::IQ4_NL: return visit(FormatTag<Format::IQ4_NL>{});
    case Format::IQ4_XS: return visit(FormatTag<Format::IQ4_XS>{});
    case Format::MXFP4: return visit(FormatTag<Format::MXFP4>{});
    case Format::F32:
    case Format::F16:
    case Format::BF16: __builtin_unreachable();
  }
}

}  // namespace lanner
