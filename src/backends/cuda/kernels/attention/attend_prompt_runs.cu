// Attention for deterministic prefill, with the bits that each row would get alone. Bound by
// reading shared memory.
//
// A block takes one KV head of a run, and each warp one or two octets of its queries. They go
// through the strands and spans that decoding would spread over the card, one after another, and
// share each tile of keys.

#include "backends/cuda/kernels/attention/spans.cuh"
#include "backends/cuda/kernels/attention/strands.cuh"

namespace lanner::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int octets_for(int size) { return size <= 128 ? 2 : 1; }
constexpr int block_queries(int size) { return kThreads / 32 * octets_for(size) * kOctet; }

template <int Size>
struct Shared {
  static constexpr int kStages = Size <= 128 ? 4 : 3;
  StagedTile<Size, Reading::Bf16> tiles[kStages];
  Softmax<Size> spans_so_far[octets_for(Size)][kThreads];
};

// The tiles of a cut, strand by strand.
template <int TileKeys, int Strands>
struct Walk {
  Cut cut;
  int span = 0, strand = 0;
  int first = cut.first_tile<TileKeys>(0), end = cut.first_tile<TileKeys>(1), tile = first;

  LANNER_DEVICE bool ends_strand() const { return tile + Strands >= end; }
  LANNER_DEVICE bool ends_span() const {
    return ends_strand() && strand + 1 == min(Strands, end - first);
  }
  LANNER_DEVICE bool is_done() const { return span >= cut.spans; }
  LANNER_DEVICE void advance() {
    if (!ends_strand()) {
      tile += Strands;
    } else if (!ends_span()) {
      tile = first + ++strand;
    } else {
      strand = 0, tile = first = end;
      end = cut.first_tile<TileKeys>(++span + 1);
    }
  }
};

template <int Size>
__global__ void __launch_bounds__(kThreads, 2)
    attend_kernel(const __grid_constant__ SpanLaunch launch, Stamp stamp) {
  constexpr int kOctets = octets_for(Size), kStages = Shared<Size>::kStages;
  using Sums = Strand<Size, Reading::Bf16, kOctets>;
  constexpr int kTileKeys = Sums::kTileKeys;
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<Size>*>(memory);
  const Attention& p = launch.task.attention;
  const KvCache& cache = p.heads.cache;
  begin_kernel(stamp);

  const int group = p.heads.query_heads / cache.heads, shares = gridDim.x / cache.heads;
  const int kv_head = blockIdx.x / shares;
  const QueryTile run = launch.run_at(gridDim.y - 1 - blockIdx.y);  // the longest first
  const int count = run.rows * group, block_first = blockIdx.x % shares * block_queries(Size);
  if (block_first >= count) return;
  const RowInfo& first_row = p.heads.rows[run.first_row];
  const int warp_first = block_first + warp_id() * kOctets * kOctet;
  // Spare lanes repeat the last query.
  const auto index_of = [&](int octet) { return warp_first + octet * kOctet + lane_id() / 4; };
  const auto row_of = [&](int octet) {
    return run.first_row + min(index_of(octet), count - 1) / group;
  };
  const auto head_of = [&](int octet) {
    return kv_head * group + min(index_of(octet), count - 1) % group;
  };
  HeldQuery<Size> queries[kOctets];
  KeyRange visible[kOctets];
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    queries[octet].load(p.heads, row_of(octet), head_of(octet));
    visible[octet] = visible_keys(p, p.heads.rows[row_of(octet)]);
    shared.spans_so_far[octet][threadIdx.x] = {};
  }

  Walk<kTileKeys, strands_for(Size)> at{launch.cut(first_row, run.rows)}, ahead = at;
  // A tile behind the window may have no page, and any other will do for it.
  const int first_held = visible_keys(p, first_row).first;
  const int* pages = cache.pages + first_row.first_page * cache.groups;
  // Used a turn later, so that nothing waits for it.
  const auto page_ahead = [&] {
    const unsigned key = max(min(ahead.tile * kTileKeys, ahead.cut.keys.end - 1), first_held);
    return pages[key / kPageTokens * cache.groups];
  };
  int page = page_ahead();
  const auto fetch = [&](int stage) {
    if (!ahead.is_done()) {
      shared.tiles[stage].template fetch<kThreads, false>(
          {cache, int64_t{page} * cache.heads + kv_head, ahead.tile});
      ahead.advance();
    }
    page = page_ahead();
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage);

  Sums strand;
  Softmax<Size> span[kOctets];
#pragma unroll 1
  for (unsigned turn = 0; !at.is_done(); ++turn, at.advance()) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    fetch((turn + kStages - 1) % kStages);
    if (warp_first >= count) continue;
    const int first_key = at.tile * kTileKeys;
    strand.add_tile(
        shared.tiles[turn % kStages], [&](int octet, int i) { return queries[octet].pieces[i]; },
        [&](int octet, auto for_each_key) {
          score_tile(p, true, visible[octet], first_key, for_each_key,
                     [](float dot, int) { return dot; });
        });
    if (!at.ends_strand()) continue;
    strand.finish();
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) span[octet].add(strand.octets[octet]);
    strand = {};
    if (!at.ends_span()) continue;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      shared.spans_so_far[octet][threadIdx.x].add(span[octet]);
      span[octet] = {};
    }
  }
#pragma unroll 1
  for (int octet = 0; octet < kOctets; ++octet) {
    shared.spans_so_far[octet][threadIdx.x].store(p, index_of(octet) < count ? row_of(octet) : -1,
                                                  head_of(octet));
  }
}

}  // namespace

void launch_prompt_runs(Queue& queue, const SpanLaunch& launch, int runs, const Work& work) {
  const Heads& heads = launch.task.attention.heads;
  with_head_size(heads.cache.size, [&](auto size) {
    if constexpr (size <= 256) {
      const int shares =
          ceil_div(kRunRows * heads.query_heads / heads.cache.heads, block_queries(size));
      queue.launch(attend_kernel<size>,
                   {dim3(heads.cache.heads * shares, runs), kThreads, sizeof(Shared<size>)}, launch,
                   work);
    }
  });
}

}  // namespace lanner::cuda
