// Attention to a latent on Hopper. A prompt is bound by the tensor cores and by L2, from which each
// 64 queries read every page. Decode is bound by reading the cache once.
//
// Three warpgroups share a block's queries. The first keeps most of them in registers, scores a
// page, and leaves the weights where that page's keys were. Each of the others then adds up half of
// the latent's columns, while the first scores the next page and a third page arrives.

#include "backends/cuda/kernels/attention/gathered.cuh"
#include "backends/cuda/kernels/hopper.cuh"

namespace lanner::cuda {
namespace {

constexpr int kQueries = 64, kLatent = kMaxHeadSize, kStages = 3, kKeyStages = 2;
constexpr int kScoringWarps = 4, kAddingWarps = 8, kThreads = 32 * (kScoringWarps + kAddingWarps);

// 64 rows of 64 columns: a page's keys, the weights that replace them, or a part of the queries.
using Square = uint4[64 * 8];
using Latents = uint4[kPageTokens * kLatent / 8];
static_assert(kQueries == 64 && kPageTokens == 64 && kLatentKeySize == 64);

// The queries of the latent come through its last stage, but for the first 64 columns, which have
// no room in registers.
struct Stash {
  Latents latents[kStages];
  Square keys[kKeyStages], key_queries, first_queries;
};

#ifdef LANNER_HOPPER
struct Signals {
  Barrier arrived[kStages], weighed[kStages], added[kStages], queries_taken;
  float rescales[kStages][kQueries], factors[kQueries];
};

LANNER_DEVICE uint64_t describe(const uint4* square) { return describe_matrix(square, 1024); }

template <int Id, int Warps>
LANNER_DEVICE void meet_warps() {
  asm volatile("bar.sync %0, %1;" ::"n"(Id), "n"(32 * Warps) : "memory");
}

// Once all of a warp's lanes have got here.
LANNER_DEVICE void warp_arrives(Barrier& barrier) {
  __syncwarp();
  if (lane_id() == 0) barrier.arrive();
}

class Block {
 public:
  LANNER_DEVICE Block(const GatheredLaunch& launch, Stash& stash, Signals& signals)
      : launch_(launch),
        cache_(launch.task.attention.heads.cache),
        queries_(launch),
        stash_(stash),
        signals_(signals),
        warp_(warp_id()) {}

  LANNER_DEVICE void attend(Stamp stamp) {
    if (queries_.is_idle()) return wait_for_inputs(stamp);
    const bool fetches = warp_ == kScoringWarps && lane_id() < min(pages(), kStages + 1);
    const int64_t block = fetches ? block_at(lane_id()) : 0;
    if (fetches && reads_once()) {
      prefetch_run_to_l2(latents_of(block), sizeof(Latents));
      prefetch_run_to_l2(keys_of(block), sizeof(Square));
    }
    init_barriers();
    wait_for_inputs(stamp);

    start_queries();
    if (fetches && lane_id() < kKeyStages) {
      start_keys(lane_id(), block);
      start_latents(lane_id(), block);
    }
    wait_for_copies<0>();
    fence_shared_writes();
    __syncthreads();
    if (warp_ < kScoringWarps) {
      take_registers<184>();
      return score();
    }
    give_up_registers<160>();
    if (fetches && lane_id() == kStages - 1) {
      signals_.queries_taken.wait(0);
      start_latents(kStages - 1, block);
    }
    __syncwarp();
    add();
  }

 private:
  LANNER_DEVICE int pages() const { return ceil_div(queries_.end - queries_.begin, kPageTokens); }
  LANNER_DEVICE bool reads_once() const { return gridDim.x <= 2; }
  LANNER_DEVICE int64_t block_at(int page) const {
    const RowInfo& info = launch_.task.attention.heads.rows[queries_.first_row()];
    return block_of(cache_, info, queries_.begin + page * kPageTokens, queries_.kv_head());
  }
  LANNER_DEVICE const uint8_t* latents_of(int64_t block) const {
    return cache_.values.data + block * sizeof(Latents);
  }
  LANNER_DEVICE const uint8_t* keys_of(int64_t block) const {
    return cache_.keys.data + block * sizeof(Square);
  }
  // A lane has this query and the one 8 further on.
  LANNER_DEVICE int own_query() const { return warp_ % 4 * 16 + lane_id() / 4; }

  LANNER_DEVICE void init_barriers() {
    if (threadIdx.x < kStages) {
      signals_.arrived[threadIdx.x].init(2);
      signals_.weighed[threadIdx.x].init(kScoringWarps);
      signals_.added[threadIdx.x].init(kAddingWarps);
      if (threadIdx.x == 0) signals_.queries_taken.init(kScoringWarps);
      fence_shared_writes();
    }
    __syncthreads();
  }

  // Pages count from the span's first.
  LANNER_DEVICE void start_copy(int page, void* to, const void* from, int bytes) {
    Barrier& arrived = signals_.arrived[page % kStages];
    arrived.arrive_expecting(bytes);
    copy_bulk(to, from, bytes, arrived, reads_once() ? evict_first() : evict_normally());
  }
  LANNER_DEVICE void start_keys(int page, int64_t block) {
    start_copy(page, stash_.keys[page % kKeyStages], keys_of(block), sizeof(Square));
  }
  LANNER_DEVICE void start_latents(int page, int64_t block) {
    prefetch_run_to_l2(keys_of(block), sizeof(Square));  // they get room only a page later
    start_copy(page, stash_.latents[page % kStages], latents_of(block), sizeof(Latents));
  }

  LANNER_DEVICE void start_queries() {
#pragma unroll 1
    for (int query = warp_; query < kQueries; query += kThreads / 32) {
      queries_.fetch<kLatentKeySize, kLatent>(
          query, [&](int i) { return stash_.key_queries + piece_index<64>(query, i); },
          [&](int i) {
            return i < 8 ? stash_.first_queries + piece_index<64>(query, i)
                         : stash_.latents[kStages - 1] + piece_index<kLatent>(query, i);
          });
    }
    commit_copies();
  }

  LANNER_DEVICE void score() {
    constexpr int kHeldSteps = kLatent / 16 - 4;
    const int lane = lane_id();
    uint32_t queries[kHeldSteps][4];
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      const int at = piece_index<kLatent>(warp_ * 16 + lane % 16, 8 + step * 2 + lane / 16);
      load_matrices(queries[step], shared_address(stash_.latents[kStages - 1] + at));
    }
    pin(queries);
    warp_arrives(signals_.queries_taken);

    const int ends[2] = {queries_.keys_of(own_query()), queries_.keys_of(own_query() + 8)};
    float tops[2] = {-kInfinity, -kInfinity}, masses[2] = {}, scores[kPageTokens / 2] = {};
    Cursor at;
#pragma unroll 1
    for (int page = 0; page < pages(); ++page, at.advance(kStages)) {
      const int first = queries_.begin + page * kPageTokens;
      uint4* weights = stash_.keys[page % kKeyStages];
      const uint64_t keys = describe(weights), key_queries = describe(stash_.key_queries);
      const uint64_t latents = describe_matrix(stash_.latents[at.stage], kLatent * 16);
      signals_.arrived[at.stage].wait(at.parity);
      pin(scores);
      begin_products();
      wgmma_shared<false>(scores, key_queries, keys);
#pragma unroll
      for (int step = 1; step < 4; ++step) {
        wgmma_shared<true>(scores, key_queries + step * 2, keys + step * 2);
      }
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        wgmma_shared<true>(scores, describe(stash_.first_queries) + step * 2, latents + step * 2);
      }
#pragma unroll
      for (int step = 0; step < kHeldSteps; ++step) {
        wgmma<false>(scores, queries[step], latents + ((step / 4 + 1) * 64 + step % 4 * 2));
      }
      commit_products();
      wait_for_products<0>();
      pin(scores);
      meet_warps<1, kScoringWarps>();  // each reads all of the keys

#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = own_query() + 8 * half;
        const float rescale =
            exponentiate(scores + 2 * half, ends[half] - first, tops[half], masses[half]);
        if (lane % 4 == 0) signals_.rescales[at.stage][query] = rescale;
#pragma unroll
        for (int i = 0; i < kPageTokens / 8; ++i) {
          reinterpret_cast<uint32_t*>(weights + piece_index<64>(query, i))[lane % 4] =
              to_bf16_pair(scores[4 * i + 2 * half], scores[4 * i + 2 * half + 1]);
        }
      }
      fence_shared_writes();
      warp_arrives(signals_.weighed[at.stage]);
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = own_query() + 8 * half;
      const float mass = warp_sum<4>(masses[half]);
      if (lane % 4 == 0) signals_.factors[query] = queries_.close(query, tops[half], mass);
    }
    meet_warps<2, kThreads / 32>();
  }

  // Turns a lane's scores for one query, which sees the first `visible` of the page's keys, into
  // weights. Returns what brings earlier sums to their scale.
  LANNER_DEVICE float exponentiate(float* scores, int visible, float& top, float& mass) const {
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kPageTokens / 4; ++i) visit(scores[i / 2 * 4 + i % 2], i / 2 * 8 + i % 2);
    };
    const float to_log2 = launch_.task.attention.scale * kLog2E, before = top;
    for_each([&](float& x, int) { x *= to_log2; });
    if (__any_sync(kAllLanes, visible < kPageTokens)) {
      for_each([&](float& x, int key) { x = key + lane_id() % 4 * 2 < visible ? x : -kInfinity; });
    }
    for_each([&](float x, int) { top = fmaxf(top, x); });
    top = warp_max<4>(top);
    const float base = top == -kInfinity ? 0 : top, rescale = fast_exp2(before - base);
    mass *= rescale;
    for_each([&](float& x, int) { mass += x = fast_exp2(x - base); });
    return rescale;
  }

  LANNER_DEVICE void add() {
    constexpr int kDims = kLatent * 4 / kAddingWarps;
    const int first_dim = (warp_ - kScoringWarps) / 4 * kDims;
    float sums[kDims / 2] = {};
    Cursor at;
#pragma unroll 1
    for (int page = 0; page < pages(); ++page, at.advance(kStages)) {
      // Lane 0 replaces this page's weights by keys, and lane 1 its latents.
      const int next = page + kKeyStages + lane_id();
      const bool refills = warp_ == kScoringWarps && next <= page + kStages && next < pages();
      const int block = refills ? static_cast<int>(block_at(next)) : 0;
      const uint64_t weights = describe(stash_.keys[page % kKeyStages]);
      const uint64_t latents = describe_matrix(stash_.latents[at.stage] + first_dim, kLatent * 16);
      signals_.weighed[at.stage].wait(at.parity);
      const float* rescales = signals_.rescales[at.stage] + own_query();
#pragma unroll
      for (int i = 0; i < kDims / 2; ++i) sums[i] *= rescales[i / 2 % 2 * 8];
      pin(sums);
      begin_products();
#pragma unroll
      for (int step = 0; step < kPageTokens / 16; ++step) {
        wgmma_shared<true, true>(sums, weights + step * 2, latents + step * 2 * kLatent);
      }
      commit_products();
      wait_for_products<0>();
      pin(sums);
      warp_arrives(signals_.added[at.stage]);
      if (refills) {
        signals_.added[at.stage].wait(at.parity);
        lane_id() == 0 ? start_keys(next, block) : start_latents(next, block);
      }
      __syncwarp();
    }

    meet_warps<2, kThreads / 32>();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = own_query() + 8 * half;
      queries_.store<kDims>(query, first_dim, sums + 2 * half, signals_.factors[query]);
    }
  }

  const GatheredLaunch& launch_;
  const KvCache& cache_;
  const QueryBlock<kQueries> queries_;
  Stash& stash_;
  Signals& signals_;
  const int warp_;
};
#endif

__global__ void __launch_bounds__(kThreads, 1)
    latent_kernel(const __grid_constant__ GatheredLaunch launch, Stamp stamp) {
#ifdef LANNER_HOPPER
  extern __shared__ uint8_t memory[];
  __shared__ Signals signals;
  let_next_kernel_start();
  Block(launch, *reinterpret_cast<Stash*>(align_for_swizzle(memory)), signals).attend(stamp);
#endif
}

}  // namespace

GatheredKernel hopper_latent_kernel() {
  return {latent_kernel, kThreads, kQueries, sizeof(Stash) + 1024};
}

}  // namespace lanner::cuda
