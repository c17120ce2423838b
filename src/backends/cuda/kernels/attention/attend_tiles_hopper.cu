// Attention for prefill on Hopper. Bound by the tensor cores, and with heads of 64 by exponentials.
//
// Blocks stay resident and loop over (tile, head) jobs, longest first. One warp fetches queries,
// and whole pages of keys and values by bulk copy, running ahead into the next job. Two warpgroups
// take 64 rows each. In its turn, a warpgroup starts the next keys' scores and the last keys'
// values together. It computes the softmax while the values, and then the other's, are being
// multiplied.
//
// Unless widen_pages.cu has copied it, a cache of bytes comes through the registers of the whole
// fetching warpgroup, which widens it.

#include <algorithm>

#include "backends/cuda/kernels/attention/tile_softmax.cuh"
#include "backends/cuda/kernels/hopper.cuh"

namespace lanner::cuda {
namespace {

constexpr int kConsumerWarps = 8, kThreads = kConsumerWarps * 32 + 128;
constexpr int kNarrowSize = 80;  // vision towers have heads of 72 or 80

constexpr int tile_keys(int size) { return size <= 128 ? 128 : 64; }
constexpr int stages_for(int size) { return size <= 128 ? 3 : 2; }
constexpr int shared_bytes(int size) {
  return 2 * size * (kQueryTileRows + 2 * stages_for(size) * tile_keys(size)) + 1024;
}

#ifdef LANNER_HOPPER
// Keys or values in shared memory. Tiles are counted over all of a block's jobs.
template <int Size>
struct TileRing {
  static constexpr int kTileBytes = tile_keys(Size) * Size * 2, kStages = stages_for(Size);
  uint8_t* memory;
  Barrier *full, *empty;

  LANNER_DEVICE uint8_t* at(unsigned tile) const { return memory + tile % kStages * kTileBytes; }
  LANNER_DEVICE uint64_t wait(unsigned tile) const {
    full[tile % kStages].wait(tile / kStages % 2);
    return describe_matrix(at(tile), Size * 16);
  }
  LANNER_DEVICE void release(unsigned tile) const {
    if (lane_id() == 0) empty[tile % kStages].arrive();
  }
  // A warp's quarter of a tile, from `token` of a pool of bytes.
  LANNER_DEVICE void widen_into(unsigned tile, KvType type, const KvPool& pool,
                                int64_t token) const {
    constexpr int kTokens = tile_keys(Size) / 4, kPieces = kTokens * Size / 8;
    const uint2* from = reinterpret_cast<const uint2*>(pool.data + token * Size) + lane_id();
    uint2 bytes[kPieces / 32];
#pragma unroll
    for (int i = 0; i < kPieces / 32; ++i) bytes[i] = __ldcg(from + 32 * i);
    const float own = __ldcg(pool.scales + token + lane_id() % kTokens);
    empty[tile % kStages].wait(tile / kStages % 2 ^ 1);
    uint4* to = reinterpret_cast<uint4*>(at(tile)) + threadIdx.x / 32 % 4 * kPieces + lane_id();
    const auto store_all = [&](KvType known) {
      const uint32_t pair = to_bf16_pair(own, own);
#pragma unroll
      for (int i = 0; i < kPieces / 32; ++i) {
        const int owner = 32 * i / Size * 8 + i % 2 * 4 + lane_id() / 8;
        to[32 * i] = times(widen(known, bytes[i]), __shfl_sync(kAllLanes, pair, owner));
      }
    };
    type == KvType::Q8 ? store_all(KvType::Q8) : store_all(KvType::FP8);
    fence_shared_writes();
    __syncwarp();
    if (lane_id() == 0) full[tile % kStages].arrive();
  }
  // Lane i copies the tile's i-th page, from `block`.
  LANNER_DEVICE void fill(unsigned tile, const KvPool& pool, int64_t block) const {
    constexpr int kPageBytes = kPageTokens * Size * 2;
    empty[tile % kStages].wait(tile / kStages % 2 ^ 1);
    if (lane_id() == 0) full[tile % kStages].arrive_expecting(kTileBytes);
    __syncwarp();
    if (lane_id() < kTileBytes / kPageBytes) {
      copy_bulk(at(tile) + lane_id() * kPageBytes, pool.data + block * kPageBytes, kPageBytes,
                full[tile % kStages]);
    }
  }
};

struct Job {
  QueryTile tile;
  int head;
  RowInfo info;
  int first_key, end_key;
};

template <int Size>
struct Shared {
  uint4* queries;
  Job* job;  // comes with its queries, since finding it takes two trips to memory
  Barrier *queries_full, *queries_empty;
  TileRing<Size> keys, values;
};

// Blocks take jobs forwards and backwards in turn, which evens out their lengths. Negative after
// the last.
LANNER_DEVICE int job_index(const TileAttention& task, int round) {
  const int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  return index < task.tile_count * task.attention.heads.query_heads ? index : -1;
}

template <class Run>
LANNER_DEVICE void for_each_job(const TileAttention& task, Run run) {
  const Heads& heads = task.attention.heads;
  for (int round = 0, index; (index = job_index(task, round)) >= 0; ++round) {
    const QueryTile tile = task.tiles[index / heads.query_heads];
    const RowInfo info = heads.rows[tile.first_row];
    const KeyRange range = visible_keys(task.attention, info, tile.rows);
    run(Job{tile, index % heads.query_heads, info, range.first / kPageTokens * kPageTokens,
            range.end},
        round);
  }
}

template <int Size>
LANNER_DEVICE void fetch_pages(const TileAttention& task, const Shared<Size>& shared) {
  const Heads& heads = task.attention.heads;
  unsigned tile = 0;
  for_each_job(task, [&](const Job& job, int) {
    const int kv_head = job.head / (heads.query_heads / heads.cache.heads);
    for (int key = job.first_key; key < job.end_key; key += tile_keys(Size), ++tile) {
      // A page past the end repeats the last; the softmax hides it.
      const int64_t block = block_of(heads.cache, job.info,
                                     min(key + lane_id() * kPageTokens, job.end_key - 1), kv_head);
      shared.keys.fill(tile, heads.cache.keys, block);
      shared.values.fill(tile, heads.cache.values, block);
    }
  });
}

template <int Size, int Threads>
LANNER_DEVICE void fetch_queries(const TileAttention& task, const Shared<Size>& shared,
                                 const Job& job, int round) {
  for (int row = threadIdx.x % Threads; row < job.tile.rows; row += Threads) {
    for (int piece = 0; piece < Size / 8; piece += 4)
      prefetch_to_l2(query_piece<Size>(task.attention.heads, job.tile, row, job.head, piece));
  }
  shared.queries_empty->wait(round % 2 ^ 1);
  if (threadIdx.x % Threads == 0) *shared.job = job;
#pragma unroll 4
  for (int i = threadIdx.x % Threads; i < kQueryTileRows * Size / 8; i += Threads) {
    const int row = i / (Size / 8), piece = i % (Size / 8);
    copy16_async(shared_address(shared.queries + piece_index<Size>(row, piece)),
                 query_piece<Size>(task.attention.heads, job.tile, row, job.head, piece));
  }
  commit_copies();
  wait_for_copies<0>();
  fence_shared_writes();
  shared.queries_full->arrive();
}

template <int Size>
LANNER_DEVICE void fetch_bytes(const TileAttention& task, const Shared<Size>& shared, int quarter) {
  constexpr int kTokens = tile_keys(Size) / 4;
  const Heads& heads = task.attention.heads;
  const KvCache& cache = heads.cache;
  unsigned tile = 0;
  for_each_job(task, [&](const Job& job, int round) {
    const int kv_head = job.head / (heads.query_heads / cache.heads);
    const auto token_at = [&](int key) {
      key += quarter * kTokens;
      return block_of(cache, job.info, min(key, job.end_key - 1), kv_head) * kPageTokens +
             key % kPageTokens;
    };
    int64_t token = token_at(job.first_key);
    for (int key = job.first_key; key < job.end_key; key += tile_keys(Size), ++tile) {
      const int64_t next = token_at(key + tile_keys(Size));
      if (lane_id() == 0) prefetch_run_to_l2(cache.values.data + token * Size, kTokens * Size);
      shared.keys.widen_into(tile, cache.type, cache.keys, token);
      if (key == job.first_key) fetch_queries<Size, 128>(task, shared, job, round);
      if (lane_id() == 0) prefetch_run_to_l2(cache.keys.data + next * Size, kTokens * Size);
      shared.values.widen_into(tile, cache.type, cache.values, token);
      token = next;
    }
  });
}

// Elements of a head from `Used` on are padding.
template <int Size, int Used>
LANNER_DEVICE void attend(const TileAttention& task, const Shared<Size>& shared, int warp) {
  constexpr int kKeys = tile_keys(Size);
  const uint64_t queries = describe_matrix(shared.queries + warp / 4 * 64 * Size / 8, Size * 16);
  unsigned tile = 0;
  const Turns turns(warp / 4);
  for (int round = 0; job_index(task, round) >= 0; ++round) {
    shared.queries_full->wait(round % 2);
    const Job job = *shared.job;
    __syncwarp();
    TileSoftmax<kKeys> softmax(task.attention, job.tile, job.info, warp * 16, job.head);
    float sums[Used / 2] = {}, scores[kKeys / 2] = {};
    uint32_t weights[kKeys / 16][4];
    const auto start_scores = [&](unsigned tile) {
      const uint64_t keys = describe_matrix(shared.keys.at(tile), Size * 16);
      turns.take();
      pin(scores);
      begin_products();
      wgmma_shared<false>(scores, queries, keys);
#pragma unroll
      for (int step = 1; step < Used / 16; ++step) {
        const int offset = step / 4 * 64 + step % 4 * 2;
        wgmma_shared<true>(scores, queries + offset, keys + offset);
      }
      commit_products();
    };
    const auto start_values = [&](unsigned tile) {
      const uint64_t values = shared.values.wait(tile);
      pin(sums);
      pin(weights);
      begin_products();
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step) {
        wgmma<true>(sums, weights[step], values + step * 2 * Size);
      }
      commit_products();
    };
    const auto finish_scores = [&](unsigned tile, int key) {
      pin(scores);
      shared.keys.release(tile);
      if (key + kKeys >= job.end_key && lane_id() == 0) shared.queries_empty->arrive();
      softmax.exponentiate(scores, key);
    };
    const auto finish_values = [&](unsigned tile) {
      wait_for_products<0>();
      pin(sums);
      shared.values.release(tile);
    };

    // Waiting for the next keys also keeps the assembler from waiting for the values too early.
    const auto wait_for_keys = [&](unsigned tile, int key) {
      if (key < job.end_key) shared.keys.wait(tile);
    };

    shared.keys.wait(tile);
    start_scores(tile);
    turns.pass();
    wait_for_products<0>();
    finish_scores(tile, job.first_key);
    softmax.to_operand(scores, weights);
    wait_for_keys(tile + 1, job.first_key + kKeys);
    for (int key = job.first_key + kKeys; key < job.end_key; key += kKeys, ++tile) {
      start_scores(tile + 1);
      start_values(tile);
      turns.pass();
      wait_for_products<1>();
      finish_scores(tile + 1, key);
      pin(scores);
      if (TileRing<Size>::kStages > 2) wait_for_keys(tile + 2, key + kKeys);
      finish_values(tile);
      softmax.rescale(sums);
      softmax.to_operand(scores, weights);
      if (TileRing<Size>::kStages == 2) wait_for_keys(tile + 2, key + kKeys);
    }
    start_values(tile);
    finish_values(tile++);
    const bool e4m3 = Used >= kE4m3Columns && task.attention.out.operand.scales;
    e4m3 ? softmax.store_e4m3(sums) : softmax.store(sums, 0);
  }
}
#endif

template <int Size, bool Bytes, int Used = Size>
__global__ void __launch_bounds__(kThreads, 1)
    attend_kernel(const __grid_constant__ TileAttention task, Stamp stamp) {
#ifdef LANNER_HOPPER
  extern __shared__ uint8_t memory[];
  constexpr int kStages = stages_for(Size);
  __shared__ Job job;
  __shared__ Barrier full[2 * kStages + 1], empty[2 * kStages + 1];  // keys, values, queries
  uint8_t* queries = align_for_swizzle(memory);
  uint8_t* keys = queries + kQueryTileRows * Size * 2;
  const Shared<Size> shared{
      reinterpret_cast<uint4*>(queries),
      &job,
      full + 2 * kStages,
      empty + 2 * kStages,
      {keys, full, empty},
      {keys + kStages * TileRing<Size>::kTileBytes, full + kStages, empty + kStages}};
  if (threadIdx.x <= 2 * kStages) {
    full[threadIdx.x].init(threadIdx.x == 2 * kStages ? (Bytes ? 128 : 64) : (Bytes ? 4 : 1));
    empty[threadIdx.x].init(kConsumerWarps);
    fence_shared_writes();
  }
  __syncthreads();
  let_next_kernel_start();
  // Batch attention lets this start only once the inputs of both exist.
  if (!task.after_rows) wait_for_inputs(stamp);
  const int warp = warp_id();
  if (warp < kConsumerWarps) {
    take_registers<Bytes ? 208 : 232>();
    attend<Size, Used>(task, shared, warp);
    if (task.after_rows && blockIdx.x == 0) wait_for_inputs(stamp);
    return;
  }
  give_up_registers<Bytes ? 88 : 40>();
  if constexpr (Bytes) {
    fetch_bytes(task, shared, warp - kConsumerWarps);
  } else if (warp == kConsumerWarps) {
    fetch_pages(task, shared);
  } else if (warp >= kConsumerWarps + 2) {
    for_each_job(task, [&](const Job& job, int round) {
      fetch_queries<Size, 64>(task, shared, job, round);
    });
  }
#endif
}

template <bool Bytes>
auto kernel_for(int size) {
  return size == 64    ? attend_kernel<64, Bytes>
         : size == 128 ? attend_kernel<128, Bytes>
                       : attend_kernel<256, Bytes>;
}

}  // namespace

void launch_tile_attention_hopper(Queue& queue, const TileAttention& task, const Work& work) {
  const Heads& heads = task.attention.heads;
  const int size = heads.cache.size;
  const dim3 blocks(std::min(task.tile_count * heads.query_heads, queue.multiprocessors()));
  const bool is_narrow =
      size == 128 && std::max(heads.cache.key_size, heads.cache.value_size) <= kNarrowSize;
  queue.launch(is_bytes(heads.cache.type) ? kernel_for<true>(size)
               : is_narrow                ? attend_kernel<128, false, kNarrowSize>
                                          : kernel_for<false>(size),
               {blocks, kThreads, shared_bytes(size)}, task, work);
}

}  // namespace lanner::cuda
