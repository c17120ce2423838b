// Element-wise work and norms. Each reads its inputs once and is bound by memory, or for few rows
// by its launch, so one kernel does all that lies between two products and writes the next operand.

#include <algorithm>

#include "backends/cuda/kernels/layout.h"
#include "backends/cuda/kernels/routing.cuh"
#include "backends/cuda/kernels/rows.h"

namespace lanner::cuda {
namespace {

LANNER_DEVICE float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}
LANNER_DEVICE float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}
LANNER_DEVICE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
LANNER_DEVICE float squares_of(float4 a) {
  return fmaf(a.x, a.x, a.y * a.y) + fmaf(a.z, a.z, a.w * a.w);
}

// Zeros past the width. A slice may start at any column, and so be unaligned.
LANNER_DEVICE float4 load4(const float* row, int column, int width) {
  const float* at = row + column;
  if (column + 4 <= width && reinterpret_cast<uintptr_t>(at) % 16 == 0) {
    return *reinterpret_cast<const float4*>(at);
  }
  return {column < width ? at[0] : 0, column + 1 < width ? at[1] : 0,
          column + 2 < width ? at[2] : 0, column + 3 < width ? at[3] : 0};
}

LANNER_DEVICE float4 gain4(const RmsNorm& norm, int column) {
  return norm.gain ? *reinterpret_cast<const float4*>(norm.gain + column) : float4{1, 1, 1, 1};
}

// `weights` is null for a plain sum.
LANNER_DEVICE float4 sum_terms(const RowMap& p, const float* row, int column, int width,
                               const float* weights) {
  if (p.terms == 1 && !weights) return load4(row, column, width);
  float4 sum = {};
  if (column >= width) return sum;
#pragma unroll 8
  for (int i = 0; i < p.terms; ++i) {  // a product's own scratch, whose rows are aligned and padded
    const float4 term = *reinterpret_cast<const float4*>(row + i * p.term_stride + column);
    sum = sum + term * (weights ? weights[i] : 1);
  }
  return {sum.x, column + 1 < width ? sum.y : 0, column + 2 < width ? sum.z : 0,
          column + 3 < width ? sum.w : 0};
}

LANNER_DEVICE float4 activated(const RowMap& p, const float* in, int row, int column,
                               const float* weights) {
  float4 x, up;
  if (p.gated) {
    const float4 a = sum_terms(p, in, 2 * column, 2 * p.width, nullptr);
    const float4 b = sum_terms(p, in, 2 * column + 4, 2 * p.width, nullptr);
    x = {a.x, a.z, b.x, b.z}, up = {a.y, a.w, b.y, b.w};
  } else {
    x = sum_terms(p, in, column, p.width, weights);
    if (!p.up.data) {
      if (p.curve.kind == Curve::Kind::None) return x;
      return {activate(p.curve, x.x), activate(p.curve, x.y), activate(p.curve, x.z),
              activate(p.curve, x.w)};
    }
    up = load4(row_of(p.up, row), column, p.width);
  }
  return {gate(p.curve, x.x, up.x), gate(p.curve, x.y, up.y), gate(p.curve, x.z, up.z),
          gate(p.curve, x.w, up.w)};
}

LANNER_DEVICE void store_operand(const Operand& operand, int row, int column, float4 y) {
  *reinterpret_cast<uint2*>(element_of(operand, row, column)) = {to_bf16_pair(y.x, y.y),
                                                                 to_bf16_pair(y.z, y.w)};
}

__global__ void __launch_bounds__(1024) row_map_kernel(const RowMap p, Stamp stamp) {
  extern __shared__ float4 kept[];  // between a norm's two passes; a thread reads back only its own
  __shared__ float partial[2][32], expert_weights[kMaxChosenExperts];
  let_next_kernel_start();
  const int row = blockIdx.x, padded = round_up(p.width, kChunkColumns);
  const int first = (blockIdx.y * blockDim.x + threadIdx.x) * 4,
            stride = gridDim.y * blockDim.x * 4;
  const float* in = row_of(p.in, p.picks ? p.picks[row].row : row);
  const Operand& operand = p.out.operand;
  if (first < padded) {
    if (p.norm.gain) prefetch_to_l2(p.norm.gain + first);
    if (operand.norm.gain) prefetch_to_l2(operand.norm.gain + first);
  }
  // The experts' products start no kernel before the router's logits are complete.
  const float* weights = p.routing.experts ? expert_weights : nullptr;
  if (weights) {
    if (threadIdx.x < 32) expert_weights[threadIdx.x] = expert_weight(p.routing, row);
    __syncthreads();
  }
  wait_for_inputs(stamp);

  const auto residual_at = [&](int column) {
    return p.residual.data ? load4(row_of(p.residual, row), column, p.width) : float4{};
  };
  // With few rows a thread has one turn, and the time goes in waiting for one load after another.
  float4 residual = {}, gain = {}, operand_gain = {};
  if (first < padded) {
    residual = residual_at(first), gain = gain4(p.norm, first);
    operand_gain = gain4(operand.norm, first);
  }

  float factor = 1;
  if (p.norm.on) {
    float squares = 0;
    for (int column = first; column < padded; column += stride) {
      squares += squares_of(kept[column / 4] = activated(p, in, row, column, weights));
    }
    factor = rms_factor(block_sum(squares, partial[0]), p.width, p.norm.epsilon);
  }
  float squares = 0;
  for (int column = first; column < padded; column += stride) {
    if (column != first) residual = residual_at(column), gain = gain4(p.norm, column);
    float4 y =
        p.norm.on ? kept[column / 4] * factor * gain : activated(p, in, row, column, weights);
    y = (y + residual) * p.scale;
    if (p.out.floats.data && column < p.width) {  // whole buffers are padded to four columns
      *reinterpret_cast<float4*>(row_of(p.out.floats, row) + column) = y;
    }
    if (operand.norm.on) {
      squares += squares_of(kept[column / 4] = y);
    } else if (operand.data) {
      store_operand(operand, row, column, y);
    }
  }
  if (!operand.norm.on) return;
  factor = rms_factor(block_sum(squares, partial[1]), p.width, operand.norm.epsilon);
  for (int column = first; column < padded; column += stride) {
    if (column != first) operand_gain = gain4(operand.norm, column);
    store_operand(operand, row, column, kept[column / 4] * factor * operand_gain);
  }
}

__global__ void group_norm_kernel(const GroupNorm p, Stamp stamp) {
  __shared__ float partial[2][32];
  begin_kernel(stamp);
  const float* in = row_of(p.in, blockIdx.x) + blockIdx.y * p.group;
  float* out = row_of(p.out, blockIdx.x) + blockIdx.y * p.group;
  float mean = 0, squares = 0;
  if (p.centered) {
    for (int i = threadIdx.x; i < p.group; i += blockDim.x) mean += in[i];
    mean = block_sum(mean, partial[0]) / static_cast<float>(p.group);
  }
  for (int i = threadIdx.x; i < p.group; i += blockDim.x) {
    squares = fmaf(in[i] - mean, in[i] - mean, squares);
  }
  const float factor = rms_factor(block_sum(squares, partial[1]), p.group, p.epsilon);
  for (int i = threadIdx.x; i < p.group; i += blockDim.x) {
    out[i] = fmaf((in[i] - mean) * factor, p.gain ? p.gain[i] : 1, p.bias ? p.bias[i] : 0);
  }
}

}  // namespace

void launch_row_map(Queue& queue, const RowMap& map, int rows, const char* name) {
  const int padded = round_up(map.width, kChunkColumns);
  const bool whole_row = map.norm.on || map.out.operand.norm.on;
  // Many small blocks move more bytes; one large block answers sooner.
  const bool few = queue.deterministic() || rows <= 2 * queue.card().multiprocessors;
  const int threads = std::min(round_up(padded / 4, 32), whole_row && few ? 1024 : 256);
  const int floats = map.terms * (1 + map.gated) + (map.up.data != nullptr) +
                     (map.residual.data != nullptr) + (map.out.floats.data != nullptr);
  queue.launch(row_map_kernel,
               {dim3(rows, whole_row ? 1 : ceil_div(padded / 4, threads)), threads,
                whole_row ? padded * 4 : 0},
               map, {name, (4.0 * floats + (map.out.operand.data ? 2 : 0)) * rows * map.width});
}

void launch_group_norm(Queue& queue, const GroupNorm& norm, int rows, int groups) {
  const int threads = std::min(round_up(ceil_div(norm.group, 4), 32), 512);
  queue.launch(group_norm_kernel, {dim3(rows, groups), threads}, norm,
               {"norm", 8.0 * rows * groups * norm.group});
}

}  // namespace lanner::cuda
