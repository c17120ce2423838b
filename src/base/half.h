#pragma once

#include <bit>
#include <cstdint>

#include "base/portable.h"

namespace lanner {

// Scalar conversions of 16-bit floats, rounding to nearest even.

LANNER_PORTABLE float bf16_to_float(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

LANNER_PORTABLE uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (value != value) return 0x7fc0;
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

LANNER_PORTABLE float f16_to_float(uint16_t bits) {
  const uint32_t magnitude = (bits & 0x7fffU) << 13;
  // The product moves the exponent's bias and normalizes subnormals.
  const uint32_t wide = (bits & 0x7c00) == 0x7c00
                            ? magnitude | 0x7f800000
                            : std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112F);
  return std::bit_cast<float>(wide | (bits & 0x8000U) << 16);
}

LANNER_PORTABLE uint16_t float_to_f16(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffff;
  uint32_t narrow = 0;
  if (magnitude >= 0x47800000) {
    narrow = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  } else if (magnitude < 0x38800000) {  // subnormal: floats near 0.5 have the same spacing
    narrow = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000;
  } else {
    narrow = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
  return static_cast<uint16_t>(sign | narrow);
}

}  // namespace lanner
