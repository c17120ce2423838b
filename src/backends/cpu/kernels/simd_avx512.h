#pragma once

#include <immintrin.h>

// AVX-512 with VNNI; see simd.h.

namespace lanner::cpu::avx512 {

inline constexpr int kWideZero = 128;

LANNER_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

LANNER_INLINE __mmask16 first_lanes(int count) {
  return _mm512_cmplt_epi32_mask(as<__m512i>(lane_indices()), _mm512_set1_epi32(count));
}

LANNER_INLINE Floats load_first(const float* from, int count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}

LANNER_INLINE void store_first(Floats value, float* to, int count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), value);
}

LANNER_INLINE Floats load_f16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

LANNER_INLINE void store_f16(Floats value, void* to) {
  store(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT), to);
}

LANNER_INLINE Ints load_int8(const void* from) {
  return as<Ints>(_mm512_cvtepi8_epi32(load<__m128i>(from)));
}

LANNER_INLINE void store_int8(Ints value, void* to) {
  store(_mm512_cvtepi32_epi8(as<__m512i>(value)), to);
}

LANNER_INLINE Words load_uint16(const void* from) {
  return as<Words>(_mm512_cvtepu16_epi32(load<__m256i>(from)));
}

LANNER_INLINE Words look_up(const ByteTable& table, Words codes) {
  return as<Words>(
      _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(&table)), as<__m512i>(codes)));
}

#define LANNER_GATHERS

LANNER_INLINE Words gather(const uint32_t* table, const Words& pairs, int half) {
  return as<Words>(_mm512_mask_i32gather_epi32(__m512i{}, 0xffff,
                                               as<__m512i>(pairs >> 16 * half & 0xffff), table, 4));
}

template <bool Wide>
LANNER_INLINE Ints dot_add(Ints sum, Words w, Ints x) {
  return as<Ints>(_mm512_dpbusd_epi32(as<__m512i>(sum), as<__m512i>(w), as<__m512i>(x)));
}

// Adds the products of each lane's two bf16 values. Only some processors have it.
LANNER_INLINE Floats dot_add_bf16(Floats sum, Words w, Ints x) {
  return _mm512_dpbf16_ps(sum, as<__m512bh>(w), as<__m512bh>(x));
}

// Rounds in one instruction, on those same processors.
LANNER_INLINE void store_for_dot_bf16(Floats value, void* to) {
  store(_mm512_cvtneps_pbh(value), to);
}

}  // namespace lanner::cpu::avx512
