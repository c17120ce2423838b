// The selective scan for prefill, as products over chunks of 32 rows. It is bound by the chain of
// products from one chunk's state to the next.
//
// With S the state before a chunk, d the steps, G[i] the decay from its start through row i, and
// D[i][j] = d[j] G[i] / G[j] for j <= i:
//
//   out = G Q S + P V        P = D . Q K'
//   S = G[last] S + K' (D[last] V)
//
// A first kernel rounds Q and K and makes P, for all chunks at once. In the second, a warp keeps 16
// columns of the state as float32 sums, and two other warps only fetch. Operands are bf16, since
// nothing here is normalized and a state can pass f16's range.

#include "backends/cuda/kernels/recurrent/scan.cuh"
#include "backends/cuda/kernels/recurrent/strip.cuh"

namespace lanner::cuda {
namespace {

constexpr int kRows = kDeltaChunkRows, kSize = kChunkedKeySize, kColumns = kDeltaBlockColumns;
constexpr int kPreparingWarps = 8, kMultiplyingWarps = kColumns / 16, kFetchingThreads = 64;
constexpr int kScanThreads = kMultiplyingWarps * 32 + kFetchingThreads, kStages = 3;

using State = Strip<Bf16, kSize>;
using ByRow = Strip<Bf16, kRows>;

// Rows are padded so that eight of them lie in different banks.
struct alignas(16) GroupChunk {
  uint16_t queries[kRows][kSize + 8], keys[kRows][kSize + 8];
};
struct alignas(16) HeadChunk {
  uint16_t scores[kRows][kRows + 8];       // P
  float from_start[kRows], to_end[kRows];  // G and D[last]
  DeltaChunk rows;
  int save;  // the slot that gets the state after it
};

struct Stage {
  GroupChunk group;
  HeadChunk head;
  float values[kRows][kColumns + 4];
};

// A chunk's groups come first, and then its heads.
constexpr int64_t chunk_bytes(const Scan& p) {
  return p.groups * sizeof(GroupChunk) + p.heads * sizeof(HeadChunk);
}
LANNER_DEVICE GroupChunk* groups_of(const ScanChunks& task, int chunk) {
  return reinterpret_cast<GroupChunk*>(task.prepared + chunk * chunk_bytes(task.scan));
}
LANNER_DEVICE HeadChunk* heads_of(const ScanChunks& task, int chunk) {
  return reinterpret_cast<HeadChunk*>(groups_of(task, chunk) + task.scan.groups);
}

LANNER_DEVICE void round_vectors(const Scan& p, DeltaChunk chunk, GroupChunk& shared,
                                 GroupChunk& out) {
  constexpr int kRounds = kRows / kPreparingWarps;
  const int at = lane_id() * 4, column = blockIdx.y * p.key_size + at;
  float4 queries[kRounds] = {}, keys[kRounds] = {};
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int row = i * kPreparingWarps + threadIdx.x / 32;
    if (row >= chunk.rows || at >= p.key_size) continue;
    queries[i] = *reinterpret_cast<float4*>(row_of(p.queries, chunk.first_row + row) + column);
    keys[i] = *reinterpret_cast<float4*>(row_of(p.keys, chunk.first_row + row) + column);
  }
  const auto store = [](float4 x, uint16_t& first, uint16_t& second) {
    reinterpret_cast<uint2&>(first) =
        reinterpret_cast<uint2&>(second) = {to_bf16_pair(x.x, x.y), to_bf16_pair(x.z, x.w)};
  };
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int row = i * kPreparingWarps + threadIdx.x / 32;
    store(queries[i], shared.queries[row][at], out.queries[row][at]);
    store(keys[i], shared.keys[row][at], out.keys[row][at]);
  }
}

// A block takes one chunk of one group, and each of its warps some of the group's heads.
__global__ void __launch_bounds__(kPreparingWarps * 32)
    prepare_kernel(const __grid_constant__ ScanChunks task, Stamp stamp) {
  __shared__ GroupChunk vectors;
  const Scan& p = task.scan;
  const DeltaChunk chunk = task.chunks[blockIdx.x];
  const int save = p.rows[chunk.first_row + chunk.rows - 1].save;
  const int lane = lane_id(), warp = warp_id(), heads = p.heads / p.groups;
  begin_kernel(stamp);
  round_vectors(p, chunk, vectors, groups_of(task, blockIdx.x)[blockIdx.y]);
  __syncthreads();

  ByRow dots[kRows / 16];
#pragma unroll
  for (int i = 0; i < kRows / 16 * kSize / 16; ++i) {
    const int tile = i % (kRows / 16), step = i / (kRows / 16);
    uint32_t a[4];
    load_matrices(
        a, shared_address(&vectors.queries[tile * 16 + lane % 16][step * 16 + lane / 16 * 8]));
    dots[tile].add(a, vectors.keys, step);
  }

  for (int own = warp; own < heads; own += kPreparingWarps) {
    const int head = blockIdx.y * heads + own;
    HeadChunk& out = heads_of(task, blockIdx.x)[head];
    // A padding row neither decays nor changes the state. Below e^-100 a decay is zero anyway, and
    // the floor keeps the differences of the sums precise.
    const float step = lane < chunk.rows ? step_of(p, chunk.first_row + lane, head) : 0;
    const float log = inclusive_warp_scan(fmaxf(p.rates[head] * step, -100));
    const auto log_of = [&](int row) { return __shfl_sync(kAllLanes, log, row); };
    out.from_start[lane] = __expf(log);
    out.to_end[lane] = step * __expf(log_of(kRows - 1) - log);
    if (lane == 0) out.rows = chunk, out.save = save;
#pragma unroll
    for (int tile = 0; tile < kRows / 16; ++tile) {
      ByRow scores = dots[tile];
      scores.for_each([&](float& x, int j, int row) {
        const int i = tile * 16 + row;
        const float weight = __shfl_sync(kAllLanes, step, j) * __expf(log_of(i) - log_of(j));
        x = j <= i ? x * weight : 0;
      });
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) {
        const float* two = scores.sums[i / 2] + i % 2 * 2;
        uint16_t& to = out.scores[tile * 16 + lane / 4 + i % 2 * 8][i / 2 * 8 + lane % 4 * 2];
        reinterpret_cast<uint32_t&>(to) = to_bf16_pair(two[0], two[1]);
      }
    }
  }
}

template <class T>
LANNER_DEVICE void start_copy(T& to, const T& from) {
#pragma unroll
  for (int at = 0; at < sizeof(T); at += kFetchingThreads * 16) {
    const int own = at + threadIdx.x % kFetchingThreads * 16;
    if (own >= sizeof(T)) break;
    copy16_async(shared_address(&to) + own, reinterpret_cast<const uint8_t*>(&from) + own);
  }
}

// Values that the chunk or the head lacks are zeros.
LANNER_DEVICE void start_values(const Scan& p, DeltaChunk chunk, Stage& stage) {
  constexpr int kFours = kColumns / 4, kRowsAtOnce = kFetchingThreads / kFours;
  const int own = threadIdx.x % kFours * 4, column = blockIdx.x * kColumns + own;
#pragma unroll
  for (int first = 0; first < kRows; first += kRowsAtOnce) {
    const int row = first + threadIdx.x % kFetchingThreads / kFours;
    copy16_async_cached(shared_address(&stage.values[row][own]),
                        row_of(p.values, chunk.first_row + min(row, chunk.rows - 1)) +
                            blockIdx.y * p.value_size + min(column, p.value_size - 4),
                        row < chunk.rows && column < p.value_size);
  }
}

// The two kinds of warp meet once for each chunk, when it has arrived and the last is done with.
LANNER_DEVICE void meet() { asm volatile("bar.sync 1, %0;" ::"n"(kScanThreads) : "memory"); }

LANNER_DEVICE void fetch_chunks(const ScanChunks& task, const DeltaRun& run, Stage* ring) {
  const Scan& p = task.scan;
  const int head = blockIdx.y, group = head / (p.heads / p.groups);
  DeltaChunk chunk = task.chunks[run.first_chunk];
  wait_for_inputs(nullptr);
#pragma unroll 1
  for (int index = 0; index < run.chunks + kStages - 1; ++index) {
    if (index >= kStages - 1) {
      wait_for_copies<kStages - 2>();
      meet();
    }
    if (index < run.chunks) {
      Stage& stage = ring[index % kStages];
      start_values(p, chunk, stage);
      chunk = task.chunks[run.first_chunk + min(index + 1, run.chunks - 1)];
      start_copy(stage.group, groups_of(task, run.first_chunk + index)[group]);
      start_copy(stage.head, heads_of(task, run.first_chunk + index)[head]);
    }
    commit_copies();
  }
}

// Takes the state past one chunk, and returns the outputs.
LANNER_DEVICE ByRow advance(State& state, const Stage& stage, int first_column, float skip) {
  const HeadChunk& head = stage.head;
  ByRow values, out;
  values.for_each(
      [&](float& x, int row, int column) { x = stage.values[row][first_column + column]; });
  uint32_t a[4];
#pragma unroll
  for (int step = 0; step < kSize / 16; ++step) {
    state.round(step, a);
    out.add(a, stage.group.queries, step);
  }
  const float* value = values.sums[0];
  out.for_each([&](float& x, int row, int) { x = fmaf(x, head.from_start[row], skip * *value++); });
#pragma unroll
  for (int step = 0; step < kRows / 16; ++step) {
    values.round(step, a);
    out.add(a, head.scores, step, step);
  }

  const float decay = head.from_start[kRows - 1];
  state.for_each([&](float& x, int, int) { x *= decay; });
  values.for_each([&](float& x, int row, int) { x *= head.to_end[row]; });
#pragma unroll
  for (int step = 0; step < kRows / 16; ++step) {
    values.round(step, a);
    state.add_rows(a, stage.group.keys, step);
  }
  return out;
}

__global__ void __launch_bounds__(kScanThreads)
    scan_kernel(const __grid_constant__ ScanChunks task, Stamp stamp) {
  extern __shared__ Stage ring[];
  const Scan& p = task.scan;
  const DeltaRun run = task.runs[blockIdx.z];
  const int warp = warp_id();
  if (warp >= kMultiplyingWarps) return fetch_chunks(task, run, ring);

  const int head = blockIdx.y, first_column = blockIdx.x * kColumns + warp * 16;
  const int columns = p.value_size - first_column;
  const float skip = p.skips[head];
  State state;
  if (const int slot = p.rows[run.first_row].state; slot != kNoState) {
    const float* from = p.state_column(slot, head, first_column);
    state.for_each([&](float& x, int key, int column) { x = from[column * kSize + key]; });
  }
  wait_for_inputs(stamp);
#pragma unroll 1
  for (int index = 0; index < run.chunks; ++index) {
    meet();
    const Stage& stage = ring[index % kStages];
    const DeltaChunk chunk = stage.head.rows;
    float* out = row_of(p.out, chunk.first_row) + head * p.value_size + first_column;
    advance(state, stage, warp * 16, skip).for_each([&](float x, int row, int column) {
      if (row < chunk.rows && column < columns) out[row * p.out.stride + column] = x;
    });
    if (const int slot = stage.head.save; slot != kNoState) {
      float* to = p.state_column(slot, head, first_column);
      state.for_each([&](float x, int key, int column) { to[column * kSize + key] = x; });
    }
  }
}

}  // namespace

bool can_go_in_chunks(const Scan& p) {
  return p.key_size <= kSize && p.key_size % 4 == 0 && p.value_size % 4 == 0 &&
         is_aligned(p.queries) && is_aligned(p.keys) && is_aligned(p.values);
}

int64_t prepared_chunk_bytes(const Scan& p) { return chunk_bytes(p); }

void launch_scan_chunks(Queue& queue, const ScanChunks& task, int runs, int chunks) {
  const Scan& p = task.scan;
  const double prepared = static_cast<double>(chunks) * chunk_bytes(p);
  const double values = 1.0 * chunks * kRows * p.heads * p.value_size;
  queue.launch(prepare_kernel, {dim3(chunks, p.groups), kPreparingWarps * 32}, task,
               {"selective scan, preparing chunks",
                prepared + 8.0 * chunks * kRows * p.groups * p.key_size});
  queue.launch(
      scan_kernel, {dim3(p.column_blocks(), p.heads, runs), kScanThreads, kStages * sizeof(Stage)},
      task, {"selective scan by chunk", prepared + 8 * values, values * (4 * kSize + kRows)});
}

}  // namespace lanner::cuda
