// The delta rule, row by row. In decode it reads and writes the state once, and is bound by that;
// over many rows, by the two sums that each row must wait for.
//
// Eight lanes keep one column of a head's state in registers. A block prepares a few rows at a
// time in shared memory, a warp to a row. On Hopper the blocks of a head form a cluster, and so can
// also normalize and gate it.
//
// A batch of decodes needs more bytes in flight than such short blocks have. There a warp takes
// several columns for each eight lanes, prepares the row for itself, and waits for no other.

#include "backends/cuda/kernels/hopper.cuh"
#include "backends/cuda/kernels/recurrent/delta.cuh"

namespace lanner::cuda {
namespace {

constexpr int kColumnLanes = 8, kThreads = kDeltaBlockColumns * kColumnLanes, kStagedRows = 16;
constexpr int kRunsAhead = 4;

template <int Size>
struct alignas(16) StagedRow {
  float query[Size], key[Size], values[kDeltaBlockColumns];
  float gate_inputs[kDeltaBlockColumns], results[kDeltaBlockColumns];
  float decay, strength;
  int save;

  template <class Number>
  LANNER_DEVICE void prepare(const DeltaRows& task, int row, int head, int first_column) {
    const Delta& p = task.delta;
    const int lane = lane_id(), first = key_column(p, head);
    float q[Size / 32], k[Size / 32], q_squares = 0, k_squares = 0;
#pragma unroll
    for (int i = 0; i < Size / 32; ++i) {
      const int at = i * 32 + lane;
      q[i] = at < p.key_size ? float{row_as<Number>(p.queries, row)[first + at]} : 0;
      k[i] = at < p.key_size ? float{row_as<Number>(p.keys, row)[first + at]} : 0;
    }
    const int column = first_column + lane;
    const auto own_column = [&](const Floats& floats) {
      return floats.data && column < p.value_size
                 ? float{row_as<Number>(floats, row)[head * p.value_size + column]}
                 : 0;
    };
    const float value = own_column(p.values), gate_input = own_column(task.gate.gate);
    const float own_decay = expf(log_decay<Number>(p, row, head)),
                own_strength = strength_of<Number>(p, row, head);
    values[lane] = value, gate_inputs[lane] = gate_input;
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
template <int Fours, class Number>
LANNER_DEVICE void load_share(float4 (&share)[Fours], const Number* whole) {
#pragma unroll
  for (int i = 0; i < Fours; ++i) {
    share[i] = four_at(whole + (i * kColumnLanes + lane_id() % kColumnLanes) * 4);
  }
}

// Takes one row into a column, and returns the column's result.
template <int Fours>
LANNER_DEVICE float advance(float4 (&state)[Fours], const float4 (&key)[Fours],
                            const float4 (&query)[Fours], float value, float decay,
                            float strength) {
  const float change = strength * fmaf(-decay, column_dot(state, key), value);
#pragma unroll
  for (int j = 0; j < Fours; ++j) {
    const float4 s = state[j], k = key[j];
    state[j] = {fmaf(k.x, change, s.x * decay), fmaf(k.y, change, s.y * decay),
                fmaf(k.z, change, s.z * decay), fmaf(k.w, change, s.w * decay)};
  }
  return column_dot(state, query);
}

template <int Fours>
LANNER_DEVICE void store_share(const float4 (&share)[Fours], float* whole) {
#pragma unroll
  for (int i = 0; i < Fours; ++i) {
    reinterpret_cast<float4*>(whole)[i * kColumnLanes + lane_id() % kColumnLanes] = share[i];
  }
}

#ifdef LANNER_HOPPER
// Where a head's blocks leave each other their sums of squares. One block can be a turn ahead of
// another, so turns alternate between two sets.
struct HeadSquares {
  float sums[2][kStagedRows][kMaxDeltaHeadSize / kDeltaBlockColumns];
  Barrier arrived[2];

  LANNER_DEVICE void start() {
    if (threadIdx.x < 2) arrived[threadIdx.x].init(1);
    __syncthreads();
    meet_cluster();
  }

  // Normalizes, gates and stores the results of the rows from `first`, a warp to a row.
  template <class Row>
  LANNER_DEVICE void finish(const HeadGate& p, const Row* rows, int first, int count, int turn,
                            float gain) {
    const int set = turn % 2, blocks = gridDim.x, lane = lane_id();
    if (threadIdx.x == 0) arrived[set].arrive_expecting(count * blocks * sizeof(float));
    __syncthreads();
    for (int i = warp_id(); i < count; i += kThreads / 32) {
      const float sum = warp_sum(rows[i].results[lane] * rows[i].results[lane]);
      if (lane < blocks) send_to_block(lane, &sums[set][i][blockIdx.x], sum, arrived[set]);
    }
    arrived[set].wait(turn / 2 % 2);
    const int column = blockIdx.x * kDeltaBlockColumns + lane;
    if (column >= p.head_size) return;
    for (int i = threadIdx.x / 32; i < count; i += kThreads / 32) {
      float sum = 0;
      for (int block = 0; block < blocks; ++block) sum += sums[set][i][block];
      const float factor = rms_factor(sum, p.head_size, p.norm.epsilon);
      store_gated(p, first + i, blockIdx.y * p.head_size + column,
                  rows[i].results[lane] * factor * gain, rows[i].gate_inputs[lane]);
    }
  }
};
#endif

template <class Number, int Size>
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
  // A block lives too briefly to keep memory busy, so it fetches for one that starts later.
  if (const int later = blockIdx.z + kRunsAhead; later < gridDim.z && threadIdx.x % 4 == 0) {
    if (const int slot = p.rows[task.runs[later].first_row].state; slot != kNoState) {
      const float* half = state_column(p, slot, head, column) + threadIdx.x % 8 / 4 * Size / 2;
      for (int at = 0; at < Size / 2; at += 16) prefetch_to_l2(half + at);
    }
  }
  if (threadIdx.x == 0) prefetch_to_l1(p.rates + head), prefetch_to_l1(p.decay_biases + head);
#ifdef LANNER_HOPPER
  __shared__ HeadSquares squares;
  const float* gains = task.gate.norm.gain;  // padded to whole chunks
  const float gain = gains ? gains[first_column + lane_id()] : 1;
  if (task.gate.heads) squares.start();
#endif
  wait_for_inputs(stamp);

  for (int first = run.first_row, left = run.rows; left > 0;
       first += kStagedRows, left -= kStagedRows) {
    const int count = min(left, kStagedRows);
    if (first != run.first_row) __syncthreads();
    for (int i = warp_id(); i < count; i += kThreads / 32) {
      staged[i].template prepare<Number>(task, first + i, head, first_column);
    }
    __syncthreads();
    for (int i = 0; i < count; ++i) {
      StagedRow<Size>& row = staged[i];
      float4 key[kFours], query[kFours];
      load_share(key, row.key);
      load_share(query, row.query);
      const float out = advance(state, key, query, row.values[own], row.decay, row.strength);
      if (lane_id() % kColumnLanes == 0) {
        row.results[own] = out;
        if (column < p.value_size)
          row_as<Number>(p.out, first + i)[head * p.value_size + column] = out;
      }
      if (row.save != kNoState) store_share(state, state_column(p, row.save, head, column));
    }
#ifdef LANNER_HOPPER
    if (task.gate.heads) {
      squares.finish(task.gate, staged, first, count, (first - run.first_row) / kStagedRows, gain);
    }
#endif
  }
}

constexpr int kBatchColumns = 4, kBatchThreads = kThreads / kBatchColumns;

template <class Number>
__global__ void __launch_bounds__(kBatchThreads, 8)
    batch_kernel(const __grid_constant__ DeltaRows task, Stamp stamp) {
  constexpr int kFours = kChunkedKeySize / 4 / kColumnLanes;
  const Delta& p = task.delta;
  let_next_kernel_start();
  const int row = task.runs[blockIdx.z].first_row, head = blockIdx.y;
  const int first = blockIdx.x * kDeltaBlockColumns + threadIdx.x / kColumnLanes * kBatchColumns;
  const int slot = p.rows[row].state, save = p.rows[row].save;
  float4 states[kBatchColumns][kFours] = {}, key[kFours], query[kFours];
#pragma unroll
  for (int i = 0; i < kBatchColumns; ++i) {
    if (slot != kNoState) load_share(states[i], state_column(p, slot, head, first + i));
  }
  wait_for_inputs(stamp);
  load_share(key, row_as<Number>(p.keys, row) + key_column(p, head));
  load_share(query, row_as<Number>(p.queries, row) + key_column(p, head));
  const float4 values = four_at(row_as<Number>(p.values, row) + head * p.value_size + first);
  const float strength = strength_of<Number>(p, row, head),
              decay = expf(log_decay<Number>(p, row, head));
  const float k_factor = key_factor(column_dot(key, key));
  const float q_factor = query_factor(p, column_dot(query, query));
#pragma unroll
  for (float4& k : key) k = {k.x * k_factor, k.y * k_factor, k.z * k_factor, k.w * k_factor};
#pragma unroll
  for (int i = 0; i < kBatchColumns; ++i) {
    const float out = q_factor * advance(states[i], key, query, (&values.x)[i], decay, strength);
    if (lane_id() % kColumnLanes == 0)
      row_as<Number>(p.out, row)[head * p.value_size + first + i] = out;
    if (save != kNoState) store_share(states[i], state_column(p, save, head, first + i));
  }
}

}  // namespace

void launch_delta_rows(Queue& queue, const DeltaRows& task, int runs, int rows) {
  const Delta& p = task.delta;
  const double floats = static_cast<double>(p.state_floats());
  const Work work{"delta rule by row", 8 * floats * runs, 7 * floats * rows};
  const dim3 blocks(p.column_blocks(), p.value_heads, runs);
  const bool is_batch = rows == runs && !task.gate.heads && !queue.deterministic() &&
                        p.key_size == kChunkedKeySize && p.value_size % kDeltaBlockColumns == 0 &&
                        is_aligned(p.queries) && is_aligned(p.keys) && is_aligned(p.values);
  with_form(p.out, [&]<class Number>(Number) {
    if (is_batch) return queue.launch(batch_kernel<Number>, {blocks, kBatchThreads}, task, work);
    queue.launch(
        p.padded_key_size() == kChunkedKeySize ? delta_kernel<Number, kChunkedKeySize>
                                               : delta_kernel<Number, kMaxDeltaHeadSize>,
        {.blocks = blocks, .threads = kThreads, .cluster = task.gate.heads ? p.column_blocks() : 1},
        task, work);
  });
}

}  // namespace lanner::cuda
