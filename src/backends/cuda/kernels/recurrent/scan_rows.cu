// The selective scan, row by row in float32, so a row's bits depend on nothing beside it. Decode
// reads and writes the state once, and is bound by that; a prompt, by three operations an element.
//
// Eight lanes keep one column of a head's state in registers. No row waits for another's sum.
#include "backends/cuda/kernels/recurrent/scan.cuh"

namespace lanner::cuda {
namespace {

constexpr int kColumnLanes = 8, kThreads = kDeltaBlockColumns * kColumnLanes;

template <int Size>
struct alignas(16) StagedRows {
  static constexpr int kRows = 4096 / Size;

  float queries[kRows][Size], keys[kRows][Size], values[kRows][kDeltaBlockColumns];
  float steps[kRows], keeps[kRows];
  int saves[kRows];

  // A warp takes every eighth row. Spare rows repeat the last, so that the loads overlap.
  LANNER_DEVICE void fill(const Scan& p, int first, int count, int head, int first_column) {
    const int lane = lane_id(), first_key = head / (p.heads / p.groups) * p.key_size;
#pragma unroll
    for (int round = 0; round < kRows / (kThreads / 32); ++round) {
      const int i = round * (kThreads / 32) + threadIdx.x / 32, row = first + min(i, count - 1);
#pragma unroll
      for (int piece = 0; piece < Size / 32; ++piece) {
        const int at = piece * 32 + lane;
        queries[i][at] = at < p.key_size ? row_of(p.queries, row)[first_key + at] : 0;
        keys[i][at] = at < p.key_size ? row_of(p.keys, row)[first_key + at] : 0;
      }
      const int column = first_column + lane;
      values[i][lane] =
          column < p.value_size ? row_of(p.values, row)[head * p.value_size + column] : 0;
    }
    if (const int i = threadIdx.x; i < count) {
      steps[i] = step_of(p, first + i, head);
      keeps[i] = expf(p.rates[head] * steps[i]);
      saves[i] = p.rows[first + i].save;
    }
  }
};

template <int Size>
__global__ void __launch_bounds__(kThreads)
    scan_kernel(const __grid_constant__ ScanRows task, Stamp stamp) {
  const Scan& p = task.scan;
  constexpr int kFours = Size / 4 / kColumnLanes;
  __shared__ StagedRows<Size> staged;
  let_next_kernel_start();
  const DeltaRun run = task.runs[blockIdx.z];
  const int head = blockIdx.y, first_column = blockIdx.x * kDeltaBlockColumns;
  const int own = threadIdx.x / kColumnLanes, share = threadIdx.x % kColumnLanes;
  const int column = first_column + own;
  const auto in_slot = [&](int slot) {
    return reinterpret_cast<float4*>(p.state_column(slot, head, column)) + share;
  };
  float4 state[kFours] = {};
  if (const int slot = p.rows[run.first_row].state; slot != kNoState) {
#pragma unroll
    for (int j = 0; j < kFours; ++j) state[j] = in_slot(slot)[j * kColumnLanes];
  }
  const float skip = p.skips[head];
  wait_for_inputs(stamp);

  for (int done = 0; done < run.rows; done += staged.kRows) {
    const int first = run.first_row + done, count = min(run.rows - done, staged.kRows);
    if (done != 0) __syncthreads();
    staged.fill(p, first, count, head, first_column);
    __syncthreads();
#pragma unroll 2
    for (int i = 0; i < count; ++i) {
      const float value = staged.values[i][own], change = value * staged.steps[i];
      const float keep = staged.keeps[i];
      float4 sum = {};
#pragma unroll
      for (int j = 0; j < kFours; ++j) {
        const float4 k = reinterpret_cast<const float4*>(staged.keys[i])[j * kColumnLanes + share];
        const float4 q =
            reinterpret_cast<const float4*>(staged.queries[i])[j * kColumnLanes + share];
        float4& s = state[j];
        s = {fmaf(k.x, change, s.x * keep), fmaf(k.y, change, s.y * keep),
             fmaf(k.z, change, s.z * keep), fmaf(k.w, change, s.w * keep)};
        sum = {fmaf(s.x, q.x, sum.x), fmaf(s.y, q.y, sum.y), fmaf(s.z, q.z, sum.z),
               fmaf(s.w, q.w, sum.w)};
      }
      const float out =
          fmaf(skip, value, warp_sum<kColumnLanes>((sum.x + sum.y) + (sum.z + sum.w)));
      if (share == 0 && column < p.value_size) {
        row_of(p.out, first + i)[head * p.value_size + column] = out;
      }
      if (staged.saves[i] == kNoState) continue;
#pragma unroll
      for (int j = 0; j < kFours; ++j) in_slot(staged.saves[i])[j * kColumnLanes] = state[j];
    }
  }
}

}  // namespace

void launch_scan_rows(Queue& queue, const ScanRows& task, int runs, int rows) {
  const Scan& p = task.scan;
  const auto floats = static_cast<double>(p.state_floats());
  queue.launch(p.padded_key_size() == 128 ? scan_kernel<128> : scan_kernel<kMaxDeltaHeadSize>,
               {dim3(p.column_blocks(), p.heads, runs), kThreads}, task,
               {"selective scan by row", 8 * floats * runs, 5 * floats * rows});
}

}  // namespace lanner::cuda
