#pragma once

#include <cstdint>

#include "backends/cpu/kernels.h"

// The vector layer: the compiler's vector types, and for what they cannot say, a few functions
// from one header for each instruction set. The build names the set in LANNER_ISA, which is also
// the namespace that keeps its code apart from the others'. Each header gives:
//
//   mul_add(a, b, c)            a * b + c, fused where the processor can
//   load_first, store_first     fewer floats than there are lanes, where there are masks for that
//   load_f16, store_f16         between floats and 16-bit floats in memory
//   load_int8, store_int8, load_uint16
//   look_up(table, codes)       each byte, under 16, through a table
//   dot_add<Wide>(sum, w, x)    adds to each lane the product of its four bytes of w and of x. The
//                               bytes of x are signed. Those of w are under 128, or if Wide, any
//                               value plus kWideZero. Unless Wide, the finished sum of a lane's
//                               first two bytes, and of its last two, must fit in 16 bits.
//
// Where such sums are not plain integers, it defines LANNER_SUMS_IN_PAIRS, and also gives:
//
//   dot_total<Wide>(sum)        the integers that such a sum stands for
//   dot_constant(terms), dot_shift(sum, n)   the lanes' total, and sum * 2^n, in that same form
//   dot_times(sum, dot_factor(n))            sum * n, likewise
//
// One that defines LANNER_GATHERS gives its own:
//
//   gather(table, pairs, half)  for each lane, the entry that one 16-bit half of `pairs` names

// With a check at every access, the unrolled kernels would take minutes to compile.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define LANNER_UNROLL
#else
#define LANNER_UNROLL _Pragma("GCC unroll 64")
#endif

namespace lanner::cpu::LANNER_ISA {

#ifdef LANNER_ISA_AVX512
inline constexpr int kLanes = 16, kRegisters = 32;
#elif defined(LANNER_ISA_AVX2)
inline constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kLanes = 4, kRegisters = 32;
#else
inline constexpr int kLanes = 4, kRegisters = 16;
#endif

inline constexpr int kVectorBytes = kLanes * 4;
inline constexpr int kPanelStrips = kRegisters / 8;
// Far enough ahead of a stream to cover the latency of memory.
inline constexpr int kStreamAheadBytes = 8192, kRowsAhead = 12;

using Floats [[gnu::vector_size(kVectorBytes)]] = float;
using Ints [[gnu::vector_size(kVectorBytes)]] = int32_t;
using Words [[gnu::vector_size(kVectorBytes)]] = uint32_t;

template <class To, class From>
LANNER_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T = Floats>
LANNER_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
LANNER_INLINE void store(T value, void* to) {
  __builtin_memcpy(to, &value, sizeof value);
}

LANNER_INLINE Floats splat(float value) { return value - Floats{}; }
LANNER_INLINE Ints splat(int32_t value) { return value - Ints{}; }
LANNER_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

template <class T>
LANNER_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

template <class T>
LANNER_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

// Makes GCC finish a value here. It otherwise reorders a long unrolled loop at will, gathering the
// prefetches into bursts and spilling the products.
template <class Vector>
LANNER_INLINE void pin(Vector& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#endif
}

// Combines the lanes as a tree: the first half with the second, and so on.
template <class Vector, class Combine>
LANNER_INLINE auto reduce(Vector v, Combine combine) {
  if constexpr (sizeof v == 64) {
    return reduce(combine(__builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7),
                          __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15)),
                  combine);
  } else if constexpr (sizeof v == 32) {
    return reduce(combine(__builtin_shufflevector(v, v, 0, 1, 2, 3),
                          __builtin_shufflevector(v, v, 4, 5, 6, 7)),
                  combine);
  } else {
    v = combine(v, __builtin_shufflevector(v, v, 2, 3, 0, 1));
    return +combine(v, __builtin_shufflevector(v, v, 1, 0, 3, 2))[0];
  }
}

template <class Vector>
LANNER_INLINE auto sum_lanes(Vector v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}

LANNER_INLINE float max_lane(Floats v) {
  return reduce(v, [](auto a, auto b) { return max(a, b); });
}

LANNER_INLINE Ints lane_indices() {
  constexpr int32_t kIndices[kMaxLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kIndices);
}

#if !defined(LANNER_ISA_AVX512) && !defined(LANNER_ISA_AVX2)
LANNER_INLINE Floats load_first(const float* from, int count) {
  return Floats{count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}

LANNER_INLINE void store_first(Floats value, float* to, int count) {
  LANNER_UNROLL for (int i = 0; i < kLanes - 1; ++i) {
    if (i < count) to[i] = value[i];
  }
}
#endif

struct ByteTable {
  uint8_t bytes[16];
};

}  // namespace lanner::cpu::LANNER_ISA

#ifdef LANNER_ISA_AVX512
#include "backends/cpu/kernels/simd_avx512.h"
#elif defined(LANNER_ISA_AVX2)
#include "backends/cpu/kernels/simd_avx2.h"
#elif defined(LANNER_ISA_NEON)
#include "backends/cpu/kernels/simd_neon.h"
#else
#include "backends/cpu/kernels/simd_portable.h"
#endif

namespace lanner::cpu::LANNER_ISA {

#ifdef LANNER_SUMS_IN_PAIRS
inline constexpr bool kWideDotDiffers = true;
#else
inline constexpr bool kWideDotDiffers = false;

template <bool Wide>
LANNER_INLINE Ints dot_total(Ints sum) {
  return sum;
}

LANNER_INLINE int32_t dot_constant(Ints terms) { return sum_lanes(terms); }
LANNER_INLINE Ints dot_shift(Ints sum, int bits) { return sum << bits; }
LANNER_INLINE Ints dot_factor(Ints factor) { return factor; }
LANNER_INLINE Ints dot_times(Ints sum, Ints factor) { return sum * factor; }
#endif

#ifndef LANNER_GATHERS
LANNER_INLINE Words gather(const uint32_t* table, const Words& pairs, int half) {
  const auto entry = [&](int lane) {
    return table[load<uint16_t>(reinterpret_cast<const std::byte*>(&pairs) + 4 * lane + 2 * half)];
  };
  return Words{entry(0), entry(1), entry(2), entry(3)};
}
#endif

// FP8 values, divided by this: their bits are read as the top of an f16's.
inline constexpr float kE4m3Factor = 256;

LANNER_INLINE Floats load_e4m3(const void* from) {
  using Halves [[gnu::vector_size(kLanes * 2)]] = uint16_t;
#ifdef LANNER_ISA_AVX512
  const auto wide = as<Halves>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#elif defined(LANNER_ISA_AVX2)
  const auto wide = as<Halves>(_mm_cvtepi8_epi16(_mm_loadu_si64(from)));
#else
  const auto wide = __builtin_convertvector(load_int8(from), Halves);
#endif
  const Halves bits = wide << 7 & 0xbf80;
  return load_f16(&bits);
}

// A row's last vector goes through the same code as the others, padded with zeros.
LANNER_INLINE Floats load_up_to(const float* from, int count) {
  return __builtin_expect(count >= kLanes, true) ? load(from) : load_first(from, count);
}

LANNER_INLINE void store_up_to(Floats value, float* to, int count) {
  __builtin_expect(count >= kLanes, true) ? store(value, to) : store_first(value, to, count);
}

}  // namespace lanner::cpu::LANNER_ISA
