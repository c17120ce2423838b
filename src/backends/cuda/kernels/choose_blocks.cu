// Chooses each row's blocks of keys, in float32: stores the keys of blocks that end in this step,
// scores every earlier block, and finds the best by their scores' bits. Bound by reading the keys
// once for each row, from L2 in a prompt.
#include <algorithm>

#include "backends/cuda/kernels/kv.cuh"
#include "backends/cuda/kernels/sparse.h"

namespace lanner::cuda {
namespace {

constexpr int kScoreThreads = 128, kHeadsAtOnce = 4, kSelectThreads = 512;

// Some of a step's rows, whose scores fit the scratch.
struct Slab {
  BlockChoice choice;
  int first_row, stride;
};

// The first four columns of a block's key; each further four lie a page's blocks on.
LANNER_DEVICE float4* key_of(const BlockChoice& p, const RowInfo& info, int block) {
  const int in_page = kPageTokens / p.out.tokens;
  const int64_t page = block_of(p.cache, info, block * p.out.tokens, 0);
  return reinterpret_cast<float4*>(p.cache.keys.data) + page * in_page * (p.cache.key_size / 4) +
         block % in_page;
}

LANNER_DEVICE int whole_blocks(const BlockChoice& p, const RowInfo& info) {
  return (info.position + 1) / p.out.tokens;
}

__global__ void store_kernel(const __grid_constant__ BlockChoice p, Stamp stamp) {
  __shared__ float2 turns[kMaxHeadSize / 2];
  let_next_kernel_start();
  const RowInfo info = p.rows[blockIdx.x];
  const int block = info.position / p.out.tokens, pairs = p.rope.pairs;
  RowInfo first = info;
  first.rope_time = first.rope_row = first.rope_column = block * p.out.tokens;
  compute_turns(p.rope, first, turns);
  __syncthreads();
  wait_for_inputs(stamp);
  if (block == whole_blocks(p, info)) return;
  const float* in = row_of(p.keys, blockIdx.x);
  auto* out = reinterpret_cast<float*>(key_of(p, info, block));
  for (int at = threadIdx.x; at < p.cache.key_size; at += blockDim.x) {
    out[at / 4 * 4 * (kPageTokens / p.out.tokens) + at % 4] = turned(in, at, turns, pairs);
  }
}

// A thread scores one block of one row.
__global__ void __launch_bounds__(kScoreThreads)
    score_kernel(const __grid_constant__ Slab slab, Stamp stamp) {
  extern __shared__ float4 queries[];  // padded with heads of zeros
  const BlockChoice& p = slab.choice;
  begin_kernel(stamp);
  const int row = slab.first_row + blockIdx.x, size = p.cache.key_size, fours = size / 4;
  const RowInfo info = p.rows[row];
  const int blocks = whole_blocks(p, info), block = blockIdx.y * kScoreThreads + threadIdx.x;
  if (blocks <= p.out.count || blockIdx.y * kScoreThreads >= blocks) return;
  for (int i = threadIdx.x; i < round_up(p.heads, kHeadsAtOnce) * size; i += kScoreThreads) {
    reinterpret_cast<float*>(queries)[i] = i < p.heads * size ? row_of(p.queries, row)[i] : 0;
  }
  __syncthreads();
  if (block >= blocks) return;

  const float4* key = key_of(p, info, block);
  const int in_page = kPageTokens / p.out.tokens;
  float score = 0;
  for (int first = 0; first < p.heads; first += kHeadsAtOnce) {
    float dots[kHeadsAtOnce] = {};
#pragma unroll 16
    for (int i = 0; i < fours; ++i) {
      const float4 k = key[i * in_page];
#pragma unroll
      for (int h = 0; h < kHeadsAtOnce; ++h) {
        const float4 q = queries[(first + h) * fours + i];
        dots[h] = fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, dots[h]))));
      }
    }
#pragma unroll
    for (const float dot : dots) score += dot > 0 ? dot : 0;
  }
  p.scores[int64_t{blockIdx.x} * slab.stride + block] = score;
}

// The sum of `x` over the block's earlier threads.
LANNER_DEVICE uint64_t sum_before(uint64_t x) {
  __shared__ uint64_t of_warp[kSelectThreads / 32];
  const int warp = warp_id();
  const uint64_t through = inclusive_warp_scan(x);
  __syncthreads();
  if (lane_id() == 31) of_warp[warp] = through;
  __syncthreads();
  uint64_t sum = through - x;
  for (int i = 0; i < warp; ++i) sum += of_warp[i];
  return sum;
}

// No score is negative, so their bits are in their order. The least chosen one is found a byte at a
// time; `wanted` are then still to be taken of those that equal it.
__global__ void __launch_bounds__(kSelectThreads)
    select_kernel(const __grid_constant__ Slab slab, Stamp stamp) {
  __shared__ int counts[256];
  __shared__ uint32_t least;
  __shared__ int wanted;
  const BlockChoice& p = slab.choice;
  begin_kernel(stamp);
  const int row = slab.first_row + blockIdx.x, blocks = whole_blocks(p, p.rows[row]);
  const int thread = threadIdx.x;
  float* out = row_of(p.out.list, row);
  if (blocks <= p.out.count) {
    for (int i = thread; i < p.out.count; i += kSelectThreads) out[i] = static_cast<float>(i);
    return;
  }

  const auto* scores =
      reinterpret_cast<const uint32_t*>(p.scores) + int64_t{blockIdx.x} * slab.stride;
  if (thread == 0) least = 0, wanted = p.out.count;
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (thread < 256) counts[thread] = 0;
    __syncthreads();
    const uint32_t prefix = least;
    const int left = wanted;
#pragma unroll 8
    for (int i = thread; i < blocks; i += kSelectThreads) {
      const uint32_t digit = (scores[i] ^ prefix) >> shift;
      if (digit < 256) atomicAdd(counts + digit, 1);
    }
    __syncthreads();
    const int count = thread < 256 ? counts[255 - thread] : 0;
    const auto above = static_cast<int>(sum_before(count));
    if (above < left && left <= above + count) {
      least = prefix | static_cast<uint32_t>(255 - thread) << shift, wanted = left - above;
    }
  }
  __syncthreads();

  const int each = ceil_div(blocks, kSelectThreads);
  const int first = thread * each, end = min(first + each, blocks);
  uint64_t found = 0;  // those above the least, and in the high half, those that equal it
  for (int i = first; i < end; ++i) {
    found += scores[i] == least ? uint64_t{1} << 32 : uint64_t{scores[i] > least};
  }
  found = sum_before(found);
  int ties = static_cast<int>(found >> 32);
  int next = static_cast<int>(found & 0xffffffff) + min(ties, wanted);
  for (int i = first; i < end; ++i) {
    if (scores[i] > least || (scores[i] == least && ties++ < wanted)) {
      out[next++] = static_cast<float>(i);
    }
  }
}

}  // namespace

void launch_block_choice(Queue& queue, const BlockChoice& p, int rows, int longest) {
  queue.launch(store_kernel, {dim3(rows), 128}, p, {"store blocks' keys"});
  const int blocks = longest / p.out.tokens, size = p.cache.key_size;
  const auto at_once = static_cast<int>(std::min<int64_t>(rows, p.score_floats / blocks));
  for (int first = 0; first < rows; first += at_once) {
    const Slab slab{p, first, blocks};
    const int count = std::min(at_once, rows - first);
    if (blocks > p.out.count) {
      queue.launch(score_kernel,
                   {dim3(count, ceil_div(blocks, kScoreThreads)), kScoreThreads,
                    4 * round_up(p.heads, kHeadsAtOnce) * size},
                   slab, {"score blocks"});
    }
    queue.launch(select_kernel, {dim3(count), kSelectThreads}, slab, {"choose blocks"});
  }
}

}  // namespace lanner::cuda
