#pragma once

#include <immintrin.h>

// AVX2 with FMA and F16C, and with or without AVX-VNNI; see simd.h.

namespace lanner::cpu::LANNER_ISA {

LANNER_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

LANNER_INLINE Floats load_first(const float* from, int count) {
  return _mm256_maskload_ps(from, as<__m256i>(lane_indices() < count));
}

LANNER_INLINE void store_first(Floats value, float* to, int count) {
  _mm256_maskstore_ps(to, as<__m256i>(lane_indices() < count), value);
}

LANNER_INLINE Floats load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

LANNER_INLINE void store_f16(Floats value, void* to) {
  store(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT), to);
}

LANNER_INLINE Ints load_int8(const void* from) {
  return as<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}

LANNER_INLINE void store_int8(Ints value, void* to) {
  const auto wide = as<__m256i>(value);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}

LANNER_INLINE Words load_uint16(const void* from) {
  return as<Words>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}

LANNER_INLINE Words look_up(const ByteTable& table, Words codes) {
  return as<Words>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(&table)), as<__m256i>(codes)));
}

#define LANNER_GATHERS

// The processors' own gathers are slower than this on AMD's, and on Intel's that have been patched.
// Each load is placed so that its entry falls in the right lane.
LANNER_INLINE Words gather(const uint32_t* table, const Words& pairs, int half) {
  const auto around = [&](int lane) __attribute__((always_inline)) {
    const auto* index = reinterpret_cast<const std::byte*>(&pairs) + 4 * lane + 2 * half;
    return table + load<uint16_t>(index) - lane % 4;
  };
  const auto four = [&](int first) __attribute__((always_inline)) {
    __m128i found = _mm_loadu_si32(around(first));
    found = _mm_blend_epi32(found, load<__m128i>(around(first + 1)), 2);
    found = _mm_blend_epi32(found, load<__m128i>(around(first + 2)), 4);
    return _mm_blend_epi32(found, load<__m128i>(around(first + 3)), 8);
  };
  return as<Words>(_mm256_set_m128i(four(4), four(0)));
}

#ifdef __AVXVNNI__

inline constexpr int kWideZero = 128;

template <bool Wide>
LANNER_INLINE Ints dot_add(Ints sum, Words w, Ints x) {
  return as<Ints>(_mm256_dpbusd_avx_epi32(as<__m256i>(sum), as<__m256i>(w), as<__m256i>(x)));
}

#else

// Narrow dot products stay in pairs of 16-bit sums until the end of a group, which halves their
// multiplications. Those sums may wrap on the way.
#define LANNER_SUMS_IN_PAIRS
inline constexpr int kWideZero = 0;

LANNER_INLINE Ints add_pairs(__m256i pairs) {
  return as<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

template <bool Wide>
LANNER_INLINE Ints dot_add(Ints sum, Words w, Ints x) {
  const auto weights = as<__m256i>(w), inputs = as<__m256i>(x);
  if constexpr (Wide) {
    // Moving the sign to the input keeps each pair's sum from saturating.
    sum += add_pairs(
        _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights)));
  } else {
    sum = as<Ints>(_mm256_add_epi16(as<__m256i>(sum), _mm256_maddubs_epi16(weights, inputs)));
  }
  // GCC would otherwise do all of a group's products first, and spill them.
  asm("" : "+x"(sum));
  return sum;
}

template <bool Wide>
LANNER_INLINE Ints dot_total(Ints sum) {
  return Wide ? sum : add_pairs(as<__m256i>(sum));
}

LANNER_INLINE int32_t dot_constant(Ints terms) {
  const int32_t both = sum_lanes(terms << Ints{0, 0, 16, 16, 0, 0, 16, 16});
  return both + ((both & 0x8000) << 1);  // a negative low half borrowed from the high one
}

LANNER_INLINE Ints dot_shift(Ints sum, int bits) {
  return as<Ints>(_mm256_slli_epi16(as<__m256i>(sum), bits));
}

LANNER_INLINE Ints dot_factor(Ints factor) { return factor | factor << 16; }

LANNER_INLINE Ints dot_times(Ints sum, Ints factor) {
  return as<Ints>(_mm256_mullo_epi16(as<__m256i>(sum), as<__m256i>(factor)));
}

#endif

}  // namespace lanner::cpu::LANNER_ISA
