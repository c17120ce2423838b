#pragma once

#include "backends/cuda/kernels/device.cuh"

// Int8 tensor-core instructions whose exact sums come out as floats, with no conversion.

namespace lanner::cuda {

// Floats around this one count in ones, so adding an integer to its bits adds it to its value.
inline constexpr float kDotBias = 0x1.8p23F;
inline constexpr uint32_t kDotBiasBits = 0x4b400000;

// dots[16 x 8] = kDotBias + a[16 x 32] * b[32 x 8], placed as in mma(). Each word has four columns.
LANNER_DEVICE void biased_dots(float (&dots)[4], const uint32_t (&first)[2],
                               const uint32_t (&second)[2], uint32_t b0, uint32_t b1) {
  uint32_t bits[4];
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%10,%10,%10,%10};"
      : "=r"(bits[0]), "=r"(bits[1]), "=r"(bits[2]), "=r"(bits[3])
      : "r"(first[0]), "r"(first[1]), "r"(second[0]), "r"(second[1]), "r"(b0), "r"(b1),
        "r"(kDotBiasBits));
#pragma unroll
  for (int i = 0; i < 4; ++i) dots[i] = __uint_as_float(bits[i]);
}

// The same for 16 columns.
LANNER_DEVICE void biased_dots(float (&dots)[4], const uint32_t (&a)[2], uint32_t b) {
  uint32_t bits[4];
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
      "{%7,%7,%7,%7};"
      : "=r"(bits[0]), "=r"(bits[1]), "=r"(bits[2]), "=r"(bits[3])
      : "r"(a[0]), "r"(a[1]), "r"(b), "r"(kDotBiasBits));
#pragma unroll
  for (int i = 0; i < 4; ++i) dots[i] = __uint_as_float(bits[i]);
}

}  // namespace lanner::cuda
