// Attention for decode. Reads each key and value once for all of its query heads, and is bound by
// that. A block takes one row, one KV head and a span of keys.

#include "backends/cuda/kernels/attention/spans.cuh"
#include "backends/cuda/kernels/attention/strands.cuh"

namespace lanner::cuda {
namespace {

// In a batch a warp takes two strands, so that twice as many blocks start and end together.
constexpr int kBatchWarps = 4;

template <int Size, Reading R, int Warps>
__global__ void __launch_bounds__(Warps * 32, 2 * strands_for(Size) / Warps)
    attend_kernel(const __grid_constant__ SpanLaunch launch, Stamp stamp) {
  constexpr int kStrands = strands_for(Size), kTileKeys = Strand<Size, R>::kTileKeys;
  __shared__ uint4 queries[kOctet][Size / 8 + 4];
  __shared__ float2 turns[Size / 2];
  __shared__ float sinks[kOctet];
  __shared__ Exchange<Size> exchange;
  const Attention& p = launch.task.attention;
  const KvCache& cache = p.heads.cache;
  let_next_kernel_start();

  const int warp = warp_id(), span = blockIdx.y;
  const int group = p.heads.query_heads / cache.heads, shares = ceil_div(group, kOctet);
  const int kv_head = blockIdx.x / shares, first_in_group = blockIdx.x % shares * kOctet;
  const int first_head = kv_head * group + first_in_group;
  const int heads = min(kOctet, group - first_in_group);
  const int row = launch.run_at(blockIdx.z).first_row;
  const RowInfo info = p.heads.rows[row];
  const KeyRange keys = visible_keys(p, info);
  const Cut cut = launch.cut(info, 1);
  if (span >= cut.spans) return;
  const int first_tile = cut.first_tile<kTileKeys>(span);
  const int end_tile = cut.first_tile<kTileKeys>(span + 1);
  int tile = first_tile + warp;
  // A tile behind the window may have no page, and any other will do for it.
  const auto block_at = [&](int tile) {
    return block_of(cache, info, max(min(tile, end_tile - 1) * kTileKeys, keys.first), kv_head);
  };

  int64_t block = block_at(tile);
  const int64_t last_block = block_at(end_tile);
  if (tile < end_tile) CachedTile<Size, R>(cache, block, tile).prefetch();
  const int own = min(lane_id() / 4, heads - 1);  // spare lanes repeat the last head
  const float slope = p.slopes ? p.slopes[first_head + own] : 0;
  if (threadIdx.x < heads) sinks[threadIdx.x] = sink_of(p, first_head + threadIdx.x);
  compute_turns(p.heads.rope, info, turns);
  if (threadIdx.x * 8 < cache.key_size) {
    if (p.heads.query_norm.gain) prefetch_to_l1(p.heads.query_norm.gain + threadIdx.x * 8);
    if (p.heads.key_norm.gain) prefetch_to_l1(p.heads.key_norm.gain + threadIdx.x * 8);
  }
  __syncthreads();
  wait_for_inputs(stamp);

  // The last span holds the new key, and its block writes that before reading it back.
  const int writes = p.heads.keys.data && span == cut.spans - 1 ? 2 : 0;
  if (heads + writes > Warps) {  // some warps take a second head, and should not wait again
    const float* in = row_of(p.heads.queries, row) + first_head * cache.key_size;
    for (int i = threadIdx.x * 8; i < heads * cache.key_size; i += Warps * 32 * 8)
      prefetch_to_l1(in + i);
  }
  for (int i = warp; i < heads + writes; i += Warps) {
    if (i < writes) {
      write_head<Size>(p.heads, i, row, kv_head, last_block, info.position, turns);
    } else {
      query_head<Size>(p.heads, row, first_head + i - writes, turns)
          .store_bf16(reinterpret_cast<uint16_t*>(queries[i - writes]));
    }
  }
  __syncthreads();

  Strand<Size, R> sums;
  const bool plain = has_plain_scores(p);
#pragma unroll 1
  for (int turn = 0, strand = warp; turn < kStrands / Warps; ++turn, strand += Warps) {
    sums = {};
    for (tile = first_tile + strand; tile < end_tile; tile += kStrands) {
      const bool ends_strand = Warps < kStrands && tile + kStrands >= end_tile;
      const int64_t next_block =
          block_at(ends_strand ? first_tile + strand + Warps : tile + kStrands);
      const int first_key = tile * kTileKeys;
      sums.add_tile(
          CachedTile<Size, R>(cache, block, tile),
          [&](int, int i) { return queries[own][4 * i + lane_id() % 4]; },
          [&](int, auto for_each_key) {
            score_tile(p, plain, keys, first_key, for_each_key, [&](float dot, int key) {
              return full_score(p, dot, info, row, slope, key);
            });
          });
      block = next_block;
    }
    sums.finish();
    exchange.put(sums.octets[0], strand, heads);
  }

  exchange.template merge<Warps>(
      sums.octets[0], heads, [&](int own_head, int pair, float2 y, float largest, float sum) {
        const int head = first_head + own_head;
        if (cut.spans == 1) {
          const float factor = softmax_factor(sinks[own_head], largest, sum);
          return store_attended(p, row, head, 2 * pair, {y.x * factor, y.y * factor});
        }
        float2* partial = launch.partial_of(blockIdx.z, head, span);
        partial[pair] = y;
        if (pair == 0) partial[Size / 2] = {largest, sum};
      });
}

template <int Size, Reading R, int Warps>
SpanKernel kernel_with() {
  return {attend_kernel<Size, R, Warps>, Warps, kOctet};
}

// A converted cache only has to be right, so it has one kernel.
template <int Size, Reading R>
SpanKernel kernel_for(bool crowded) {
  if constexpr (R != Reading::Converted) {
    if (crowded) return kernel_with<Size, R, kBatchWarps>();
  }
  return kernel_with<Size, R, strands_for(Size)>();
}

}  // namespace

SpanKernel row_kernel(const KvCache& cache, bool crowded) {
  SpanKernel kernel{};
  with_head_size(cache.size, [&](auto size) {
    kernel = with_reading(cache.type, [&](auto reading) {
      return kernel_for<decltype(size)::value, decltype(reading)::value>(crowded);
    });
  });
  return kernel;
}

}  // namespace lanner::cuda
