// A small matrix for each head. Decode is bound by the launch, and a prompt about equally by its
// inputs and outputs and by the tensor cores.
//
// For few rows, a warp keeps 16 rows of a head's matrix in registers, fetched before its inputs
// exist, and takes the inputs eight rows at a time. A sum does not mind the order of its columns,
// so each lane reads eight consecutive ones of both operands, straight from memory. For more rows,
// a block multiplies a tile of 128 by 128 through shared memory.
#include "backends/cuda/kernels/rows/groups.h"
#include "backends/cuda/kernels/values.cuh"
#include "base/sizes.h"

namespace lanner::cuda {
namespace {

constexpr int kWarps = 4, kBlockRows = 64;

struct Arguments {
  HeadProduct product;
  int rows;
};

enum class Source : uint8_t { Operand, AlignedFloats, Floats };

// Eight columns of a head, with zeros past its end.
template <Source From>
LANNER_DEVICE uint4 load_inputs(const HeadProduct& p, int row, int head, int column) {
  const int width = p.inputs;
  if constexpr (From == Source::Operand) {
    const uint16_t* at = element_of(p.in.operand, row, head * width + column);
    return column < width ? *reinterpret_cast<const uint4*>(at) : uint4{};
  }
  const float* in = row_of(p.in.floats, row) + head * width;
  float4 a = {}, b = {};
  if constexpr (From == Source::AlignedFloats) {
    const auto* at = reinterpret_cast<const float4*>(in + column);
    if (column < width) a = at[0], b = at[1];
  } else {
    const auto one = [&](int i) { return column + i < width ? in[column + i] : 0; };
    a = {one(0), one(1), one(2), one(3)}, b = {one(4), one(5), one(6), one(7)};
  }
  return to_bf16(a, b);
}

template <int Steps, Source From>
__global__ void __launch_bounds__(kWarps * 32)
    rows_kernel(const __grid_constant__ Arguments arguments, Stamp stamp) {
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
    const int own = min(first + lane_id() / 4, end - 1);
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      const uint4 x = load_inputs<From>(p, own, head, step * kHeadProductColumns + first_column);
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

constexpr int kMostSteps = kMaxHeadSize / kHeadProductColumns;

template <Source From>
auto rows_kernel_for(int inputs) {
  return 2 * inputs <= kMaxHeadSize ? rows_kernel<kMostSteps / 2, From>
                                    : rows_kernel<kMostSteps, From>;
}

constexpr int kTile = 128, kTileThreads = 256, kStages = 3;

// 64 columns, each row's pieces swizzled as an operand's are.
struct Stage {
  uint4 inputs[kTile][8], weights[kTile][8];
};

// The weights' rows are so ordered in each 32 that a lane gets the sums of eight neighbours.
LANNER_DEVICE void start_chunk(const Arguments& arguments, int chunk, Stage& stage) {
  const HeadProduct& p = arguments.product;
  const int head = blockIdx.y, piece = threadIdx.x % 8, column = chunk * 64 + piece * 8;
#pragma unroll
  for (int first = 0; first < kTile && column < p.inputs; first += kTileThreads / 8) {
    const int i = first + threadIdx.x / 8, place = piece ^ i % 8;
    const int row = min(static_cast<int>(blockIdx.z) * kTile + i, arguments.rows - 1);
    copy16_async(shared_address(&stage.inputs[i][place]),
                 element_of(p.in.operand, row, head * p.inputs + column));
    const int output = blockIdx.x * kTile + first + i % 8 / 2 * 8 + i % 32 / 8 * 2 + i % 2;
    const int64_t weights_row = int64_t{head} * p.outputs + min(output, p.outputs - 1);
    copy16_async(shared_address(&stage.weights[i][place]),
                 p.weights + weights_row * p.inputs + column);
  }
  commit_copies();
}

// A warp has 64 rows by 32 outputs.
__global__ void __launch_bounds__(kTileThreads, 2)
    tiles_kernel(const __grid_constant__ Arguments arguments, Stamp stamp) {
  extern __shared__ Stage ring[];
  const HeadProduct& p = arguments.product;
  const int lane = lane_id(), first_row = warp_id() / 4 * 64, first_output = warp_id() % 4 * 32;
  begin_kernel(stamp);
#pragma unroll 1
  for (int chunk = 0; chunk < kStages - 1; ++chunk) start_chunk(arguments, chunk, ring[chunk]);
  float sums[4][4][4] = {};
#pragma unroll 1
  for (int chunk = 0; chunk * 64 < p.inputs; ++chunk) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    start_chunk(arguments, chunk + kStages - 1, ring[(chunk + kStages - 1) % kStages]);
    const Stage& stage = ring[chunk % kStages];
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t a[4], b[2][4];
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const uint4* row = stage.weights[first_output + n * 16 + lane / 16 * 8 + lane % 8];
        load_matrices(b[n], shared_address(row + ((step * 2 + lane / 8 % 2) ^ lane % 8)));
      }
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const uint4* row = stage.inputs[first_row + m * 16 + lane % 16];
        load_matrices(a, shared_address(row + ((step * 2 + lane / 16) ^ lane % 8)));
#pragma unroll
        for (int n = 0; n < 4; ++n)
          mma(sums[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  }

  const int output = blockIdx.x * kTile + first_output + lane % 4 * 8;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = blockIdx.z * kTile + first_row + i * 8 + lane / 4, at = i % 2 * 2;
    if (row >= arguments.rows || output >= p.outputs) break;
    const auto& y = sums[i / 2];
    store_eight(p.out, row, blockIdx.y * p.outputs + output,
                {y[0][at], y[0][at + 1], y[1][at], y[1][at + 1]},
                {y[2][at], y[2][at + 1], y[3][at], y[3][at + 1]});
  }
}

Work work_of(const HeadProduct& p, int rows) {
  const double weights = 1.0 * p.heads * p.inputs * p.outputs;
  return {"product by head", 2 * weights + 2.0 * rows * p.heads * (p.inputs + p.outputs),
          2 * weights * rows};
}

}  // namespace

void launch_head_rows(Queue& queue, const HeadProduct& p, int rows) {
  const bool aligned = p.inputs % 8 == 0 && reinterpret_cast<uintptr_t>(p.in.floats.data) % 16 == 0;
  queue.launch(
      p.in.operand.data ? rows_kernel_for<Source::Operand>(p.inputs)
      : aligned         ? rows_kernel_for<Source::AlignedFloats>(p.inputs)
                        : rows_kernel<kMostSteps, Source::Floats>,
      {dim3(ceil_div(p.outputs, 16 * kWarps), p.heads, ceil_div(rows, kBlockRows)), kWarps * 32},
      Arguments{p, rows}, work_of(p, rows));
}

void launch_head_tiles(Queue& queue, const HeadProduct& p, int rows) {
  queue.launch(tiles_kernel,
               {dim3(ceil_div(p.outputs, kTile), p.heads, ceil_div(rows, kTile)), kTileThreads,
                kStages * sizeof(Stage)},
               Arguments{p, rows}, work_of(p, rows));
}

}  // namespace lanner::cuda
