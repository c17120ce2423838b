#pragma once

#include <bit>
#include <cstdint>

#include "base/half.h"

namespace lanner {

// FP8 with four bits of exponent. It has no infinity, and 0x7f and 0xff are NaN.
inline constexpr float kLargestE4m3 = 448;

LANNER_PORTABLE float e4m3_to_float(uint8_t bits) {
  if ((bits & 127) == 127) return std::bit_cast<float>(0x7fc00000U);
  // As the top bits of an f16, whose exponent's bias is greater by 8.
  return f16_to_float(static_cast<uint16_t>((bits & 128) << 8 | (bits & 127) << 7)) * 256;
}

// Rounds to nearest even. `value` is within kLargestE4m3.
LANNER_PORTABLE uint8_t float_to_e4m3(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 24 & 128;
  const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffff;
  // Floats near 2^14 have the spacing of the subnormals.
  const uint32_t subnormal =
      std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) - 0x46800000;
  const uint32_t normal = (magnitude - 0x3c000000 + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
  return static_cast<uint8_t>(sign | (magnitude < 0x3c800000 ? subnormal : normal));
}

// The scale of a head in an FP8 cache: the least power of two that brings `largest` within range.
// So a stored value is exact in bf16.
LANNER_PORTABLE float fp8_cache_scale(float largest) {
  const uint32_t bits = std::bit_cast<uint32_t>(largest > 0x1p-100F ? largest : 0x1p-100F);
  // 448 is 1.75 times 2^8, and a greater fraction carries into the exponent.
  return std::bit_cast<float>(((bits + 0x1fffff) & 0x7f800000) - (8 << 23));
}

}  // namespace lanner
