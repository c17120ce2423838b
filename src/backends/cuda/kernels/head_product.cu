// A small matrix for each head. Decode is bound by the launch, and a prompt by reading its inputs.
//
// A warp keeps 16 rows of a head's matrix in registers, fetched before its inputs exist, and takes
// the inputs eight rows at a time. A sum does not mind the order of its columns, so each lane reads
// eight consecutive ones of both operands, straight from memory.
#include "backends/cuda/kernels/groups.h"
#include "backends/cuda/kernels/values.cuh"
#include "base/sizes.h"

namespace lanner::cuda {
namespace {

constexpr int kWarps = 4, kBlockRows = 64;

struct Arguments {
  HeadProduct product;
  int rows;
};

// Zeros past `width`.
template <bool Aligned>
LANNER_DEVICE uint4 load_inputs(const float* in, int column, int width) {
  float4 a = {}, b = {};
  if constexpr (Aligned) {
    const auto* at = reinterpret_cast<const float4*>(in + column);
    if (column < width) a = at[0], b = at[1];
  } else {
    const auto one = [&](int i) { return column + i < width ? in[column + i] : 0; };
    a = {one(0), one(1), one(2), one(3)}, b = {one(4), one(5), one(6), one(7)};
  }
  return {to_bf16_pair(a.x, a.y), to_bf16_pair(a.z, a.w), to_bf16_pair(b.x, b.y),
          to_bf16_pair(b.z, b.w)};
}

template <int Steps, bool Aligned>
__global__ void __launch_bounds__(kWarps * 32)
    head_product_kernel(const __grid_constant__ Arguments arguments, Stamp stamp) {
  const HeadProduct& p = arguments.product;
  let_next_kernel_start();
  const int head = blockIdx.y, output = (blockIdx.x * kWarps + warp_id()) * 16 + lane_id() / 4;
  const int first_column = lane_id() % 4 * 8, pitch = round_up(p.inputs, kHeadProductColumns);
  uint4 weights[2][Steps];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t row = int64_t{head} * p.outputs + min(output + half * 8, p.outputs - 1);
    const auto* from = reinterpret_cast<const uint4*>(p.weights + row * pitch + first_column);
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      weights[half][step] =
          step * kHeadProductColumns < pitch ? load_once(from + step * 4) : uint4{};
    }
  }
  wait_for_inputs(stamp);

  const int end = min(static_cast<int>(blockIdx.z + 1) * kBlockRows, arguments.rows);
#pragma unroll 1
  for (int first = blockIdx.z * kBlockRows; first < end; first += 8) {
    const float* in = row_of(p.in, min(first + lane_id() / 4, end - 1)) + head * p.inputs;
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      const uint4 x = load_inputs<Aligned>(in, step * kHeadProductColumns + first_column, p.inputs);
      const uint4 low = weights[0][step], high = weights[1][step];
      mma(sums[0], {low.x, high.x, low.y, high.y}, x.x, x.y);
      mma(sums[1], {low.z, high.z, low.w, high.w}, x.z, x.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first + lane_id() % 4 * 2 + i % 2, column = output + i / 2 * 8;
      if (row >= end || column >= p.outputs) continue;
      store_element(p.out, row, head * p.outputs + column, sums[0][i] + sums[1][i]);
    }
  }
}

}  // namespace

void launch_head_product(Queue& queue, const HeadProduct& p, int rows) {
  constexpr int kMostSteps = kMaxHeadSize / kHeadProductColumns;
  const bool aligned = p.inputs % 8 == 0 && reinterpret_cast<uintptr_t>(p.in.data) % 16 == 0;
  const double weights = 1.0 * p.heads * p.inputs * p.outputs;
  queue.launch(
      !aligned                       ? head_product_kernel<kMostSteps, false>
      : 2 * p.inputs <= kMaxHeadSize ? head_product_kernel<kMostSteps / 2, true>
                                     : head_product_kernel<kMostSteps, true>,
      {dim3(ceil_div(p.outputs, 16 * kWarps), p.heads, ceil_div(rows, kBlockRows)), kWarps * 32},
      Arguments{p, rows}, {"product by head", 2 * weights, 2 * weights * rows});
}

}  // namespace lanner::cuda
