// Small work on the groups of a row. Each reads its inputs once, and is bound by that or by its
// launch.
#include "backends/cuda/kernels/rows/groups.h"
#include "backends/cuda/kernels/values.cuh"
#include "base/sizes.h"

namespace lanner::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void sum_across_kernel(const GroupSum p, Stamp stamp) {
  begin_kernel(stamp);
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= p.group) return;
  const float* in = row_of(p.in, blockIdx.x) + column;
  float sum = 0;
#pragma unroll 4
  for (int i = 0; i < p.groups; ++i) sum += in[i * p.group];
  store_element(p.out, blockIdx.x, column, sum);
}

__global__ void sum_within_kernel(const GroupSum p, Stamp stamp) {
  __shared__ float partial[32];
  begin_kernel(stamp);
  const float* in = row_of(p.in, blockIdx.x) + blockIdx.y * p.group;
  float sum = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < p.group; i += kThreads) sum += in[i];
  sum = block_sum(sum, partial);
  if (threadIdx.x == 0) store_element(p.out, blockIdx.x, blockIdx.y, sum);
}

__global__ void repeat_kernel(const Repetition p, Stamp stamp) {
  constexpr int kAtOnce = 4;
  begin_kernel(stamp);
  const int row = blockIdx.x, column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= p.width) return;
  const float x = row_of(p.in, row)[column] * p.scale;
  for (int first = 0; first < p.copies; first += kAtOnce) {
    float gates[kAtOnce], residuals[kAtOnce];  // loaded before any store, so that the loads overlap
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int copy = min(first + i, p.copies - 1);
      gates[i] = p.gates.data ? row_of(p.gates, row)[copy] : 1;
      residuals[i] = p.residual.data ? row_of(p.residual, row)[copy * p.width + column] : 0;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= p.copies) break;
      row_of(p.out, row)[(first + i) * p.width + column] =
          fmaf(x, activate(p.curve, gates[i]), residuals[i]);
    }
  }
}

// A warp takes a row, and each of its lanes a group.
__global__ void rank_kernel(const GroupRanking p, Stamp stamp) {
  __shared__ float ranks[kMaxExperts];
  begin_kernel(stamp);
  const int lane = lane_id(), size = p.experts / p.groups;
#pragma unroll 8
  for (int i = lane; i < p.experts; i += 32) {
    ranks[i] = fmaxf(row_of(p.logits, blockIdx.x)[i] + (p.biases ? p.biases[i] : 0), -kInfinity);
  }
  __syncwarp();
  float best = -kInfinity, second = -kInfinity;
  for (int i = 0; i < size && lane < p.groups; ++i) {
    const float rank = ranks[lane * size + i];
    second = fmaxf(second, fminf(best, rank)), best = fmaxf(best, rank);
  }
  const float own = fmaxf(p.leaders == 1 ? best : best + second, -kInfinity);
  int ahead = 0;
  for (int group = 0; group < p.groups; ++group) {
    const float other = __shfl_sync(kAllLanes, own, group);
    ahead += other > own || (other == own && group < lane);
  }
  const unsigned kept = __ballot_sync(kAllLanes, ahead < p.kept_groups);
  for (int i = lane; i < p.experts; i += 32) {
    row_of(p.ranks, blockIdx.x)[i] = kept >> (i / size) & 1 ? ranks[i] : -kInfinity;
  }
}

}  // namespace

void launch_group_sum(Queue& queue, const GroupSum& p, int rows) {
  queue.launch(p.across ? sum_across_kernel : sum_within_kernel,
               {dim3(rows, p.across ? ceil_div(p.group, kThreads) : p.groups), kThreads}, p,
               {"sum groups", 4.0 * rows * p.groups * p.group});
}

void launch_repetition(Queue& queue, const Repetition& p, int rows) {
  queue.launch(repeat_kernel, {dim3(rows, ceil_div(p.width, kThreads)), kThreads}, p,
               {"repeat", 8.0 * rows * p.copies * p.width});
}

void launch_group_ranking(Queue& queue, const GroupRanking& p, int rows) {
  queue.launch(rank_kernel, {dim3(rows), 32}, p, {"rank groups of experts"});
}

}  // namespace lanner::cuda
