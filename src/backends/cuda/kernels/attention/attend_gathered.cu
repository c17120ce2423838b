// Attention whose queries share each key many times over: all heads read one latent, or a row's
// heads read the blocks that it chose. Decode is bound by reading the cache once, and prefill by
// shared memory, from which both operands of the scores come.
//
// A block gathers 32 keys at a time. Its warps divide the scores among them, and then the columns
// of the values, so 512 columns of 64 queries fit in registers. Hopper has a kernel of its own for
// a latent in bf16.
#include <algorithm>

#include "backends/cuda/kernels/attention/gathered.cuh"

namespace lanner::cuda {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kKeys = 32;
constexpr int kMergeWarps = 16, kWarpSpans = 10, kMostSpans = kMergeWarps * kWarpSpans;

// Rows have one piece to spare, which spreads them over the banks.
template <int KeySize, int ValueSize, int Queries>
struct Stash {
  static constexpr bool kIsLatent = KeySize != ValueSize;
  static constexpr int kScored = KeySize + (kIsLatent ? ValueSize : 0);

  uint4 queries[Queries][kScored / 8 + 1];
  uint4 tokens[2][kKeys][(KeySize + ValueSize) / 8 + 1];
  uint4 weights[Queries][kKeys / 8 + 1];
  float scores[Queries][kKeys + 4];
  float factors[Queries];
  int places[kThreads];  // in the pools, of the next keys
};

// Eight threads bring one token's key or value as bf16.
template <int Size>
LANNER_DEVICE void fetch_token(KvType type, const KvPool& pool, int place, uint4* to) {
  const int64_t block = int64_t{place / kPageTokens} * (kPageTokens * Size / 8);
  const auto source = [&](int i) { return block + piece_index<Size>(place % kPageTokens, i); };
  if (type == KvType::BF16) {
#pragma unroll
    for (int round = 0; round < Size / 64; ++round) {
      const int i = round * 8 + threadIdx.x % 8;
      copy16_async(shared_address(to + i), pool.data + source(i) * 16);
    }
    return;
  }
#pragma unroll 2
  for (int i = threadIdx.x % 8; i < Size / 8; i += 8)
    to[i] = load_piece(type, pool, source(i), place);
}

template <int KeySize, int ValueSize, int Queries>
class Block {
 public:
  LANNER_DEVICE Block(const GatheredLaunch& launch, void* memory)
      : launch_(launch),
        p_(launch.task.attention),
        own_(*static_cast<Memory*>(memory)),
        queries_(launch),
        warp_(warp_id()) {}

  LANNER_DEVICE void attend(Stamp stamp) {
    const int own_end = queries_.keys_of(threadIdx.x / 4);
    if (queries_.is_idle()) return wait_for_inputs(stamp);
    if (Memory::kIsLatent) locate(queries_.begin);
    wait_for_inputs(stamp);

    if (!Memory::kIsLatent) locate(queries_.begin);
    __syncthreads();
    fetch(0);
    fetch_queries();
    for (int tile = 0, first = queries_.begin; first < queries_.end; ++tile, first += kKeys) {
      if ((tile + 1) % kLocatedTiles == 0) locate(first + kKeys);
      wait_for_copies<0>();
      __syncthreads();
      if (first + kKeys < queries_.end) fetch(tile + 1);
      if (warp_ < Queries / 8) score(tile % 2);
      __syncthreads();
      if (warp_ < Queries / 8) exponentiate(own_end - first);
      __syncthreads();
      if (warp_ * kDims < ValueSize) add_values(tile % 2);
    }
    finish();
  }

 private:
  using Memory = Stash<KeySize, ValueSize, Queries>;
  static constexpr int kDims = std::max(16, ValueSize / kWarps);  // of the values, for a warp
  static constexpr int kLocatedTiles = kThreads / kKeys;

  // Keys past the end repeat the last.
  LANNER_DEVICE void locate(int first) {
    const RowInfo& info = p_.heads.rows[queries_.first_row()];
    int position = min(first + static_cast<int>(threadIdx.x), queries_.end - 1);
    if (const BlockList& blocks = launch_.task.blocks; blocks.tokens) {
      const int index = position / blocks.tokens, whole = (info.position + 1) / blocks.tokens;
      const int block = index < blocks.count
                            ? static_cast<int>(row_of(blocks.list, queries_.first_row())[index])
                            : whole;
      position = block * blocks.tokens + position % blocks.tokens;
    }
    own_.places[threadIdx.x] =
        static_cast<int>(block_of(p_.heads.cache, info, position, queries_.kv_head())) *
            kPageTokens +
        position % kPageTokens;
  }

  LANNER_DEVICE void fetch(int tile) {
    const KvCache& cache = p_.heads.cache;
    const int key = threadIdx.x / 8, place = own_.places[tile % kLocatedTiles * kKeys + key];
    uint4* to = own_.tokens[tile % 2][key];
    fetch_token<KeySize>(cache.type, cache.keys, place, to);
    fetch_token<ValueSize>(cache.type, cache.values, place, to + KeySize / 8);
    commit_copies();
  }

  LANNER_DEVICE void fetch_queries() {
#pragma unroll 1
    for (int query = warp_; query < Queries; query += kWarps) {
      uint4* to = own_.queries[query];
      queries_.template fetch<KeySize, Memory::kScored - KeySize>(
          query, [&](int i) { return to + i; }, [&](int i) { return to + KeySize / 8 + i; });
    }
    commit_copies();
  }

  // A warp takes 16 queries and 16 keys. Even and odd steps have sums of their own, which overlap.
  LANNER_DEVICE void score(int stage) {
    const int lane = lane_id(), query = warp_ / 2 * 16, key = warp_ % 2 * 16;
    const uint32_t queries = shared_address(&own_.queries[query + lane % 16][lane / 16]);
    const uint32_t keys =
        shared_address(&own_.tokens[stage][key + lane / 16 * 8 + lane % 8][lane / 8 % 2]);
    float sums[2][8] = {};
#pragma unroll 4
    for (int step = 0; step < Memory::kScored / 32; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t a[4], b[4];
        load_matrices(a, queries + step * 64 + half * 32);
        load_matrices(b, keys + step * 64 + half * 32);
        mma(sums[half], a, b[0], b[1]);
        mma(sums[half] + 4, a, b[2], b[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      float* to = &own_.scores[query + lane / 4 + i % 4 * 4][key + i / 4 * 8 + lane % 4 * 2];
      *reinterpret_cast<float2*>(to) = {sums[0][i] + sums[1][i], sums[0][i + 1] + sums[1][i + 1]};
    }
  }

  // Four threads have a query, which sees the first `visible` of the tile's keys.
  LANNER_DEVICE void exponentiate(int visible) {
    const int query = threadIdx.x / 4, part = threadIdx.x % 4;
    float x[8], top = top_;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int key = part * 8 + i;
      x[i] = key < visible ? own_.scores[query][key] * (p_.scale * kLog2E) : -kInfinity;
      top = fmaxf(top, x[i]);
    }
    top = warp_max<4>(top);
    const float base = top == -kInfinity ? 0 : top, factor = fast_exp2(top_ - base);
    top_ = top, mass_ *= factor;
#pragma unroll
    for (float& weight : x) mass_ += weight = fast_exp2(weight - base);
    own_.weights[query][part] = {to_bf16_pair(x[0], x[1]), to_bf16_pair(x[2], x[3]),
                                 to_bf16_pair(x[4], x[5]), to_bf16_pair(x[6], x[7])};
    if (part == 0) own_.factors[query] = factor;
  }

  LANNER_DEVICE void add_values(int stage) {
    const int lane = lane_id();
#pragma unroll
    for (int m = 0; m < Queries / 16; ++m) {
      const float factors[2] = {own_.factors[m * 16 + lane / 4],
                                own_.factors[m * 16 + lane / 4 + 8]};
#pragma unroll
      for (int i = 0; i < kDims / 2; ++i) sums_[m][i] *= factors[i / 2 % 2];
    }
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      uint32_t a[Queries / 16][4], b[4];
#pragma unroll
      for (int m = 0; m < Queries / 16; ++m) {
        load_matrices(a[m],
                      shared_address(&own_.weights[m * 16 + lane % 16][step * 2 + lane / 16]));
      }
      const uint4* values =
          own_.tokens[stage][step * 16 + lane % 16] + (KeySize + warp_ * kDims) / 8;
#pragma unroll
      for (int i = 0; i < kDims / 16; ++i) {
        load_matrices_transposed(b, shared_address(values + i * 2 + lane / 16));
#pragma unroll
        for (int m = 0; m < Queries / 16; ++m) {
          mma(sums_[m] + i * 8, a[m], b[0], b[1]);
          mma(sums_[m] + i * 8 + 4, a[m], b[2], b[3]);
        }
      }
    }
  }

  LANNER_DEVICE void finish() {
    const float mass = warp_sum<4>(mass_);
    __syncthreads();
    if (const int query = threadIdx.x / 4; query < Queries && threadIdx.x % 4 == 0) {
      own_.factors[query] = queries_.close(query, top_, mass);
    }
    __syncthreads();
    if (warp_ * kDims >= ValueSize) return;
#pragma unroll
    for (int half = 0; half < Queries / 8; ++half) {
      const int query = half * 8 + lane_id() / 4;
      queries_.template store<kDims>(query, warp_ * kDims, sums_[half / 2] + half % 2 * 2,
                                     own_.factors[query]);
    }
  }

  const GatheredLaunch& launch_;
  const Attention& p_;
  Memory& own_;
  const QueryBlock<Queries> queries_;
  const int warp_;
  float top_ = -kInfinity, mass_ = 0;
  float sums_[Queries / 16][kDims / 2] = {};
};

template <int KeySize, int ValueSize, int Queries>
__global__ void __launch_bounds__(kThreads)
    gathered_kernel(const __grid_constant__ GatheredLaunch launch, Stamp stamp) {
  extern __shared__ uint4 memory[];
  let_next_kernel_start();
  Block<KeySize, ValueSize, Queries>(launch, memory).attend(stamp);
}

// A block merges 64 elements of one head. Each warp has a few spans, and asks for all at once.
__global__ void __maxnreg__(48)
    merge_kernel(const __grid_constant__ GatheredLaunch launch, Stamp stamp) {
  __shared__ float4 of_warps[kMergeWarps][32];  // two sums, their top and their mass
  const Attention& p = launch.task.attention;
  let_next_kernel_start();
  const int most_rows = launch.task.runs.most_rows, index = blockIdx.z / most_rows;
  const int row = blockIdx.z % most_rows, head = blockIdx.x, pair = blockIdx.y * 32 + lane_id();
  const QueryTile run = launch.run_at(index);
  if (row >= run.rows) return;
  const int spans = ceil_div(launch.keys_of(run.first_row + row), launch.span_keys(run));
  const int pairs = p.heads.cache.size / 2, warp = warp_id();
  const float2* partials = launch.partial_of(index, row, head, 0);
  const auto partial = [&](int i) {
    return partials + min(warp * kWarpSpans + i, spans - 1) * (pairs + kPartialPadding / 2);
  };
  wait_for_inputs(stamp);

  float2 values[kWarpSpans];
#pragma unroll
  for (int i = 0; i < kWarpSpans; ++i) values[i] = __ldcg(partial(i) + pair);
  const float2 scale = __ldcg(partial(min(lane_id(), kWarpSpans - 1)) + pairs);
  const bool exists = lane_id() < kWarpSpans && warp * kWarpSpans + lane_id() < spans;
  float4 sum = {0, 0, warp_max(scale.x)};
  const float weight = exists ? fast_exp2(scale.x - sum.z) : 0;
  sum.w = warp_sum(scale.y * weight);
#pragma unroll
  for (int i = 0; i < kWarpSpans; ++i) {
    const float own = __shfl_sync(kAllLanes, weight, i);
    sum.x = fmaf(values[i].x, own, sum.x), sum.y = fmaf(values[i].y, own, sum.y);
  }
  of_warps[warp][lane_id()] = sum;
  __syncthreads();
  if (warp != 0) return;

  const int warps = ceil_div(spans, kWarpSpans);
  const float top = warp_max(of_warps[min(lane_id(), warps - 1)][0].z);
  sum = {};
#pragma unroll 4
  for (int i = 0; i < warps; ++i) {
    const float4 more = of_warps[i][lane_id()];
    const float own = fast_exp2(more.z - top);
    sum = {fmaf(more.x, own, sum.x), fmaf(more.y, own, sum.y), 0, fmaf(more.w, own, sum.w)};
  }
  const float factor = softmax_factor(-kInfinity, 0, sum.w);
  store_attended(p, run.first_row + row, head, 2 * pair, {sum.x * factor, sum.y * factor});
}

template <int KeySize, int ValueSize, int Queries>
GatheredKernel kernel_of() {
  return {gathered_kernel<KeySize, ValueSize, Queries>, kThreads, Queries,
          sizeof(Stash<KeySize, ValueSize, Queries>)};
}

// `queries` are those of a run that share a KV head.
GatheredKernel choose_kernel(const Card& card, const KvCache& cache, int queries) {
  if (!cache.is_latent) {
    return cache.size == 64    ? kernel_of<64, 64, 16>()
           : cache.size == 128 ? kernel_of<128, 128, 16>()
                               : kernel_of<kMaxSparseHeadSize, kMaxSparseHeadSize, 16>();
  }
  if (card.hopper && cache.type == KvType::BF16) return hopper_latent_kernel();
  for (const GatheredKernel& kernel : {kernel_of<kLatentKeySize, kMaxHeadSize, 64>(),
                                       kernel_of<kLatentKeySize, kMaxHeadSize, 32>()}) {
    if (2 * queries > kernel.queries && kernel.shared_bytes <= card.shared_bytes) return kernel;
  }
  return kernel_of<kLatentKeySize, kMaxHeadSize, 16>();
}

}  // namespace

void launch_gathered_attention(Queue& queue, const GatheredAttention& task, const Work& work) {
  const Card& card = queue.card();
  const Heads& heads = task.attention.heads;
  const Runs& runs = task.runs;
  const int queries = runs.most_rows * heads.query_heads / heads.cache.heads;
  const GatheredKernel kernel = choose_kernel(card, heads.cache, queries);
  const int blocks = heads.cache.heads * ceil_div(queries, kernel.queries);
  const int keys =
      task.blocks.tokens ? std::min(task.longest, task.blocks.most_keys()) : task.longest;
  const int resident = card.multiprocessors * std::min(2, card.shared_bytes / kernel.shared_bytes);
  // A very long context is split even in a full batch of decodes, or the others would wait for it.
  const int wanted = std::max(resident / blocks / runs.count,
                              runs.most_rows == 1 && !task.blocks.tokens ? keys / 8192 : 1);
  const int spans = queue.deterministic()
                        ? std::min(ceil_div(keys, kLeastFixedSpanKeys), kFixedSpans)
                        : std::max(1, std::min({wanted, ceil_div(keys, kPageTokens), kMostSpans,
                                                kGatheredSplits / runs.most_rows}));
  GatheredLaunch launch{task, 0, spans, queue.deterministic()};
  const int runs_at_once = launch.merges() ? kGatheredSplits / spans / runs.most_rows : 1 << 15;
  for (; launch.first < runs.count; launch.first += runs_at_once) {
    const int count = std::min(runs_at_once, runs.count - launch.first);
    queue.launch(kernel.function, {dim3(blocks, spans, count), kernel.threads, kernel.shared_bytes},
                 launch, launch.first == 0 ? work : Work{work.name});
    if (!launch.merges()) continue;
    const dim3 pieces(heads.query_heads, heads.cache.size / 64, count * runs.most_rows);
    queue.launch(merge_kernel, {pieces, 32 * ceil_div(spans, kWarpSpans)}, launch,
                 {"attention merge"});
  }
}

}  // namespace lanner::cuda
