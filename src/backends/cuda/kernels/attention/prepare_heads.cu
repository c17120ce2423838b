// Norms, rope and the cache write: a warp to a head. Reads each projection once and is bound by
// that. Decode does the same work inside its attention kernel.

#include <algorithm>

#include "backends/cuda/kernels/attention/kv.cuh"

namespace lanner::cuda {
namespace {

constexpr int kWarps = 8;

constexpr int query_count(const Heads& p) { return p.ready_queries ? p.query_heads : 0; }
constexpr int write_count(const Heads& p) { return p.keys.data ? 2 * p.cache.heads : 0; }

// `Size` is that of queries and keys. `Whole` heads have no padding and turn in full, which
// takes a third of the instructions.
template <class Number, int Size, int ValueSize = Size, bool Whole = false>
__global__ void __launch_bounds__(kWarps * 32) prepare_kernel(Heads p, Stamp stamp) {
  __shared__ float2 turns[Size / 2];
  if (Whole) p.cache.key_size = p.cache.value_size = Size, p.rope.pairs = Size / 2;
  let_next_kernel_start();
  const int row = blockIdx.x;
  const RowInfo info = p.rows[row];
  compute_turns(p.rope, info, turns);
  const int64_t block = block_of(p.cache, info, info.position, 0);
  __syncthreads();
  wait_for_inputs(stamp);
  if (row == 0 && blockIdx.y == 0) clear_arrivals(p);
  if (gridDim.y == 1) {
    const KvCache& cache = p.cache;
    prefetch_row(row_of(p.queries, row), sizeof(Number) * query_count(p) * cache.key_size);
    prefetch_row(row_of(p.keys, row), sizeof(Number) / 2 * write_count(p) * cache.key_size);
    prefetch_row(row_of(p.values, row), sizeof(Number) / 2 * write_count(p) * cache.value_size);
  }
  int i = blockIdx.y * kWarps + warp_id();
  for (; i < query_count(p); i += gridDim.y * kWarps) {
    query_head<Size, Number>(p, row, i, turns)
        .store_bf16(p.ready_queries + (int64_t{row} * p.query_heads + i) * Size);
  }
  for (i -= query_count(p); i < write_count(p); i += gridDim.y * kWarps) {
    if (i % 2) {
      write_head<ValueSize, Number>(p, true, row, i / 2, block + i / 2, info.position, turns);
    } else {
      write_head<Size, Number>(p, false, row, i / 2, block + i / 2, info.position, turns);
    }
  }
}

__global__ void rotation_kernel(const Rotation p, Stamp stamp) {
  extern __shared__ float2 turns[];
  compute_turns(p.rope, p.rows[blockIdx.x], turns);
  __syncthreads();
  begin_kernel(stamp);
  const float* in = row_of(p.in, blockIdx.x);
  const int pairs = p.rope.pairs;
  for (int column = threadIdx.x; column < p.width; column += blockDim.x) {
    const int at = column % p.head_size;
    row_of(p.out, blockIdx.x)[column] = turned(in + column - at, at, turns, pairs);
  }
}

}  // namespace

void launch_prepare_heads(Queue& queue, const Heads& p, int rows) {
  const int heads = query_count(p) + write_count(p);
  if (heads == 0) return;
  const Work work{"rope and cache write",
                  (p.queries.is_bf16 ? 4.0 : 6.0) * rows * heads * p.cache.padded_key_size()};
  if (has_many_rows(queue, rows) && can_prepare_many(p))
    return launch_prepare_many(queue, p, rows, work);
  const int blocks_for_row =
      std::clamp(queue.card().multiprocessors / rows, 1, ceil_div(heads, kWarps));
  with_head_size(p.cache.size, [&](auto size) {
    const bool whole =
        p.cache.key_size == size && p.cache.value_size == size && 2 * p.rope.pairs == size;
    queue.launch(p.cache.is_latent   ? prepare_kernel<float, kLatentKeySize, kMaxHeadSize>
                 : p.queries.is_bf16 ? prepare_kernel<__nv_bfloat16, size>
                 : whole             ? prepare_kernel<float, size, size, size <= 128>
                                     : prepare_kernel<float, size>,
                 {dim3(rows, blocks_for_row), kWarps * 32}, p, work);
  });
}

void launch_rotation(Queue& queue, const Rotation& p, int rows) {
  queue.launch(rotation_kernel, {dim3(rows), 256, p.rope.pairs * 8}, p,
               {"rope", 8.0 * rows * p.width});
}

}  // namespace lanner::cuda
