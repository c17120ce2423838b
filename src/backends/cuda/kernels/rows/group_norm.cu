// Layer norms, and norms of parts of a row. Bound by memory, or for few rows by the launch. Only
// the op's shape chooses the kernel, so a row's bits do not depend on the others.

#include <algorithm>

#include "backends/cuda/kernels/rows/rows.h"
#include "backends/cuda/kernels/values.cuh"

namespace lanner::cuda {
namespace {

__global__ void group_norm_kernel(const GroupNorm p, Stamp stamp) {
  __shared__ float partial[2][32];
  begin_kernel(stamp);
  const float* in = row_of(p.in, blockIdx.x) + blockIdx.y * p.group;
  const int first = blockIdx.y * p.group, first_gain = p.own_gains ? first : 0;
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
    const float gain = p.gain ? p.gain[first_gain + i] : 1;
    store_element(p.out, blockIdx.x, first + i,
                  fmaf((in[i] - mean) * factor, gain, p.bias ? p.bias[i] : 0));
  }
}

// The same for groups as small as a head: a warp to each, in registers.
constexpr int kSmallGroup = 256, kGroupWarps = 8;

__global__ void __launch_bounds__(kGroupWarps * 32)
    small_group_norm_kernel(const GroupNorm p, Stamp stamp) {
  constexpr int kEach = kSmallGroup / 32;
  let_next_kernel_start();
  const int group = blockIdx.y * kGroupWarps + warp_id();
  const auto for_each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (const int at = i * 32 + lane_id(); at < p.group) visit(i, at);
    }
  };
  const int first_gain = p.own_gains ? min(group, p.groups - 1) * p.group : 0;
  float x[kEach], gain[kEach], bias[kEach], mean = 0, squares = 0;
  for_each([&](int i, int at) {
    gain[i] = p.gain ? p.gain[first_gain + at] : 1, bias[i] = p.bias ? p.bias[at] : 0;
  });
  wait_for_inputs(stamp);
  if (group >= p.groups) return;
  for_each([&](int i, int at) { x[i] = row_of(p.in, blockIdx.x)[group * p.group + at]; });
  if (p.centered) {
    for_each([&](int i, int) { mean += x[i]; });
    mean = warp_sum(mean) / static_cast<float>(p.group);
  }
  for_each([&](int i, int) { squares = fmaf(x[i] - mean, x[i] - mean, squares); });
  const float factor = rms_factor(warp_sum(squares), p.group, p.epsilon);
  for_each([&](int i, int at) {
    store_element(p.out, blockIdx.x, group * p.group + at,
                  fmaf((x[i] - mean) * factor, gain[i], bias[i]));
  });
}

// The usual larger group: a thread holds eight neighbouring columns.
__global__ void __launch_bounds__(1024) held_group_norm_kernel(const GroupNorm p, Stamp stamp) {
  __shared__ float partial[2][32];
  let_next_kernel_start();
  const bool exists = threadIdx.x * 8 < p.group;
  const int at = exists ? threadIdx.x * 8 : 0, column = blockIdx.y * p.group + at;
  const auto load = [](const float* from, int first, float absent, float (&to)[8]) {
    const auto* fours = reinterpret_cast<const float4*>(from + first);
    const float4 none = {absent, absent, absent, absent};
    const float4 a = from ? fours[0] : none, b = from ? fours[1] : none;
    to[0] = a.x, to[1] = a.y, to[2] = a.z, to[3] = a.w;
    to[4] = b.x, to[5] = b.y, to[6] = b.z, to[7] = b.w;
  };
  const auto store = [&](const Target& out, const float (&y)[8]) {
    if (!exists) return;
    store_eight(out, blockIdx.x, column, {y[0], y[1], y[2], y[3]}, {y[4], y[5], y[6], y[7]});
  };
  float x[8], gain[8], bias[8], mean = 0, squares = 0;
  load(p.gain, p.own_gains ? column : at, 1, gain);
  load(p.bias, at, 0, bias);
  wait_for_inputs(stamp);
  if (const Repetition& source = p.source; source.copies) {
    const float gate = source.gates.data ? row_of(source.gates, blockIdx.x)[blockIdx.y] : 1;
    float residual[8];
    load(row_of(source.in, blockIdx.x), at, 0, x);
    load(row_of(source.residual, blockIdx.x), column, 0, residual);
    const float share = activate(source.curve, gate);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = fmaf(x[i] * source.scale, share, residual[i]);
    store({source.out}, x);
  } else {
    load(row_of(p.in, blockIdx.x), column, 0, x);
  }
  if (p.centered) {
#pragma unroll
    for (const float y : x) mean += y;
    mean = block_sum(exists ? mean : 0, partial[0]) / static_cast<float>(p.group);
  }
#pragma unroll
  for (const float y : x) squares = fmaf(y - mean, y - mean, squares);
  const float factor = rms_factor(block_sum(exists ? squares : 0, partial[1]), p.group, p.epsilon);
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = fmaf((x[i] - mean) * factor, gain[i], bias[i]);
  store(p.out, x);
}

}  // namespace

void launch_group_norm(Queue& queue, const GroupNorm& norm, int rows) {
  const Work work{"norm", 8.0 * rows * norm.groups * norm.group};
  if (norm.group <= kSmallGroup) {
    return queue.launch(small_group_norm_kernel,
                        {dim3(rows, ceil_div(norm.groups, kGroupWarps)), kGroupWarps * 32}, norm,
                        work);
  }
  const bool aligned = reinterpret_cast<uintptr_t>(norm.in.data) % 16 == 0;
  if (aligned && can_hold_group(norm.group)) {
    return queue.launch(held_group_norm_kernel,
                        {dim3(rows, norm.groups), round_up(norm.group / 8, 32)}, norm, work);
  }
  const int threads = std::min(round_up(ceil_div(norm.group, 4), 32), 512);
  queue.launch(group_norm_kernel, {dim3(rows, norm.groups), threads}, norm, work);
}

}  // namespace lanner::cuda
