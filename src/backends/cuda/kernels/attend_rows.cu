// Attention for decode. Reads each key and value once for all of its query heads, straight from
// memory into the registers that the tensor cores want, and is bound by that.
//
// A block takes one row, one KV head and a span of keys. The span's tiles are dealt out in turn to
// a few strands, each with an online softmax, which merge at the end. A long context has several
// spans, which a second kernel merges. Tiles and spans depend only on the row's position and on
// `spread`.

#include <algorithm>

#include "backends/cuda/kernels/kv.cuh"

namespace lanner::cuda {
namespace {

// With a warp for each strand, a block takes half of the registers and leaves the rest to a
// product. In a batch a warp takes two strands, so that twice as many blocks start and end
// together.
constexpr int strands_for(int size) { return size <= 128 ? 8 : 4; }
constexpr int kBatchWarps = 4;
constexpr int kHeadsInBlock = 8;  // the width of one product
constexpr int kMergeWarps = 16;

// How a cache is read: as it is, as bytes with scales, or through a conversion.
enum class Reading { Bf16, Q8, Converted };

struct Spread {
  int spans;           // for each row, to fill the card
  int unsplit_rounds;  // a row with no more than these is one span
  int least_rounds;    // of a span
};

struct Arguments {
  RowAttention task;
  int first;  // of the rows in this launch
  Spread spread;
  int spans;  // the most that any row has
};

// A block reads 64 KB at a time, and a merge costs about as much as two such rounds. A very long
// row is split even in a full batch, or the others would wait for it.
constexpr int span_count(int keys, int size, Spread spread) {
  const int rounds = ceil_div(keys * size, 16384);
  if (rounds <= spread.unsplit_rounds) return 1;
  return std::min(ceil_div(rounds, spread.least_rounds),
                  std::max(spread.spans, std::min(ceil_div(keys, 2048), 32)));
}

LANNER_DEVICE int row_at(const Arguments& p, int index) {
  return p.task.row_list ? p.task.row_list[p.first + index] : p.first + index;
}

// A span's weighted values, then the largest score and the sum that they are relative to.
LANNER_DEVICE float* partial_of(const Arguments& p, int index, int head, int span) {
  const Heads& heads = p.task.attention.heads;
  return p.task.partials +
         (int64_t{index * heads.query_heads + head} * p.spans + span) * (heads.cache.size + 2);
}

// One warp's online softmax. With g = lane / 4 and t = lane % 4, a lane has the scores of head g,
// and the sums of heads 2t and 2t + 1. The order of a head's elements is free, so a lane reads
// whole pieces: of keys, pieces t, t + 4...; of values, pieces g, g + 8...
template <int Size, Reading R>
class Accumulator {
 public:
  // Bytes are half as large, so a tile of them is twice as long.
  static constexpr int kTileKeys = std::max(16, (R == Reading::Q8 ? 4096 : 2048) / Size);

  float largest = -kInfinity, total = 0;
  float sums[Size / 16][4] = {};  // [4i + j]: elements 64i + 8g + 2j, then the next

  // score(for_each_key) turns the dot products into base-2 scores, through calls of
  // for_each_key(change), which replaces each x by change(x, its key's place in the tile).
  template <class Score>
  LANNER_DEVICE void add_tile(const KvCache& cache, int64_t block, int first_token,
                              const uint4* queries, Score score) {
    const int g = lane_id() / 4, t = lane_id() % 4;
    const int64_t first_piece = (block * kPageTokens + first_token) * (Size / 8);
    const auto load = [&](const KvPool& pool, int token, int piece) {
      const int at = piece_index<Size>(token, piece);
      if constexpr (R == Reading::Converted) {
        return load_converted(cache.type, pool.data, first_piece + at);
      } else {
        return load_once(reinterpret_cast<const Piece*>(pool.data) + first_piece + at);
      }
    };
    Piece keys[kRuns][kSlab / 32], values[kRuns][2][kSlab / 64];
    const auto load_keys = [&](int slab) {
#pragma unroll
      for (int i = 0; i < kRuns * kSlab / 32; ++i) {
        const int run = i / (kSlab / 32), at = i % (kSlab / 32);
        keys[run][at] = load(cache.keys, run * 8 + g, slab * kSlab / 8 + at * 4 + t);
      }
    };
    const auto load_values = [&](int slab) {
#pragma unroll
      for (int i = 0; i < kRuns * kSlab / 32; ++i) {
        const int run = i / (kSlab / 32), odd = i / (kSlab / 64) % 2, at = i % (kSlab / 64);
        values[run][odd][at] =
            load(cache.values, run * 8 + 2 * t + odd, slab * kSlab / 8 + at * 8 + g);
      }
    };
    const auto scales = [&](const KvPool& pool, int run) {
      if constexpr (R != Reading::Q8) return float2{1, 1};
      return __ldcg(
          reinterpret_cast<const float2*>(pool.scales + block * kPageTokens + first_token) +
          run * 4 + t);
    };

    float dots[kRuns][4] = {};
    float2 key_scales[kRuns], value_scales[kRuns];
#pragma unroll
    for (int slab = 0; slab < Size / kSlab; ++slab) {
      load_keys(slab);
      if (slab == 0) {
        if (kLoadsTogether) load_values(0);
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          key_scales[run] = scales(cache.keys, run), value_scales[run] = scales(cache.values, run);
        }
      }
#pragma unroll
      for (int at = 0; at < kSlab / 32; ++at) {
        const uint4 q = queries[slab * kSlab / 8 + at * 4 + t];
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          const uint4 k = as_bf16(keys[run][at]);
          mma(dots[run], {q.x, 0, q.y, 0}, k.x, k.y);
          mma(dots[run], {q.z, 0, q.w, 0}, k.z, k.w);
        }
      }
    }

    float next = largest;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      dots[run][0] *= key_scales[run].x, dots[run][1] *= key_scales[run].y;
    }
    score([&](auto change) {
#pragma unroll
      for (int i = 0; i < 2 * kRuns; ++i) {
        dots[i / 2][i % 2] = change(dots[i / 2][i % 2], i / 2 * 8 + 2 * t + i % 2);
      }
    });
#pragma unroll
    for (const auto& four : dots) next = fmaxf(next, fmaxf(four[0], four[1]));
    const float base = raise_largest(warp_max<4>(next));
    uint32_t weights[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const float even = fast_exp2(dots[run][0] - base), odd = fast_exp2(dots[run][1] - base);
      total += even + odd;
      weights[run] = to_bf16_pair(even * value_scales[run].x, odd * value_scales[run].y);
    }

#pragma unroll
    for (int slab = 0; slab < Size / kSlab; ++slab) {
      if (!kLoadsTogether) load_values(slab);
#pragma unroll
      for (int i = 0; i < kRuns / 2 * kSlab / 64; ++i) {
        const int run = i / (kSlab / 64) * 2, at = i % (kSlab / 64);
        const uint4 v[4] = {as_bf16(values[run][0][at]), as_bf16(values[run][1][at]),
                            as_bf16(values[run + 1][0][at]), as_bf16(values[run + 1][1][at])};
#pragma unroll
        for (int j = 0; j < 4; ++j) {  // transposes, so that a register has two keys of one element
          const auto word = [&](int key) { return (&v[key].x)[j]; };
          mma(sums[(slab * kSlab / 64 + at) * 4 + j],
              {__byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
               __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)},
              weights[run], weights[run + 1]);
        }
      }
    }
  }

  // Rescales what has been summed. Returns what to subtract from scores.
  LANNER_DEVICE float raise_largest(float next) {
    const float base = next == -kInfinity ? 0 : next, factor = fast_exp2(largest - base);
    largest = next;
    total *= factor;
    const float even = __shfl_sync(kAllLanes, factor, lane_id() % 4 * 8);
    const float odd = __shfl_sync(kAllLanes, factor, lane_id() % 4 * 8 + 4);
#pragma unroll
    for (auto& four : sums) four[0] *= even, four[1] *= odd, four[2] *= even, four[3] *= odd;
    return base;
  }

 private:
  using Piece = std::conditional_t<R == Reading::Q8, uint2, uint4>;
  static constexpr int kRuns = kTileKeys / 8;
  // The elements that fit in registers at once.
  static constexpr int kSlab = std::min(Size, R == Reading::Converted ? 64 : 256);
  static constexpr bool kLoadsTogether = kSlab == Size && R != Reading::Converted;

  static LANNER_DEVICE uint4 as_bf16(Piece piece) {
    if constexpr (R == Reading::Q8) {
      return widen(piece);
    } else {
      return piece;
    }
  }
};

// Where a block's strands add up their sums, 8,192 floats at a time.
template <int Size>
struct Exchange {
  static constexpr int kStrands = strands_for(Size);
  static constexpr int kPassPairs = std::min(Size, 1024 / kStrands) / 2;
  float sinks[kHeadsInBlock];
  float largest[kHeadsInBlock][kStrands], totals[kHeadsInBlock][kStrands];
  float2 sums[kStrands][kHeadsInBlock][kPassPairs + 1];

  template <class Softmax>
  LANNER_DEVICE void put(const Softmax& softmax, int strand, int heads, int first_pair = 0) {
    const int g = lane_id() / 4, t = lane_id() % 4;
    if (first_pair == 0) {
      const float total = warp_sum<4>(softmax.total);
      if (t == 0) largest[g][strand] = softmax.largest, totals[g][strand] = total;
    }
#pragma unroll
    for (int i = 0; i < kPassPairs / 8; ++i) {
      const float* four = softmax.sums[first_pair / 8 + i];
      const int pair = i / 4 * 32 + g * 4 + i % 4;
      if (2 * t < heads) sums[strand][2 * t][pair] = {four[0], four[2]};
      if (2 * t + 1 < heads) sums[strand][2 * t + 1][pair] = {four[1], four[3]};
    }
  }

  // After each strand's put(). A head that needs a second pass has a warp for each strand. Calls
  // store(head, pair of elements, their sums, the largest score, the total).
  template <int Warps, class Softmax, class Store>
  LANNER_DEVICE void merge(const Softmax& softmax, int heads, Store store) {
#pragma unroll
    for (int first = 0; first < Size / 2; first += kPassPairs) {
      if (first > 0) {
        __syncthreads();
        put(softmax, warp_id(), heads, first);
      }
      __syncthreads();
#pragma unroll 2
      for (int i = threadIdx.x; i < heads * kPassPairs; i += Warps * 32) {
        const int head = i / kPassPairs, pair = i % kPassPairs;
        float overall = -kInfinity, sum = 0;
#pragma unroll
        for (const float own : largest[head]) overall = fmaxf(overall, own);
        float2 y = {0, 0};
#pragma unroll
        for (int from = 0; from < kStrands; ++from) {
          const float weight =
              fast_exp2(largest[head][from] - (overall == -kInfinity ? 0 : overall));
          const float2 x = sums[from][head][pair];
          y = {fmaf(weight, x.x, y.x), fmaf(weight, x.y, y.y)};
          sum = fmaf(weight, totals[head][from], sum);
        }
        store(head, first + pair, y, overall, sum);
      }
    }
  }
};

template <int Size, Reading R, int Warps>
__global__ void __launch_bounds__(Warps * 32, 2 * strands_for(Size) / Warps)
    attend_kernel(const __grid_constant__ Arguments arguments, Stamp stamp) {
  using Softmax = Accumulator<Size, R>;
  constexpr int kStrands = strands_for(Size), kTileKeys = Softmax::kTileKeys;
  __shared__ uint4 queries[kHeadsInBlock][Size / 8 + 4];
  __shared__ float2 turns[Size / 2];
  __shared__ Exchange<Size> exchange;
  const Attention& p = arguments.task.attention;
  const KvCache& cache = p.heads.cache;
  let_next_kernel_start();

  const int warp = warp_id(), span = blockIdx.y;
  const int group = p.heads.query_heads / cache.heads, shares = ceil_div(group, kHeadsInBlock);
  const int kv_head = blockIdx.x / shares, first_in_group = blockIdx.x % shares * kHeadsInBlock;
  const int first_head = kv_head * group + first_in_group;
  const int heads = min(kHeadsInBlock, group - first_in_group);
  const int row = row_at(arguments, blockIdx.z);
  const RowInfo info = p.heads.rows[row];
  const KeyRange keys = visible_keys(p, info);
  const int spans = span_count(keys.end - keys.first, Size, arguments.spread);
  if (span >= spans) return;
  const int tiles = ceil_div(keys.end, kTileKeys) - keys.first / kTileKeys;
  const int end_tile = keys.first / kTileKeys + tiles * (span + 1) / spans;
  const int first_tile = keys.first / kTileKeys + tiles * span / spans;
  int tile = first_tile + warp;
  const auto block_at = [&](int tile) {
    return block_of(cache, info, min(tile, end_tile - 1) * kTileKeys, kv_head);
  };

  int64_t block = block_at(tile);
  const int64_t last_block = block_at(end_tile);
  if (tile < end_tile) {
    const int key_bytes = Size * element_bytes(cache.type);
    const int64_t first_byte = (block * kPageTokens + tile * kTileKeys % kPageTokens) * key_bytes;
    for (int at = lane_id() * 64; at < kTileKeys * key_bytes; at += 32 * 64) {
      prefetch_to_l2(cache.keys.data + first_byte + at);
      prefetch_to_l2(cache.values.data + first_byte + at);
    }
  }
  const int own = min(lane_id() / 4, heads - 1);  // spare lanes repeat the last head
  const float slope = p.slopes ? p.slopes[first_head + own] : 0;
  if (threadIdx.x < heads) exchange.sinks[threadIdx.x] = sink_of(p, first_head + threadIdx.x);
  compute_turns(p.heads.rope, info.position, turns);
  if (threadIdx.x * 8 < cache.key_size) {
    if (p.heads.query_norm.gain) prefetch_to_l1(p.heads.query_norm.gain + threadIdx.x * 8);
    if (p.heads.key_norm.gain) prefetch_to_l1(p.heads.key_norm.gain + threadIdx.x * 8);
  }
  __syncthreads();
  wait_for_inputs(stamp);

  // The last span holds the new key, and its block writes that before reading it back.
  const int writes = p.heads.keys.data && span == spans - 1 ? 2 : 0;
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

  Softmax softmax;
  const bool plain = has_plain_scores(p);
#pragma unroll 1
  for (int turn = 0, strand = warp; turn < kStrands / Warps; ++turn, strand += Warps) {
    softmax = {};
    for (tile = first_tile + strand; tile < end_tile; tile += kStrands) {
      const bool ends_strand = Warps < kStrands && tile + kStrands >= end_tile;
      const int64_t next_block =
          block_at(ends_strand ? first_tile + strand + Warps : tile + kStrands);
      const int first_key = tile * kTileKeys;
      softmax.add_tile(cache, block, first_key % kPageTokens, queries[own], [&](auto for_each_key) {
        if (plain) {
          for_each_key([&](float dot, int) { return dot * (p.scale * kLog2E); });
        } else {
          for_each_key([&](float dot, int i) {
            return full_score(p, dot, info, row, slope, first_key + i) * kLog2E;
          });
        }
        const int first = keys.first - first_key, end = keys.end - first_key;
        for_each_key(
            [&](float score, int i) { return i >= first && i < end ? score : -kInfinity; });
      });
      block = next_block;
    }
    exchange.put(softmax, strand, heads);
  }

  exchange.template merge<Warps>(
      softmax, heads, [&](int own_head, int pair, float2 y, float largest, float sum) {
        const int head = first_head + own_head;
        if (spans == 1) {
          const float factor = softmax_factor(exchange.sinks[own_head], largest, sum);
          return store_attended(p, row, head, 2 * pair, {y.x * factor, y.y * factor});
        }
        auto* partial = reinterpret_cast<float2*>(partial_of(arguments, blockIdx.z, head, span));
        partial[pair] = y;
        if (pair == 0) partial[Size / 2] = {largest, sum};
      });
}

// A block merges the spans of 64 elements of one head.
__global__ void __launch_bounds__(kMergeWarps * 32)
    merge_kernel(const __grid_constant__ Arguments arguments, Stamp stamp) {
  extern __shared__ float4 exchange[];
  const Attention& p = arguments.task.attention;
  let_next_kernel_start();
  const int head = blockIdx.x, pair = blockIdx.y * 32 + lane_id();
  const int row = row_at(arguments, blockIdx.z);
  const KeyRange keys = visible_keys(p, p.heads.rows[row]);
  const int spans = span_count(keys.end - keys.first, p.heads.cache.size, arguments.spread);
  const float sink = sink_of(p, head);
  wait_for_inputs(stamp);
  if (spans == 1) return;

  // Two weighted values, the largest score, and the sum.
  const auto merged = [](float4 a, float4 b) {
    const float largest = fmaxf(a.z, b.z), base = largest == -kInfinity ? 0 : largest;
    const float u = fast_exp2(a.z - base), v = fast_exp2(b.z - base);
    return float4{fmaf(a.x, u, b.x * v), fmaf(a.y, u, b.y * v), largest, fmaf(a.w, u, b.w * v)};
  };
  constexpr float4 kNothing = {0, 0, -kInfinity, 0};
  float4 state = kNothing;
  for (int first = threadIdx.x / 32 * 4; first < spans; first += 4 * kMergeWarps) {
    float4 parts[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int span = first + i;
      parts[i] = kNothing;
      if (span >= spans) continue;
      const auto* partial =
          reinterpret_cast<float2*>(partial_of(arguments, blockIdx.z, head, span));
      const float2 y = partial[pair], scale = partial[p.heads.cache.size / 2];
      parts[i] = {y.x, y.y, scale.x, scale.y};
    }
    state = merged(state, merged(merged(parts[0], parts[1]), merged(parts[2], parts[3])));
  }
  // Merging with nothing changes no bit, so warps that would have no span need not be launched.
  if (const int warps = blockDim.x / 32; warps > 1) {
    exchange[threadIdx.x] = state;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    const auto one = [&](int i) { return i < warps ? exchange[i * 32 + lane_id()] : kNothing; };
    const auto four = [&](int i) {
      return merged(merged(one(i), one(i + 1)), merged(one(i + 2), one(i + 3)));
    };
    state = merged(merged(four(0), four(4)), merged(four(8), four(12)));
  }
  const float factor = softmax_factor(sink, state.z, state.w);
  store_attended(p, row, head, 2 * pair, {state.x * factor, state.y * factor});
}

template <int Size, int Warps>
auto kernel_for(KvType type) {
  return type == KvType::BF16 ? attend_kernel<Size, Reading::Bf16, Warps>
         : type == KvType::Q8 ? attend_kernel<Size, Reading::Q8, Warps>
                              : attend_kernel<Size, Reading::Converted, Warps>;
}

}  // namespace

void launch_row_attention(Queue& queue, const RowAttention& task, const Work& work) {
  const Heads& heads = task.attention.heads;
  const KvCache& cache = heads.cache;
  const int units = cache.heads * ceil_div(heads.query_heads / cache.heads, kHeadsInBlock);
  const int resident = queue.card().multiprocessors * 2;
  const bool batch = units * task.rows > resident;
  const int warps = batch ? kBatchWarps : strands_for(cache.size);
  // A deterministic row is split as if it were alone, but later and less, in case it is not.
  const Spread spread{
      std::clamp(resident / units / (queue.deterministic() ? 1 : task.rows), 1, 128),
      queue.deterministic() ? 4 : 2, queue.deterministic() ? 3 : 1};
  const int window = task.attention.causal ? task.attention.window : 0;
  const int spans =
      span_count(window ? std::min(window, task.longest) : task.longest, cache.size, spread);

  void (*kernel)(Arguments, Stamp) = nullptr;
  with_head_size(cache.size, [&](auto size) {
    kernel = batch ? kernel_for<size, kBatchWarps>(cache.type)
                   : kernel_for<size, strands_for(size)>(cache.type);
  });
  const int rows_at_once = spans == 1 ? 1 << 15 : kAttentionSplits / spans;
  for (int first = 0; first < task.rows; first += rows_at_once) {
    const int rows = std::min(rows_at_once, task.rows - first);
    const Arguments arguments{task, first, spread, spans};
    queue.launch(kernel, {dim3(units, spans, rows), warps * 32}, arguments,
                 first == 0 ? work : Work{work.name});
    if (spans > 1) {
      const int threads = 32 * std::min(ceil_div(spans, 4), kMergeWarps);
      queue.launch(merge_kernel,
                   {dim3(heads.query_heads, cache.size / 64, rows), threads, threads * 16},
                   arguments, {"attention merge"});
    }
  }
}

}  // namespace lanner::cuda
