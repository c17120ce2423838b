#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/half.h"

// Whatever the compiler assumes of every processor; see simd.h.

namespace lanner::cpu::portable {

inline constexpr int kWideZero = 0;

using Shorts [[gnu::vector_size(kVectorBytes)]] = int16_t;

LANNER_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }

LANNER_INLINE Words load_uint16(const void* from) {
  using Narrow [[gnu::vector_size(kLanes * 2)]] = uint16_t;
  return __builtin_convertvector(load<Narrow>(from), Words);
}

LANNER_INLINE Floats load_f16(const void* from) {
  const Words bits = load_uint16(from), magnitude = (bits & 0x7fff) << 13;
  const Words special = as<Words>((bits & 0x7c00) == 0x7c00) & 0x7f800000;
  return as<Floats>(as<Words>(as<Floats>(magnitude) * 0x1p112F) | special | (bits & 0x8000) << 16);
}

LANNER_INLINE void store_f16(Floats value, void* to) {
  for (int i = 0; i < kLanes; ++i) store(float_to_f16(value[i]), static_cast<uint16_t*>(to) + i);
}

LANNER_INLINE Ints load_int8(const void* from) {
  const auto* bytes = static_cast<const int8_t*>(from);
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
}

LANNER_INLINE void store_int8(Ints value, void* to) {
  for (int i = 0; i < kLanes; ++i) static_cast<int8_t*>(to)[i] = static_cast<int8_t>(value[i]);
}

[[gnu::noinline]] inline Words look_up(const ByteTable& table, Words codes) {
  auto found = as<ByteTable>(codes);
  for (uint8_t& byte : found.bytes) byte = table.bytes[byte];
  return as<Words>(found);
}

// Multiplies 16-bit lanes and adds neighbours.
LANNER_INLINE Ints multiply_pairs(Shorts a, Shorts b) {
#ifdef __SSE2__
  return as<Ints>(_mm_madd_epi16(as<__m128i>(a), as<__m128i>(b)));
#else
  const auto products = as<Ints>(a * b);
  return (products << 16 >> 16) + (products >> 16);
#endif
}

template <bool Wide>
LANNER_INLINE Ints dot_add(Ints sum, Words w, Ints x) {
  const auto weights = as<Shorts>(w), inputs = as<Shorts>(x);
  return sum + multiply_pairs(weights << 8 >> 8, inputs << 8 >> 8) +
         multiply_pairs(weights >> 8, inputs >> 8);
}

}  // namespace lanner::cpu::portable
