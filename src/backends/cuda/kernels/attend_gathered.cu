// Attention whose queries share each key many times over: all heads read one latent, or a row's
// heads read the blocks that it chose. Decode is bound by reading the cache once, and prefill by
// shared memory, from which both operands of the scores come.
//
// A block gathers 32 keys at a time. Its warps divide the scores among them, and then the columns
// of the values, so 512 columns of 64 queries fit in registers. A query's bits depend only on where
// its keys are cut into spans.
#include <algorithm>

#include "backends/cuda/kernels/kv.cuh"
#include "backends/cuda/kernels/sparse.h"

namespace lanner::cuda {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kKeys = 32;
constexpr int kLeastSpanKeys = 64, kMostSpans = 128;
constexpr int kFixedSpans = 32, kLeastFixedSpanKeys = 128;  // when deterministic

// Blocks are [KV head][queries][span][run].
struct Launch {
  GatheredAttention task;
  int first;  // of the runs in this launch
  int spans;  // the most that any run has
  bool fixed;

  constexpr bool merges() const { return fixed || spans > 1; }

  LANNER_DEVICE QueryTile run_at(int index) const {
    return task.runs.list ? task.runs.list[first + index] : QueryTile{first + index, 1};
  }

  LANNER_DEVICE int keys_of(int row) const {
    const int keys = task.attention.heads.rows[row].position + 1;
    return task.blocks.tokens ? task.blocks.keys_among(keys) : keys;
  }

  // A deterministic run crosses no multiple of kRunRows, so its rows agree on the power of two.
  LANNER_DEVICE int span_keys(const QueryTile& run) const {
    const int keys = keys_of(run.first_row + run.rows - 1);
    if (fixed) return max((1 << (32 - __clz(keys - 1))) / kFixedSpans, kLeastFixedSpanKeys);
    return max(round_up(ceil_div(keys, spans), kKeys), kLeastSpanKeys);
  }

  // A span's weighted values, then the largest score and the sum that they are relative to.
  LANNER_DEVICE float2* partial_of(int run, int row, int head, int span) const {
    const Heads& heads = task.attention.heads;
    const int64_t query = int64_t{run * task.runs.most_rows + row} * heads.query_heads + head;
    return reinterpret_cast<float2*>(task.partials) +
           (query * spans + span) * (heads.cache.size / 2 + 1);
  }
};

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
  LANNER_DEVICE Block(const Launch& launch, void* memory)
      : launch_(launch),
        p_(launch.task.attention),
        own_(*static_cast<Memory*>(memory)),
        run_(launch.run_at(blockIdx.z)),
        group_(p_.heads.query_heads / p_.heads.cache.heads),
        kv_head_(blockIdx.x % p_.heads.cache.heads),
        first_query_(blockIdx.x / p_.heads.cache.heads * Queries),
        warp_(warp_id()) {}

  LANNER_DEVICE void attend(Stamp stamp) {
    const int span_keys = launch_.span_keys(run_), begin = blockIdx.y * span_keys;
    end_ = min(launch_.keys_of(run_.first_row + row_of_query(Queries - 1)), begin + span_keys);
    const int own_end = launch_.keys_of(run_.first_row + row_of_query(threadIdx.x / 4));
    wait_for_inputs(stamp);
    if (first_query_ >= run_.rows * group_ || begin >= end_) return;

    locate(begin);
    __syncthreads();
    fetch(0);
    fetch_queries();
    for (int tile = 0, first = begin; first < end_; ++tile, first += kKeys) {
      if ((tile + 1) % kLocatedTiles == 0) locate(first + kKeys);
      wait_for_copies<0>();
      __syncthreads();
      if (first + kKeys < end_) fetch(tile + 1);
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

  // Spare queries repeat the run's last row.
  LANNER_DEVICE int row_of_query(int query) const {
    return min((first_query_ + query) / group_, run_.rows - 1);
  }
  LANNER_DEVICE int head_of(int query) const {
    return kv_head_ * group_ + (first_query_ + query) % group_;
  }
  LANNER_DEVICE bool exists(int query) const { return first_query_ + query < run_.rows * group_; }

  // Keys past the end repeat the last.
  LANNER_DEVICE void locate(int first) {
    const RowInfo& info = p_.heads.rows[run_.first_row];
    int position = min(first + static_cast<int>(threadIdx.x), end_ - 1);
    if (const BlockList& blocks = launch_.task.blocks; blocks.tokens) {
      const int index = position / blocks.tokens, whole = (info.position + 1) / blocks.tokens;
      const int block = index < blocks.count
                            ? static_cast<int>(row_of(blocks.list, run_.first_row)[index])
                            : whole;
      position = block * blocks.tokens + position % blocks.tokens;
    }
    own_.places[threadIdx.x] =
        static_cast<int>(block_of(p_.heads.cache, info, position, kv_head_)) * kPageTokens +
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
    const int size = p_.heads.cache.value_size;
#pragma unroll
    for (int round = 0; round < Queries / kWarps; ++round) {
      const int query = round * kWarps + warp_, head = head_of(query);
      const int row = run_.first_row + row_of_query(query);
      const uint16_t* ready =
          p_.heads.ready_queries + (int64_t{row} * p_.heads.query_heads + head) * KeySize;
      if (lane_id() < KeySize / 8) {
        copy16_async(shared_address(&own_.queries[query][lane_id()]), ready + lane_id() * 8);
      }
      if constexpr (Memory::kIsLatent) {
        const float* in = row_of(launch_.task.value_queries, row) + head * size;
        auto* pairs = reinterpret_cast<uint32_t*>(&own_.queries[query][KeySize / 8]);
#pragma unroll
        for (int i = 0; i < ValueSize / 64; ++i) {
          const int at = i * 64 + lane_id() * 2;
          pairs[at / 2] = to_bf16_pair(at < size ? in[at] : 0, at + 1 < size ? in[at + 1] : 0);
        }
      }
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

  LANNER_DEVICE float2* partial_of(int query) const {
    return launch_.partial_of(blockIdx.z, row_of_query(query), head_of(query), blockIdx.y);
  }

  LANNER_DEVICE void finish() {
    const float mass = warp_sum<4>(mass_);
    __syncthreads();
    if (const int query = threadIdx.x / 4; query < Queries && threadIdx.x % 4 == 0) {
      own_.factors[query] = softmax_factor(-kInfinity, 0, mass);
      if (launch_.merges() && exists(query)) partial_of(query)[ValueSize / 2] = {top_, mass};
    }
    __syncthreads();
    if (warp_ * kDims >= ValueSize) return;
#pragma unroll
    for (int half = 0; half < Queries / 8; ++half) {
      const int query = half * 8 + lane_id() / 4;
      if (!exists(query)) continue;
      const int row = run_.first_row + row_of_query(query), head = head_of(query);
      const float factor = own_.factors[query];
      float2* partial = partial_of(query);
#pragma unroll
      for (int i = 0; i < kDims / 8; ++i) {
        const float* y = sums_[half / 2] + i * 4 + half % 2 * 2;
        const int dim = warp_ * kDims + i * 8 + lane_id() % 4 * 2;
        if (launch_.merges()) {
          partial[dim / 2] = {y[0], y[1]};
        } else {
          store_attended(p_, row, head, dim, {y[0] * factor, y[1] * factor});
        }
      }
    }
  }

  const Launch& launch_;
  const Attention& p_;
  Memory& own_;
  const QueryTile run_;
  const int group_, kv_head_, first_query_, warp_;
  int end_ = 0;
  float top_ = -kInfinity, mass_ = 0;
  float sums_[Queries / 16][kDims / 2] = {};
};

template <int KeySize, int ValueSize, int Queries>
__global__ void __launch_bounds__(kThreads)
    gathered_kernel(const __grid_constant__ Launch launch, Stamp stamp) {
  extern __shared__ uint4 memory[];
  let_next_kernel_start();
  Block<KeySize, ValueSize, Queries>(launch, memory).attend(stamp);
}

// A block merges 64 elements of one head, each warp taking every eighth span.
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ Launch launch, Stamp stamp) {
  __shared__ float3 sums[kWarps][32];
  const Attention& p = launch.task.attention;
  let_next_kernel_start();
  const int most_rows = launch.task.runs.most_rows, index = blockIdx.z / most_rows;
  const int row = blockIdx.z % most_rows, head = blockIdx.x, pair = blockIdx.y * 32 + lane_id();
  const QueryTile run = launch.run_at(index);
  if (row >= run.rows) return;
  const int spans = ceil_div(launch.keys_of(run.first_row + row), launch.span_keys(run));
  const int pairs = p.heads.cache.size / 2, warp = warp_id();
  const float2* partials = launch.partial_of(index, row, head, 0);
  wait_for_inputs(stamp);

  float top = -kInfinity;
  for (int span = lane_id(); span < spans; span += 32) {
    top = fmaxf(top, __ldcg(partials + span * (pairs + 1) + pairs).x);
  }
  top = warp_max(top);
  float3 sum = {};
#pragma unroll 8
  for (int span = warp; span < spans; span += kWarps) {
    const float2* partial = partials + span * (pairs + 1);
    const float2 y = __ldcg(partial + pair), scale = __ldcg(partial + pairs);
    const float weight = fast_exp2(scale.x - top);
    sum = {fmaf(y.x, weight, sum.x), fmaf(y.y, weight, sum.y), fmaf(scale.y, weight, sum.z)};
  }
  sums[warp][lane_id()] = sum;
  __syncthreads();
  if (warp != 0) return;
  for (int other = 1; other < kWarps; ++other) {
    const float3 more = sums[other][lane_id()];
    sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z};
  }
  const float factor = softmax_factor(-kInfinity, 0, sum.z);
  store_attended(p, run.first_row + row, head, 2 * pair, {sum.x * factor, sum.y * factor});
}

struct Kernel {
  void (*function)(Launch, Stamp);
  int queries, shared_bytes;
};

template <int KeySize, int ValueSize, int Queries>
Kernel kernel_of() {
  return {gathered_kernel<KeySize, ValueSize, Queries>, Queries,
          sizeof(Stash<KeySize, ValueSize, Queries>)};
}

// `queries` are those of a run that share a KV head.
Kernel choose_kernel(const Card& card, const KvCache& cache, int queries) {
  if (!cache.is_latent) {
    return cache.size == 64    ? kernel_of<64, 64, 16>()
           : cache.size == 128 ? kernel_of<128, 128, 16>()
                               : kernel_of<kMaxSparseHeadSize, kMaxSparseHeadSize, 16>();
  }
  for (const Kernel& kernel : {kernel_of<kLatentKeySize, kMaxHeadSize, 64>(),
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
  const Kernel kernel = choose_kernel(card, heads.cache, queries);
  const int blocks = heads.cache.heads * ceil_div(queries, kernel.queries);
  const int keys =
      task.blocks.tokens ? std::min(task.longest, task.blocks.most_keys()) : task.longest;
  const int resident = card.multiprocessors * std::min(2, card.shared_bytes / kernel.shared_bytes);
  // A very long context is split even in a full batch of decodes, or the others would wait for it.
  const int wanted = std::max(resident / blocks / runs.count,
                              runs.most_rows == 1 && !task.blocks.tokens ? keys / 8192 : 1);
  const int spans = queue.deterministic()
                        ? std::min(ceil_div(keys, kLeastFixedSpanKeys), kFixedSpans)
                        : std::max(1, std::min({wanted, ceil_div(keys, kLeastSpanKeys), kMostSpans,
                                                kGatheredSplits / runs.most_rows}));
  Launch launch{task, 0, spans, queue.deterministic()};
  const int runs_at_once = launch.merges() ? kGatheredSplits / spans / runs.most_rows : 1 << 15;
  for (; launch.first < runs.count; launch.first += runs_at_once) {
    const int count = std::min(runs_at_once, runs.count - launch.first);
    queue.launch(kernel.function, {dim3(blocks, spans, count), kThreads, kernel.shared_bytes},
                 launch, launch.first == 0 ? work : Work{work.name});
    if (!launch.merges()) continue;
    const dim3 pieces(heads.query_heads, heads.cache.size / 64, count * runs.most_rows);
    queue.launch(merge_kernel, {pieces, kThreads}, launch, {"attention merge"});
  }
}

}  // namespace lanner::cuda
