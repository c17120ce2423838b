// Attention for a few consecutive rows of a sequence, such as drafts. A block takes one KV head, a
// span of keys, and one or two octets of the rows' queries, which share each read. The blocks with
// the other queries find the keys in L2, which bounds it.

#include "backends/cuda/kernels/attention/spans.cuh"
#include "backends/cuda/kernels/attention/strands.cuh"

namespace lanner::cuda {
namespace {

template <int Size, Reading R, int Octets>
__global__ void __launch_bounds__(strands_for(Size) * 32, 2)
    attend_kernel(const __grid_constant__ SpanLaunch launch, Stamp stamp) {
  using Sums = Strand<Size, R, Octets>;
  constexpr int kWarps = strands_for(Size), kTileKeys = Sums::kTileKeys, kQueries = Octets * kOctet;
  struct Query {
    int row, head;  // the row within the run
    float slope, sink;
    KeyRange visible;
  };
  __shared__ Query queries[kQueries];
  __shared__ uint4 elements[kQueries][Size / 8 + 4];
  __shared__ Exchange<Size> exchange;
  const Attention& p = launch.task.attention;
  const KvCache& cache = p.heads.cache;
  let_next_kernel_start();

  const int span = blockIdx.y, shares = gridDim.x / cache.heads;
  const int kv_head = blockIdx.x / shares, share = blockIdx.x % shares;
  const int group = p.heads.query_heads / cache.heads;
  const QueryTile run = launch.run_at(blockIdx.z);
  const int count = min(kQueries, run.rows * group - share * kQueries);
  const RowInfo first_row = p.heads.rows[run.first_row];
  const Cut cut = launch.cut(first_row, run.rows);
  if (span >= cut.spans || count <= 0) return;

  const auto row_at = [&](int row) {
    RowInfo info = first_row;
    info.position += row;
    return info;
  };
  if (threadIdx.x < kQueries) {  // spare ones repeat the last query
    const int index = share * kQueries + min(static_cast<int>(threadIdx.x), count - 1);
    const int row = index / group, head = kv_head * group + index % group;
    queries[threadIdx.x] = {row, head, p.slopes ? p.slopes[head] : 0, sink_of(p, head),
                            visible_keys(p, row_at(row))};
  }
  const int first_tile = cut.first_tile<kTileKeys>(span) + warp_id();
  const int end_tile = cut.first_tile<kTileKeys>(span + 1);
  // A tile behind the window may have no page, and any other will do for it.
  const int first_held = visible_keys(p, first_row).first;
  const auto block_at = [&](int tile) {
    return block_of(cache, first_row, max(min(tile, end_tile - 1) * kTileKeys, first_held),
                    kv_head);
  };
  int64_t block = block_at(first_tile);
  // Blocks with the same keys each ask for another round of them.
  if (const int tile = first_tile + share * kWarps; tile < end_tile) {
    CachedTile<Size, R>(cache, block_at(tile), tile).prefetch();
  }
  __syncthreads();
  wait_for_inputs(stamp);

  for (int i = threadIdx.x; i < kQueries * Size / 8; i += kWarps * 32) {
    const Query& query = queries[i / (Size / 8)];
    const int64_t head = int64_t{run.first_row + query.row} * p.heads.query_heads + query.head;
    elements[i / (Size / 8)][i % (Size / 8)] = __ldcg(
        reinterpret_cast<const uint4*>(p.heads.ready_queries + head * Size) + i % (Size / 8));
  }
  __syncthreads();

  Sums sums;
  const bool plain = has_plain_scores(p);
  const auto own = [](int octet) { return octet * kOctet + lane_id() / 4; };
  for (int tile = first_tile; tile < end_tile; tile += kWarps) {
    const int64_t next_block = block_at(tile + kWarps);
    const int first_key = tile * kTileKeys;
    sums.add_tile(
        CachedTile<Size, R>(cache, block, tile),
        [&](int octet, int i) { return elements[own(octet)][4 * i + lane_id() % 4]; },
        [&](int octet, auto for_each_key) {
          const Query& query = queries[own(octet)];
          score_tile(p, plain, query.visible, first_key, for_each_key, [&](float dot, int key) {
            return full_score(p, dot, row_at(query.row), run.first_row + query.row, query.slope,
                              key);
          });
        });
    block = next_block;
  }

  sums.finish();
#pragma unroll
  for (int octet = 0; octet < Octets; ++octet) {
    const int present = min(kOctet, count - octet * kOctet);
    if (present <= 0) break;
    if (octet > 0) __syncthreads();
    exchange.put(sums.octets[octet], warp_id(), present);
    exchange.template merge<kWarps>(
        sums.octets[octet], present, [&](int index, int pair, float2 y, float largest, float sum) {
          const Query& query = queries[octet * kOctet + index];
          if (cut.spans == 1) {
            const float factor = softmax_factor(query.sink, largest, sum);
            return store_attended(p, run.first_row + query.row, query.head, 2 * pair,
                                  {y.x * factor, y.y * factor});
          }
          float2* partial = launch.partial_of(blockIdx.z * launch.task.runs.most_rows + query.row,
                                              query.head, span);
          partial[pair] = y;
          if (pair == 0) partial[Size / 2] = {largest, sum};
        });
  }
}

template <int Size, int Octets>
SpanKernel kernel_for(KvType type) {
  return with_reading(type, [](auto reading) {
    return SpanKernel{attend_kernel<Size, reading, Octets>, strands_for(Size), Octets * kOctet};
  });
}

}  // namespace

SpanKernel run_kernel(const KvCache& cache, bool two_octets) {
  SpanKernel kernel{};
  with_head_size(cache.size, [&](auto size) {
    constexpr int kMostOctets = size <= 256 ? 2 : 1;
    kernel =
        two_octets ? kernel_for<size, kMostOctets>(cache.type) : kernel_for<size, 1>(cache.type);
  });
  return kernel;
}

}  // namespace lanner::cuda
