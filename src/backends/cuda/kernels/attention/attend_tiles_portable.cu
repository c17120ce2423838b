// Attention for prefill on any card and any cache. Bound by the tensor cores. A block takes 64 rows
// of one head through their keys with an online softmax; values are fetched during the first
// product and the next keys during the second. Heads of 512 take two blocks, each for half of the
// values, since the sums would not fit in registers.

#include <algorithm>

#include "backends/cuda/kernels/attention/tile_softmax.cuh"

namespace lanner::cuda {
namespace {

constexpr int kRows = 64, kThreads = 128;

constexpr int tile_keys(int size) { return std::min(64, 8192 / size); }
constexpr int value_dims(int size) { return std::min(size, 256); }

// Starts bringing `Dims` elements, from `first_dim`, of `Keys` tokens to shared memory as bf16.
template <int Size, int Keys, int Dims>
LANNER_DEVICE void fetch(KvType type, const KvPool& pool, int64_t first_token, int first_dim,
                         uint4* to) {
  // The copy keeps the order of the pieces, so only whole atoms need to be found.
  const auto source = [&](int i) {
    return first_token * (Size / 8) + (i / Dims * Size + first_dim + i % Dims);
  };
  if (type == KvType::BF16) {
#pragma unroll
    for (int i = threadIdx.x; i < Keys * Dims / 8; i += kThreads) {
      copy16_async(shared_address(to + i), pool.data + source(i) * 16);
    }
  } else if (is_bytes(type)) {
#pragma unroll 4
    for (int i = threadIdx.x; i < Keys * Dims / 8; i += kThreads) {
      to[i] = load_piece(type, pool, source(i), first_token + i / Dims * 8 + i % 64 / 8);
    }
  } else {
#pragma unroll 1
    for (int i = threadIdx.x; i < Keys * Dims / 8; i += kThreads) {
      to[i] = load_converted(type, pool.data, source(i));
    }
  }
  commit_copies();
}

template <int Size>
__global__ void __launch_bounds__(kThreads)
    attend_kernel(const __grid_constant__ TileAttention task, Stamp stamp) {
  constexpr int kKeys = tile_keys(Size), kDims = value_dims(Size), kShares = Size / kDims;
  extern __shared__ uint4 memory[];
  uint4 *queries = memory, *keys = queries + kRows * Size / 8, *values = keys + kKeys * Size / 8;
  const Attention& p = task.attention;
  const KvCache& cache = p.heads.cache;
  wait_for_inputs(stamp);

  QueryTile tile = task.tiles[blockIdx.z];
  tile = {tile.first_row + static_cast<int>(blockIdx.y) * kRows,
          min(kRows, tile.rows - static_cast<int>(blockIdx.y) * kRows)};
  if (tile.rows <= 0) return;
  const int head = blockIdx.x / kShares, first_dim = blockIdx.x % kShares * kDims;
  const int kv_head = head / (p.heads.query_heads / cache.heads), warp = warp_id();
  const RowInfo info = p.heads.rows[tile.first_row];
  const KeyRange range = visible_keys(p, info, tile.rows);
  const auto token_of = [&](int key) {
    return block_of(cache, info, key, kv_head) * kPageTokens + key % kPageTokens;
  };

  for (int i = threadIdx.x; i < kRows * Size / 8; i += kThreads) {
    const int row = i / (Size / 8), piece = i % (Size / 8);
    copy16_async(shared_address(queries + piece_index<Size>(row, piece)),
                 query_piece<Size>(p.heads, tile, row, head, piece));
  }
  int first_key = range.first / kKeys * kKeys;
  fetch<Size, kKeys, Size>(cache.type, cache.keys, token_of(first_key), 0, keys);

  TileSoftmax<kKeys> softmax(p, tile, info, warp * 16, head);
  float sums[kDims / 2] = {};
  const int lane = lane_id();
  for (; first_key < range.end; first_key += kKeys) {
    wait_for_copies<0>();
    __syncthreads();
    fetch<Size, kKeys, kDims>(cache.type, cache.values, token_of(first_key), first_dim, values);
    float scores[kKeys / 2] = {};
#pragma unroll
    for (int step = 0; step < Size / 16; ++step) {
      uint32_t a[4], b[4];
      load_matrices(a, shared_address(queries + piece_index<Size>(warp * 16 + lane % 16,
                                                                  step * 2 + lane / 16)));
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) {
        load_matrices(b, shared_address(
                             keys + i * 2 * Size +
                             piece_index<Size>(lane / 16 * 8 + lane % 8, step * 2 + lane / 8 % 2)));
        mma(scores + i * 8, a, b[0], b[1]);
        mma(scores + i * 8 + 4, a, b[2], b[3]);
      }
    }

    wait_for_copies<0>();
    __syncthreads();
    if (first_key + kKeys < range.end) {
      fetch<Size, kKeys, Size>(cache.type, cache.keys, token_of(first_key + kKeys), 0, keys);
    }
    softmax.exponentiate(scores, first_key);
    softmax.rescale(sums);
    uint32_t weights[kKeys / 16][4];
    softmax.to_operand(scores, weights);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int i = 0; i < kDims / 16; ++i) {
        uint32_t b[4];
        load_matrices_transposed(b,
                                 shared_address(values + step * 2 * kDims +
                                                piece_index<kDims>(lane % 16, i * 2 + lane / 16)));
        mma(sums + i * 8, weights[step], b[0], b[1]);
        mma(sums + i * 8 + 4, weights[step], b[2], b[3]);
      }
    }
  }
  softmax.store(sums, first_dim);
}

}  // namespace

void launch_tile_attention_portable(Queue& queue, const TileAttention& task, const Work& work) {
  const Heads& heads = task.attention.heads;
  with_head_size(heads.cache.size, [&](auto size) {
    const dim3 blocks(heads.query_heads * size / value_dims(size), kQueryTileRows / kRows,
                      task.tile_count);
    const int shared_bytes = 2 * (kRows * size + tile_keys(size) * (size + value_dims(size)));
    queue.launch(attend_kernel<size>, {blocks, kThreads, shared_bytes}, task, work);
  });
}

}  // namespace lanner::cuda
