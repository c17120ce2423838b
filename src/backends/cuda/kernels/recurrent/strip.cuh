#pragma once

#include "backends/cuda/kernels/device.cuh"

// The sums that recurrent ops keep in registers while they go through a prompt in chunks.

namespace lanner::cuda {

// The two ways to round a product's operands.
struct Bf16 {
  static LANNER_DEVICE uint32_t pair(float low, float high) { return to_bf16_pair(low, high); }
  static LANNER_DEVICE void mma(float* sum, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    cuda::mma(sum, a, b0, b1);
  }
};

struct F16 {
  static LANNER_DEVICE uint32_t pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static LANNER_DEVICE void mma(float* sum, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    mma_f16(sum, a, b0, b1);
  }
};

// A warp's 16 columns by `Width` rows or keys, as the sums of products.
template <class Number, int Width>
struct Strip {
  float sums[Width / 8][4] = {};

  // As the left operand of another product, for the 16 from step * 16.
  LANNER_DEVICE void round(int step, uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* two = sums[step * 2 + i / 2] + i % 2 * 2;
      a[i] = Number::pair(two[0], two[1]);
    }
  }

  // Adds a * (the 16 columns of `matrix` from step * 16)', from its row first_tile * 16 on.
  template <int Pitch>
  LANNER_DEVICE void add(const uint32_t (&a)[4], const uint16_t (*matrix)[Pitch], int step,
                         int first_tile = 0) {
#pragma unroll
    for (int tile = first_tile; tile < Width / 16; ++tile) {
      uint32_t b[4];
      load_matrices(b, shared_address(&matrix[tile * 16 + lane_id() / 16 * 8 + lane_id() % 8]
                                             [step * 16 + lane_id() / 8 % 2 * 8]));
      Number::mma(sums[2 * tile], a, b[0], b[1]);
      Number::mma(sums[2 * tile + 1], a, b[2], b[3]);
    }
  }

  // Adds a * (the 16 rows of `matrix` from step * 16).
  template <int Pitch>
  LANNER_DEVICE void add_rows(const uint32_t (&a)[4], const uint16_t (*matrix)[Pitch], int step) {
#pragma unroll
    for (int tile = 0; tile < Width / 16; ++tile) {
      uint32_t b[4];
      load_matrices_transposed(
          b, shared_address(&matrix[step * 16 + lane_id() % 16][tile * 16 + lane_id() / 16 * 8]));
      Number::mma(sums[2 * tile], a, b[0], b[1]);
      Number::mma(sums[2 * tile + 1], a, b[2], b[3]);
    }
  }

  // Calls visit(a sum, its place in the width, its column among the 16).
  template <class Visit>
  LANNER_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) {
      visit(sums[i / 4][i % 4], i / 4 * 8 + lane_id() % 4 * 2 + i % 2,
            lane_id() / 4 + i / 2 % 2 * 8);
    }
  }
};

}  // namespace lanner::cuda
