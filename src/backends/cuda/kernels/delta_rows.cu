// The delta rule, row by row. In decode it reads and writes the state once, and is bound by that;
// over many rows, by the two sums that each row must wait for.
//
// Eight lanes keep one column of a head's state in registers. A block prepares a few rows at a
// time in shared memory, a warp to a row.

#include "backends/cuda/kernels/delta.cuh"

namespace lanner::cuda {
namespace {

constexpr int kColumnLanes = 8, kThreads = kDeltaBlockColumns * kColumnLanes, kStagedRows = 16;

template <int Size>
struct alignas(16) StagedRow {
  float query[Size], key[Size], values[kDeltaBlockColumns];
  float decay, strength;
  int save;

  LANNER_DEVICE void prepare(const Delta& p, int row, int head, int first_column) {
    const int lane = lane_id(), first = key_column(p, head);
    float q[Size / 32], k[Size / 32], q_squares = 0, k_squares = 0;
#pragma unroll
    for (int i = 0; i < Size / 32; ++i) {
      const int at = i * 32 + lane;
      q[i] = at < p.key_size ? row_of(p.queries, row)[first + at] : 0;
      k[i] = at < p.key_size ? row_of(p.keys, row)[first + at] : 0;
    }
    const int column = first_column + lane;
    values[lane] = column < p.value_size ? row_of(p.values, row)[head * p.value_size + column] : 0;
    const float own_decay = expf(log_decay(p, row, head)), own_strength = strength_of(p, row, head);
    if (lane == 0) decay = own_decay, strength = own_strength, save = p.rows[row].save;
#pragma unroll
    for (int i = 0; i < Size / 32; ++i) {
      q_squares = fmaf(q[i], q[i], q_squares), k_squares = fmaf(k[i], k[i], k_squares);
    }
    const float q_factor = query_factor(p, warp_sum(q_squares));
    const float k_factor = key_factor(warp_sum(k_squares));
#pragma unroll
    for (int i = 0; i < Size / 32; ++i) {
      query[i * 32 + lane] = q[i] * q_factor, key[i * 32 + lane] = k[i] * k_factor;
    }
  }
};

template <int Fours>
LANNER_DEVICE float column_dot(const float4 (&a)[Fours], const float4 (&b)[Fours]) {
  float4 sum = {};
#pragma unroll
  for (int i = 0; i < Fours; ++i) {
    sum = {fmaf(a[i].x, b[i].x, sum.x), fmaf(a[i].y, b[i].y, sum.y), fmaf(a[i].z, b[i].z, sum.z),
           fmaf(a[i].w, b[i].w, sum.w)};
  }
  return warp_sum<kColumnLanes>((sum.x + sum.y) + (sum.z + sum.w));
}

// A lane's share of a column, a query or a key.
template <int Fours>
LANNER_DEVICE void load_share(float4 (&share)[Fours], const float* whole) {
#pragma unroll
  for (int i = 0; i < Fours; ++i) {
    share[i] = reinterpret_cast<const float4*>(whole)[i * kColumnLanes + lane_id() % kColumnLanes];
  }
}

template <int Size>
__global__ void __launch_bounds__(kThreads)
    delta_kernel(const __grid_constant__ DeltaRows task, Stamp stamp) {
  constexpr int kFours = Size / 4 / kColumnLanes;
  __shared__ StagedRow<Size> staged[kStagedRows];
  const Delta& p = task.delta;
  let_next_kernel_start();
  const DeltaRun run = task.runs[blockIdx.z];
  const int head = blockIdx.y, first_column = blockIdx.x * kDeltaBlockColumns;
  const int own = threadIdx.x / kColumnLanes, column = first_column + own;
  float4 state[kFours] = {};
  if (const int slot = p.rows[run.first_row].state; slot != kNoState) {
    load_share(state, state_column(p, slot, head, column));
  }
  wait_for_inputs(stamp);

  for (int first = run.first_row, left = run.rows; left > 0;
       first += kStagedRows, left -= kStagedRows) {
    const int count = min(left, kStagedRows);
    if (first != run.first_row) __syncthreads();
    for (int i = warp_id(); i < count; i += kThreads / 32) {
      staged[i].prepare(p, first + i, head, first_column);
    }
    __syncthreads();
    for (int i = 0; i < count; ++i) {
      const StagedRow<Size>& row = staged[i];
      float4 key[kFours], query[kFours];
      load_share(key, row.key);
      load_share(query, row.query);
      const float decay = row.decay;
      const float change = row.strength * fmaf(-decay, column_dot(state, key), row.values[own]);
#pragma unroll
      for (int j = 0; j < kFours; ++j) {
        const float4 s = state[j], k = key[j];
        state[j] = {fmaf(k.x, change, s.x * decay), fmaf(k.y, change, s.y * decay),
                    fmaf(k.z, change, s.z * decay), fmaf(k.w, change, s.w * decay)};
      }
      const float out = column_dot(state, query);
      if (lane_id() % kColumnLanes == 0 && column < p.value_size) {
        row_of(p.out, first + i)[head * p.value_size + column] = out;
      }
      if (row.save == kNoState) continue;
      auto* saved = reinterpret_cast<float4*>(state_column(p, row.save, head, column));
#pragma unroll
      for (int j = 0; j < kFours; ++j) {
        saved[j * kColumnLanes + lane_id() % kColumnLanes] = state[j];
      }
    }
  }
}

}  // namespace

void launch_delta_rows(Queue& queue, const DeltaRows& task, int runs, int rows) {
  const Delta& p = task.delta;
  const double floats = static_cast<double>(p.state_floats());
  queue.launch(p.padded_key_size() == kChunkedKeySize ? delta_kernel<kChunkedKeySize>
                                                      : delta_kernel<kMaxDeltaHeadSize>,
               {dim3(p.column_blocks(), p.value_heads, runs), kThreads}, task,
               {"delta rule by row", 8 * floats * runs, 7 * floats * rows});
}

}  // namespace lanner::cuda
