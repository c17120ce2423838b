// Chooses each row's blocks of keys, in float32: stores the keys of blocks that end in this step,
// scores every earlier block, and finds the best by their scores' bits. Decode is bound by reading
// the keys, and a prompt, whose rows share those reads, by its multiplications.
#include <algorithm>

#include "backends/cuda/kernels/attention/kv.cuh"
#include "backends/cuda/kernels/attention/sparse.h"

namespace lanner::cuda {
namespace {

constexpr int kScoreThreads = 128, kHeadsAtOnce = 4, kSelectThreads = 512;

// Some of a step's rows, whose scores fit the scratch.
struct Slab {
  BlockChoice choice;
  int first_row, rows, stride;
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

// A thread scores `Blocks` blocks for `Rows` rows of one sequence. Every form adds in one order.
template <int Rows, int Blocks>
LANNER_DEVICE void score_rows(const Slab& slab, int first_row, int rows, Stamp stamp) {
  extern __shared__ float4 queries[];  // [row][head]; those that are lacking are zeros
  const BlockChoice& p = slab.choice;
  const int size = p.cache.key_size, fours = size / 4, in_page = kPageTokens / p.out.tokens;
  const RowInfo last = p.rows[slab.first_row + first_row + rows - 1];
  const int blocks = whole_blocks(p, last), first_block = blockIdx.y * kScoreThreads * Blocks;
  if (blocks <= p.out.count || first_block >= blocks) return wait_for_inputs(stamp);
  const auto own_block = [&](int i) { return first_block + i * kScoreThreads + int(threadIdx.x); };
  const float4* keys[Blocks];
#pragma unroll
  for (int i = 0; i < Blocks; ++i) keys[i] = key_of(p, last, min(own_block(i), blocks - 1));
  for (int i = threadIdx.x % 4; Rows == 1 && i < fours; i += 4)
    prefetch_to_l2(keys[0] + i * in_page);
  wait_for_inputs(stamp);

  float scores[Blocks][Rows] = {};
  for (int first_head = 0; first_head < p.heads; first_head += kHeadsAtOnce) {
    __syncthreads();
    for (int i = threadIdx.x; i < kHeadsAtOnce * size; i += kScoreThreads) {
      const int column = first_head * size + i;
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const float* in = row_of(p.queries, slab.first_row + first_row + min(row, rows - 1));
        reinterpret_cast<float*>(queries)[row * kHeadsAtOnce * size + i] =
            column < p.heads * size ? in[column] : 0;
      }
    }
    __syncthreads();
    float dots[Blocks][Rows * kHeadsAtOnce] = {};
#pragma unroll(Rows == 1 ? 16 : 2)
    for (int i = 0; i < fours; ++i) {
      float4 k[Blocks];
#pragma unroll
      for (int b = 0; b < Blocks; ++b) k[b] = keys[b][i * in_page];
#pragma unroll
      for (int j = 0; j < Rows * kHeadsAtOnce * Blocks; ++j) {
        const float4 q = queries[j / Blocks * fours + i], key = k[j % Blocks];
        float& dot = dots[j % Blocks][j / Blocks];
        dot = fmaf(q.w, key.w, fmaf(q.z, key.z, fmaf(q.y, key.y, fmaf(q.x, key.x, dot))));
      }
    }
#pragma unroll
    for (int j = 0; j < Rows * kHeadsAtOnce * Blocks; ++j) {
      const float dot = dots[j % Blocks][j / Blocks];
      scores[j % Blocks][j / Blocks / kHeadsAtOnce] += dot > 0 ? dot : 0;
    }
  }
#pragma unroll
  for (int j = 0; j < Rows * Blocks; ++j) {
    const int row = j / Blocks, block = own_block(j % Blocks);
    if (row >= rows || block >= blocks) continue;
    p.scores[int64_t{first_row + row} * slab.stride + block] = scores[j % Blocks][row];
  }
}

template <int Rows, int Blocks>
__global__ void __launch_bounds__(kScoreThreads, 3)
    score_kernel(const __grid_constant__ Slab slab, Stamp stamp) {
  let_next_kernel_start();
  const int end = min(static_cast<int>(blockIdx.x + 1) * Rows, slab.rows);
  for (int row = blockIdx.x * Rows; row < end;) {
    const RowInfo& info = slab.choice.rows[slab.first_row + row];
    const int rows = min(end - row, info.end_position - info.position);
    score_rows<Rows, Blocks>(slab, row, rows, row == 0 ? stamp : nullptr);
    row += rows;
  }
}

template <int Rows, int Blocks>
void launch_scores(Queue& queue, const Slab& slab) {
  const BlockChoice& p = slab.choice;
  const dim3 blocks(ceil_div(slab.rows, Rows), ceil_div(slab.stride, kScoreThreads * Blocks));
  queue.launch(score_kernel<Rows, Blocks>,
               {blocks, kScoreThreads, 4 * Rows * kHeadsAtOnce * p.cache.key_size}, slab,
               {"score blocks"});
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

__global__ void mark_kernel(const BlockMarks p, Stamp stamp) {
  extern __shared__ uint32_t bits[];
  const int row = blockIdx.x, tokens = p.blocks.tokens;
  const int unfinished = (p.rows[row].position + 1) / tokens;
  for (int i = threadIdx.x; i < p.out.words; i += blockDim.x) bits[i] = 0;
  __syncthreads();
  begin_kernel(stamp);
  for (int i = threadIdx.x; i <= p.blocks.count; i += blockDim.x) {
    const int block =
        i < p.blocks.count ? static_cast<int>(row_of(p.blocks.list, row)[i]) : unfinished;
    const int key = block * tokens;
    if (key / 32 < p.out.words) atomicOr(bits + key / 32, ((1U << tokens) - 1) << key % 32);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < p.out.words; i += blockDim.x) {
    p.out.data[int64_t{row} * p.out.words + i] = bits[i];
  }
}

}  // namespace

void launch_block_marks(Queue& queue, const BlockMarks& marks, int rows) {
  queue.launch(mark_kernel, {dim3(rows), 128, 4 * marks.out.words}, marks, {"mark chosen keys"});
}

void launch_block_choice(Queue& queue, const BlockChoice& p, int rows, int sequences, int longest) {
  queue.launch(store_kernel, {dim3(rows), 128}, p, {"store blocks' keys"});
  const int blocks = longest / p.out.tokens;
  const auto at_once = static_cast<int>(std::min<int64_t>(rows, p.score_floats / blocks));
  for (int first = 0; first < rows; first += at_once) {
    const int count = std::min(at_once, rows - first);
    const Slab slab{p, first, count, blocks};
    if (blocks > p.out.count) {
      (rows >= 8 * sequences ? launch_scores<8, 2> : launch_scores<1, 1>)(queue, slab);
    }
    queue.launch(select_kernel, {dim3(count), kSelectThreads}, slab, {"choose blocks"});
  }
}

}  // namespace lanner::cuda
