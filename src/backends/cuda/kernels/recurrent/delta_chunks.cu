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
constexpr int kPreparingWarps = 4, kStages = 3;

using State = Strip<F16, kSize>;
using ByRow = Strip<F16, kRows>;

// What the first kernel leaves for a chunk and value head, in f16. Only a key head's first value
// head has the queries and keys. In shared memory, rows are padded so that eight of them lie in
// different banks. In global memory that would leave sectors part written, which is slow.
template <int Padding>
struct alignas(16) Prepared {
  uint16_t queries[kRows][kSize + Padding], keys[kRows][kSize + Padding];
  uint16_t solve[kRows][kRows + Padding], scores[kRows][kRows + Padding];  // T and P
  float from_start[kRows], to_end[kRows];                                  // G and D[last]
};
using PreparedChunk = Prepared<0>;
using StagedChunk = Prepared<8>;

// Row 8i + lane / 4 of the chunk. The order of a sum is free, so a lane has four neighbouring
// elements of every 16, which serve as either operand of a product.
using Vectors = uint2[kRows / 8][kSize / 16];

template <class Number, class Factor>
LANNER_DEVICE void normalize(const Delta& p, const Floats& in, DeltaChunk chunk, int head,
                             Factor factor_of, Vectors& vectors) {
#pragma unroll
  for (int i = 0; i < kRows / 8; ++i) {
    const int row = i * 8 + lane_id() / 4, own = lane_id() % 4 * 4;
    const Number* from = row_as<Number>(in, chunk.first_row + row) + key_column(p, head) + own;
    Packed<Number, 4> x[kSize / 16] = {};
    float squares = 0;
#pragma unroll
    for (int j = 0; j < kSize / 16; ++j) {
      if (row < chunk.rows && j * 16 + own < p.key_size)
        x[j] = Packed<Number, 4>::from(from + j * 16);
    }
#pragma unroll
    for (int j = 0; j < kSize / 16; ++j) {
      squares +=
          fmaf(x[j][0], x[j][0], x[j][1] * x[j][1]) + fmaf(x[j][2], x[j][2], x[j][3] * x[j][3]);
    }
    const float factor = factor_of(warp_sum<4>(squares));
#pragma unroll
    for (int j = 0; j < kSize / 16; ++j) {
      vectors[i][j] = {F16::pair(x[j][0] * factor, x[j][1] * factor),
                       F16::pair(x[j][2] * factor, x[j][3] * factor)};
    }
  }
}

LANNER_DEVICE void store_vectors(const Vectors& vectors, uint16_t (*to)[kSize]) {
#pragma unroll
  for (int i = 0; i < kRows / 8 * kSize / 16; ++i) {
    const int eight = i / (kSize / 16), j = i % (kSize / 16);
    *reinterpret_cast<uint2*>(&to[eight * 8 + lane_id() / 4][j * 16 + lane_id() % 4 * 4]) =
        vectors[eight][j];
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
template <class Number>
__global__ void __launch_bounds__(kPreparingWarps * 32, 3)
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
  for (int at = 0; lane < chunk.rows && at < p.key_size; at += 64 / sizeof(Number)) {
    prefetch_to_l2(row_as<Number>(p.keys, chunk.first_row + lane) + key_column(p, head) + at);
    prefetch_to_l2(row_as<Number>(p.queries, chunk.first_row + lane) + key_column(p, head) + at);
  }

  // A padding row neither decays nor changes the state. Below e^-100 a decay is zero anyway, and
  // the floor keeps the differences of the sums precise.
  const bool present = lane < chunk.rows;
  const float strength = present ? strength_of<Number>(p, chunk.first_row + lane, head) : 0;
  const float log = inclusive_warp_scan(
      present ? fmaxf(log_decay<Number>(p, chunk.first_row + lane, head), -100) : 0);
  own.logs[lane] = log, own.strengths[lane] = strength;
  out.from_start[lane] = __expf(log);
  out.to_end[lane] = __expf(__shfl_sync(kAllLanes, log, kRows - 1) - log);
  __syncwarp();

  Vectors queries, keys;
  normalize<Number>(p, p.keys, chunk, head, [](float s) { return key_factor(s); }, keys);
  normalize<Number>(
      p, p.queries, chunk, head, [&](float s) { return query_factor(p, s); }, queries);
  if (head < p.key_heads) store_vectors(keys, out.keys), store_vectors(queries, out.queries);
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
LANNER_DEVICE ByRow advance(State& state, const StagedChunk& chunk, const ByRow& values) {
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

// The block starts to copy a matrix of f16.
template <int Threads, int Width>
LANNER_DEVICE void stage_rows(uint16_t (*to)[Width + 8], const uint16_t (*from)[Width]) {
  constexpr int kPieces = Width / 8;
  const int row = threadIdx.x / kPieces, at = threadIdx.x % kPieces * 8;
#pragma unroll
  for (int first = 0; first < kRows; first += Threads / kPieces) {
    if (row < kRows) copy16_async(shared_address(&to[first + row][at]), &from[first + row][at]);
  }
}

// Columns are independent, so a lane's columns g and g + 8 of a strip stand for neighbours.
LANNER_DEVICE int true_column(int column) { return column % 8 * 2 + column / 8; }

template <class Number, int Warps>
__global__ void __launch_bounds__(Warps * 32)
    scan_kernel(const __grid_constant__ DeltaChunks task, Stamp stamp) {
  extern __shared__ StagedChunk ring[];
  const Delta& p = task.delta;
  const DeltaRun run = task.runs[blockIdx.z];
  const int head = blockIdx.y, first_column = (blockIdx.x * Warps + warp_id()) * 16;
  const int own_column = first_column + lane_id() / 4 * 2,
            offset = head * p.value_size + own_column;
  const int key_head = head % p.key_heads;

  const auto start_copy = [&](int index) {
    const auto* of_heads = reinterpret_cast<const PreparedChunk*>(task.prepared) +
                           (run.first_chunk + index) * p.value_heads;
    StagedChunk& to = ring[index % kStages];
    if (index < run.chunks) {
      stage_rows<Warps * 32>(to.queries, of_heads[key_head].queries);
      stage_rows<Warps * 32>(to.keys, of_heads[key_head].keys);
      stage_rows<Warps * 32>(to.solve, of_heads[head].solve);
      stage_rows<Warps * 32>(to.scores, of_heads[head].scores);
      if (const int at = threadIdx.x * 4; at < 2 * kRows) {  // with to_end
        copy16_async(shared_address(to.from_start) + 4 * at, &of_heads[head].from_start[0] + at);
      }
    }
    commit_copies();
  };
  const auto chunk_at = [&](int index) {
    return index < run.chunks ? task.chunks[run.first_chunk + index] : DeltaChunk{};
  };
  // Calls visit(i, row) for the lane's rows of a chunk, whose sums are [i / 2][i % 2] and two on.
  const auto for_each_row = [&](DeltaChunk chunk, auto visit) {
    const int rows = own_column < p.value_size ? chunk.rows : 0;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const int row = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
      if (row < rows) visit(i, chunk.first_row + row);
    }
  };
  using Pair = Packed<Number, 2>;
  Pair ahead[kRows / 4];
  const auto load_values = [&](DeltaChunk chunk) {
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) ahead[i] = {};
    for_each_row(chunk, [&](int i, int row) {
      ahead[i] = Pair::from(row_as<Number>(p.values, row) + offset);
    });
  };

  State state;
  if (const int slot = p.rows[run.first_row].state; slot != kNoState) {
    const float* from = state_column(p, slot, head, first_column);
    state.for_each(
        [&](float& x, int key, int column) { x = from[true_column(column) * kSize + key]; });
  }
  wait_for_inputs(stamp);
#pragma unroll 1
  for (int index = 0; index < kStages - 1; ++index) start_copy(index);
  // Each load is asked for a chunk before it is needed.
  DeltaChunk chunk = chunk_at(0), next = chunk_at(1);
  load_values(chunk);
#pragma unroll 1
  for (int index = 0; index < run.chunks; ++index) {
    ByRow values;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i)
      values.sums[i / 4][i % 4] = ahead[i / 4 * 2 + i % 2][i / 2 % 2];
    const DeltaChunk after_next = chunk_at(index + 2);
    load_values(next);
    const int slot = p.rows[chunk.first_row + chunk.rows - 1].save;
    wait_for_copies<kStages - 2>();
    __syncthreads();
    start_copy(index + kStages - 1);
    const ByRow out = advance(state, ring[index % kStages], values);
    for_each_row(chunk, [&](int i, int row) {
      const float* sums = out.sums[i / 2] + i % 2;
      Neighbours<2>{sums[0], sums[2]}.store(row_as<Number>(p.out, row) + offset);
    });
    if (slot != kNoState) {
      float* to = state_column(p, slot, head, first_column);
      state.for_each(
          [&](float x, int key, int column) { to[true_column(column) * kSize + key] = x; });
    }
    chunk = next, next = after_next;
  }
}

}  // namespace

bool can_go_in_chunks(const Delta& p) {
  return p.key_size <= kSize && p.key_size % 4 == 0 && p.value_size % 2 == 0 &&
         is_aligned(p.queries) && is_aligned(p.keys) && is_aligned(p.values);
}

int prepared_chunk_bytes() { return sizeof(PreparedChunk); }

void launch_delta_chunks(Queue& queue, const DeltaChunks& task, int runs, int chunks) {
  const Delta& p = task.delta;
  const double units = static_cast<double>(chunks) * p.value_heads;
  const double key_units = static_cast<double>(chunks) * p.key_heads, vectors = 4.0 * kRows * kSize;
  const double prepared = key_units * vectors + units * (sizeof(PreparedChunk) - vectors);
  // Warps that share a block share its copies of the chunks, if there are blocks enough.
  const int all_warps = runs * p.value_heads * p.column_blocks() * kDeltaBlockColumns / 16;
  const int warps = p.value_size % 128 == 0 && all_warps > 4 * queue.card().multiprocessors ? 8 : 2;
  with_form(p.out, [&]<class Number>(Number) {
    queue.launch(prepare_kernel<Number>,
                 {dim3(chunks, ceil_div(p.value_heads, kPreparingWarps)), kPreparingWarps * 32},
                 task,
                 {"delta rule, preparing chunks",
                  prepared + key_units * 2 * sizeof(Number) * kRows * p.key_size});
    queue.launch(
        warps == 8 ? scan_kernel<Number, 8> : scan_kernel<Number, 2>,
        {dim3(p.column_blocks() * kDeltaBlockColumns / 16 / warps, p.value_heads, runs), warps * 32,
         kStages * sizeof(StagedChunk)},
        task,
        {"delta rule by chunk", prepared + units * 2 * sizeof(Number) * kRows * p.value_size,
         units * kRows * p.value_size * (6.0 * kSize + 3 * kRows)});
  });
}

}  // namespace lanner::cuda
