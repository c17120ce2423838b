#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/kernels/values.cuh"
#include "quant/e4m3.h"

// Writes an operand in its E4M3 form; see Operand.

namespace lanner::cuda {

// Of a block of columns whose largest magnitude is given.
struct E4m3Scale {
  float scale, inverse;

  LANNER_DEVICE explicit E4m3Scale(float largest)
      : scale(fmaxf(largest, 0x1p-60F) / kLargestE4m3), inverse(1 / scale) {}

  LANNER_DEVICE uint32_t round(float low, float high) const {
    return __nv_cvt_float2_to_fp8x2({low * inverse, high * inverse}, __NV_SATFINITE, __NV_E4M3);
  }
};

// Byte `at` of a row's 128 for one block of columns, before the swizzle.
LANNER_DEVICE uint8_t* e4m3_byte(const Operand& operand, int row, int block, int at) {
  return reinterpret_cast<uint8_t*>(operand.data) +
         (int64_t{block} * operand.pitch + row) * kE4m3Columns + (at ^ (row & 7) * 16);
}

// Four lanes round a block of one row's columns, as a product leaves them: lane t has columns
// 8i + 2t and the next, which pair(i) gives. The whole warp must call this.
template <class Pair>
LANNER_DEVICE void store_e4m3_pairs(const Operand& out, int row, int block, bool is_live,
                                    Pair pair) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) largest = fmaxf(largest, fmaxf(fabsf(pair(i).x), fabsf(pair(i).y)));
  const E4m3Scale scale(warp_max<4>(largest));
  if (!is_live) return;
  const auto word = [&](int i) {
    const float2 low = pair(2 * i), high = pair(2 * i + 1);
    return scale.round(low.x, low.y) | scale.round(high.x, high.y) << 16;
  };
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    *reinterpret_cast<uint4*>(e4m3_byte(out, row, block, (i + lane_id() % 4) * 16)) = {
        word(i), word(i + 1), word(i + 2), word(i + 3)};
  }
  if (lane_id() % 4 == 0) out.scales[int64_t{block} * out.pitch + row] = scale.scale;
}

// A warp rounds a block of one row's columns, of which each lane has four in order.
class E4m3Block {
 public:
  LANNER_DEVICE explicit E4m3Block(float4 y) {
    const float own = fmaxf(fmaxf(fabsf(y.x), fabsf(y.y)), fmaxf(fabsf(y.z), fabsf(y.w)));
    const E4m3Scale scale(__uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(own))));
    const uint32_t four = scale.round(y.x, y.y) | scale.round(y.z, y.w) << 16;
    // Pairs that are 8 columns apart become neighbours.
    word_ = __byte_perm(four, __shfl_xor_sync(kAllLanes, four, 2), lane_id() & 2 ? 0x3276 : 0x5410);
    scale_ = scale.scale;
  }

  LANNER_DEVICE void store(const Operand& operand, int row, int block) const {
    store_codes(operand, row, block);
    if (lane_id() == 0) store_scale(operand, row, block);
  }
  LANNER_DEVICE void store_codes(const Operand& operand, int row, int block) const {
    const int lane = lane_id(), piece = lane / 16 * 4 + lane % 2 * 2 + lane / 2 % 2;
    *reinterpret_cast<uint32_t*>(e4m3_byte(operand, row, block, piece * 16 + lane / 4 % 4 * 4)) =
        word_;
  }
  LANNER_DEVICE void store_scale(const Operand& operand, int row, int block) const {
    operand.scales[int64_t{block} * operand.pitch + row] = scale_;
  }

 private:
  uint32_t word_;
  float scale_;
};

}  // namespace lanner::cuda
