#pragma once

#include <arm_neon.h>

// Arm NEON with the dot-product extension; see simd.h.

namespace lanner::cpu::neon {

inline constexpr int kWideZero = 0;

LANNER_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

LANNER_INLINE Floats load_f16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
LANNER_INLINE void store_f16(Floats value, void* to) { store(vcvt_f16_f32(value), to); }

LANNER_INLINE Ints load_int8(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}

LANNER_INLINE void store_int8(Ints value, void* to) {
  const int16x4_t shorts = vmovn_s32(value);
  store(vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0), to);
}

LANNER_INLINE Words load_uint16(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }

LANNER_INLINE Words look_up(const ByteTable& table, Words codes) {
  return as<Words>(vqtbl1q_u8(load<uint8x16_t>(&table), as<uint8x16_t>(codes)));
}

template <bool Wide>
LANNER_INLINE Ints dot_add(Ints sum, Words w, Ints x) {
  return vdotq_s32(sum, as<int8x16_t>(w), as<int8x16_t>(x));
}

}  // namespace lanner::cpu::neon
