// The delta rule for prefill, as products over chunks of 32 rows. It is bound by the chain of
// products from one chunk's state to the next.
//
// With S the state before a chunk, G[i] the decay from its start through row i, D[i][j] =
// G[i] / G[j] for j <= i, and b the strengths, the rows' changes U solve a triangular system:
//
//   U = T (V - G K S)        T = (I + b (D . K K'), below the diagonal)^-1 b
//   out = G Q S + P U        P = D . Q K'
//   S = G[last] S + K' (D[last] U)
//
// T and P need no state, so a first kernel makes them for all chunks at once. In the second, a warp
// keeps 16 columns of the state as float32 sums, transposed, and rounds a copy for each product.
// Operands are f16: keys lean one way, so their sums nearly cancel, and bf16 left errors of 2%.

#include "backends/cuda/kernels/recurrent/delta.cuh"
#include "backends/cuda/kernels/recurrent/strip.cuh"

namespace lanner::cuda {
namespace {

constexpr int kRows = kDeltaChunkRows, kSize = kChunkedKeySize;
constexpr int kPreparingWarps = 4, kScanThreads = kDeltaBlockColumns / 16 * 32, kStages = 3;

using State = Strip<F16, kSize>;
using ByRow = Strip<F16, kRows>;

// In f16. Rows are padded so that eight of them lie in different banks.
struct alignas(16) PreparedChunk {
  uint16_t queries[kRows][kSize + 8], keys[kRows][kSize + 8];
  uint16_t solve[kRows][kRows + 8], scores[kRows][kRows + 8];  // T and P
  float from_start[kRows], to_end[kRows];                      // G and D[last]
};

// Row 8i + lane / 4 of the chunk. The order of a sum is free, so a lane has four neighbouring
// elements of every 16, which serve as either operand of a product.
using Vectors = uint2[kRows / 8][kSize / 16];

template <class Factor>
LANNER_DEVICE void normalize(const Delta& p, const Floats& in, DeltaChunk chunk, int head,
                             Factor factor_of, Vectors& vectors, uint16_t (*copy)[kSize + 8]) {
#pragma unroll
  for (int i = 0; i < kRows / 8; ++i) {
    const int row = i * 8 + lane_id() / 4, own = lane_id() % 4 * 4;
    const float* from = row_of(in, chunk.first_row + row) + key_column(p, head) + own;
    float4 x[kSize / 16];
    float squares = 0;
#pragma unroll
    for (int j = 0; j < kSize / 16; ++j) {
      const bool present = row < chunk.rows && j * 16 + own < p.key_size;
      x[j] = present ? *reinterpret_cast<const float4*>(from + j * 16) : float4{};
      squares += fmaf(x[j].x, x[j].x, x[j].y * x[j].y) + fmaf(x[j].z, x[j].z, x[j].w * x[j].w);
    }
    const float factor = factor_of(warp_sum<4>(squares));
#pragma unroll
    for (int j = 0; j < kSize / 16; ++j) {
      vectors[i][j] = {F16::pair(x[j].x * factor, x[j].y * factor),
                       F16::pair(x[j].z * factor, x[j].w * factor)};
      *reinterpret_cast<uint2*>(&copy[row][j * 16 + own]) = vectors[i][j];
    }
  }
}

// Calls store(i, j, elements j and j + 1 of row i of D . A K').
template <class Store>
LANNER_DEVICE void decayed_products(const Vectors& a, const Vectors& keys, const float* logs,
                                    Store store) {
#pragma unroll
  for (int tile = 0; tile < kRows / 16 * kRows / 8; ++tile) {
    const int m = tile / (kRows / 8) * 2, n = tile % (kRows / 8);
    float sums[4] = {};
#pragma unroll
    for (int k = 0; k < kSize / 16 && n <= m + 1; ++k) {
      F16::mma(sums, {a[m][k].x, a[m + 1][k].x, a[m][k].y, a[m + 1][k].y}, keys[n][k].x,
               keys[n][k].y);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int i = (m + half) * 8 + lane_id() / 4, j = n * 8 + lane_id() % 4 * 2;
      store(i, j,
            float2{j <= i ? sums[2 * half] * __expf(logs[i] - logs[j]) : 0,
                   j < i ? sums[2 * half + 1] * __expf(logs[i] - logs[j + 1]) : 0});
    }
  }
}

// A warp takes one chunk of one value head.
__global__ void __launch_bounds__(kPreparingWarps * 32)
    prepare_kernel(const __grid_constant__ DeltaChunks task, Stamp stamp) {
  __shared__ struct alignas(16) {
    float system[kRows][kRows + 4], logs[kRows], strengths[kRows];
  } of_warps[kPreparingWarps];
  const Delta& p = task.delta;
  begin_kernel(stamp);
  const int head = blockIdx.y * kPreparingWarps + warp_id(), lane = lane_id();
  if (head >= p.value_heads) return;
  auto& own = of_warps[warp_id()];
  const DeltaChunk chunk = task.chunks[blockIdx.x];
  auto& out = reinterpret_cast<PreparedChunk*>(task.prepared)[blockIdx.x * p.value_heads + head];

  // A padding row neither decays nor changes the state. Below e^-100 a decay is zero anyway, and
  // the floor keeps the differences of the sums precise.
  const bool present = lane < chunk.rows;
  const float strength = present ? strength_of(p, chunk.first_row + lane, head) : 0;
  const float log =
      inclusive_warp_scan(present ? fmaxf(log_decay(p, chunk.first_row + lane, head), -100) : 0);
  own.logs[lane] = log, own.strengths[lane] = strength;
  out.from_start[lane] = __expf(log);
  out.to_end[lane] = __expf(__shfl_sync(kAllLanes, log, kRows - 1) - log);
  __syncwarp();

  Vectors queries, keys;
  normalize(p, p.keys, chunk, head, [](float s) { return key_factor(s); }, keys, out.keys);
  normalize(
      p, p.queries, chunk, head, [&](float s) { return query_factor(p, s); }, queries, out.queries);
  decayed_products(queries, keys, own.logs, [&](int i, int j, float2 x) {
    *reinterpret_cast<uint32_t*>(&out.scores[i][j]) = F16::pair(x.x, x.y);
  });
  decayed_products(keys, keys, own.logs, [&](int i, int j, float2 x) {
    *reinterpret_cast<float2*>(&own.system[i][j]) = {x.x * own.strengths[i],
                                                     x.y * own.strengths[i]};
  });
  __syncwarp();

  float column[kRows];  // of T, by forward substitution
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    column[i] = i == lane ? strength : 0;
#pragma unroll
    for (int j = 0; j < i; ++j) column[i] = fmaf(-own.system[i][j], column[j], column[i]);
    out.solve[i][lane] = F16::pair(column[i], 0);
  }
}

// Takes the state past one chunk, and returns the outputs.
LANNER_DEVICE ByRow advance(State& state, const PreparedChunk& chunk, const ByRow& values) {
  ByRow errors, changes, out;
  uint32_t a[4];
#pragma unroll
  for (int step = 0; step < kSize / 16; ++step) {
    state.round(step, a);
    errors.add(a, chunk.keys, step);
    out.add(a, chunk.queries, step);
  }
  const float* value = values.sums[0];
  errors.for_each([&](float& x, int row, int) { x = fmaf(-x, chunk.from_start[row], *value++); });
  out.for_each([&](float& x, int row, int) { x *= chunk.from_start[row]; });
#pragma unroll
  for (int step = 0; step < kRows / 16; ++step) {
    errors.round(step, a);
    changes.add(a, chunk.solve, step, step);
  }
#pragma unroll
  for (int step = 0; step < kRows / 16; ++step) {
    changes.round(step, a);
    out.add(a, chunk.scores, step, step);
  }

  const float decay = chunk.from_start[kRows - 1];
  state.for_each([&](float& x, int, int) { x *= decay; });
  changes.for_each([&](float& x, int row, int) { x *= chunk.to_end[row]; });
#pragma unroll
  for (int step = 0; step < kRows / 16; ++step) {
    changes.round(step, a);
    state.add_rows(a, chunk.keys, step);
  }
  return out;
}

__global__ void __launch_bounds__(kScanThreads)
    scan_kernel(const __grid_constant__ DeltaChunks task, Stamp stamp) {
  extern __shared__ PreparedChunk ring[];
  const Delta& p = task.delta;
  const DeltaRun run = task.runs[blockIdx.z];
  const int head = blockIdx.y, first_column = blockIdx.x * kDeltaBlockColumns + warp_id() * 16;
  const int columns = p.value_size - first_column, offset = head * p.value_size + first_column;

  const auto start_copy = [&](int index) {
    const auto* from =
        task.prepared + sizeof(PreparedChunk) * ((run.first_chunk + index) * p.value_heads + head);
    const uint32_t to = shared_address(ring + index % kStages);
    if (index < run.chunks) {
#pragma unroll
      for (int at = 0; at < sizeof(PreparedChunk); at += kScanThreads * 16) {
        const int own = at + threadIdx.x * 16;
        if (own < sizeof(PreparedChunk)) copy16_async(to + own, from + own);
      }
    }
    commit_copies();
  };
  const auto chunk_at = [&](int index) {
    return index < run.chunks ? task.chunks[run.first_chunk + index] : DeltaChunk{};
  };
  const auto load_values = [&](DeltaChunk chunk) {
    ByRow values;
    values.for_each([&](float& x, int row, int column) {
      if (row < chunk.rows && column < columns) {
        x = row_of(p.values, chunk.first_row + row)[offset + column];
      }
    });
    return values;
  };

  State state;
  if (const int slot = p.rows[run.first_row].state; slot != kNoState) {
    const float* from = state_column(p, slot, head, first_column);
    state.for_each([&](float& x, int key, int column) { x = from[column * kSize + key]; });
  }
  wait_for_inputs(stamp);
#pragma unroll 1
  for (int index = 0; index < kStages - 1; ++index) start_copy(index);
  // Each load is asked for a chunk before it is needed.
  DeltaChunk chunk = chunk_at(0), next = chunk_at(1);
  ByRow values = load_values(chunk);
#pragma unroll 1
  for (int index = 0; index < run.chunks; ++index) {
    const DeltaChunk after_next = chunk_at(index + 2);
    const ByRow next_values = load_values(next);
    const int slot = p.rows[chunk.first_row + chunk.rows - 1].save;
    wait_for_copies<kStages - 2>();
    __syncthreads();
    start_copy(index + kStages - 1);
    advance(state, ring[index % kStages], values).for_each([&](float x, int row, int column) {
      if (row < chunk.rows && column < columns) {
        row_of(p.out, chunk.first_row + row)[offset + column] = x;
      }
    });
    if (slot != kNoState) {
      float* to = state_column(p, slot, head, first_column);
      state.for_each([&](float x, int key, int column) { to[column * kSize + key] = x; });
    }
    chunk = next, next = after_next, values = next_values;
  }
}

}  // namespace

bool can_go_in_chunks(const Delta& p) {
  return p.key_size <= kSize && p.key_size % 4 == 0 && is_aligned(p.queries) && is_aligned(p.keys);
}

int prepared_chunk_bytes() { return sizeof(PreparedChunk); }

void launch_delta_chunks(Queue& queue, const DeltaChunks& task, int runs, int chunks) {
  const Delta& p = task.delta;
  const double units = static_cast<double>(chunks) * p.value_heads;
  queue.launch(prepare_kernel,
               {dim3(chunks, ceil_div(p.value_heads, kPreparingWarps)), kPreparingWarps * 32}, task,
               {"delta rule, preparing chunks",
                units * sizeof(PreparedChunk) + 8.0 * chunks * kRows * p.key_heads * p.key_size});
  queue.launch(
      scan_kernel,
      {dim3(p.column_blocks(), p.value_heads, runs), kScanThreads, kStages * sizeof(PreparedChunk)},
      task,
      {"delta rule by chunk", units * (sizeof(PreparedChunk) + 8.0 * kRows * p.value_size),
       units * kRows * p.value_size * (6.0 * kSize + 3 * kRows)});
}

}  // namespace lanner::cuda
