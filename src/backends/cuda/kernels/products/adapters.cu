// The two small products of adapters. Both are bound by their latency, so they fetch their weights
// before their inputs exist. A block takes a tile of rows that share an adapter, and the tensor
// cores keep those rows apart: a row's bits depend on no other.
//
// The order of a sum's terms is free, so a lane multiplies whole words of neighbouring columns.

#include <algorithm>

#include "backends/cuda/kernels/products/adapters.cuh"
#include "backends/cuda/kernels/products/segment_sums.cuh"

namespace lanner::cuda {
namespace {

static_assert(kLowRankPadding == kChunkColumns && kAdapterTileRows == 16 && kRankBlock == 16);

constexpr int kDownWarps = 16, kUpWarps = 8;

struct Down {
  Adapters adapters;
  Operand in;
  float* factors;
  bool follows_product;
};

// One block of each tile finds the norm's factors, a warp to a row.
LANNER_DEVICE void leave_factors(const Down& arguments, const AdapterTile& tile) {
  static_assert(kDownWarps == kAdapterTileRows);
  if (!arguments.in.squares || (blockIdx.x | blockIdx.y) != 0 || warp_id() >= tile.count) return;
  const int row = tile.rows[warp_id()];
  const float factor = find_factor<true>(arguments.in, row);
  if (lane_id() == 0) arguments.factors[row] = factor;
}

// A block has one split of the columns, one rank block and one tile. Its warps take chunks in turn.
__global__ void __launch_bounds__(kDownWarps * 32)
    down_kernel(const __grid_constant__ Down arguments, Stamp stamp) {
  __shared__ float2 partial[kDownWarps][kAdapterTileRows][kRankBlock / 2];
  let_next_kernel_start();
  const Adapters& adapters = arguments.adapters;
  const AdapterTile& tile = adapters.tiles[blockIdx.z];
  const LowRanks* projection = adapters.projections;
  int block = blockIdx.y;
  for (; block >= projection->rank_blocks; ++projection) block -= projection->rank_blocks;
  const OwnRanks own(*projection, tile.adapter);
  // Beside a product, the first block waits for that only once it has nothing else to do.
  const bool waits_last = arguments.follows_product && (blockIdx.x | blockIdx.y | blockIdx.z) == 0;
  if (block >= own.blocks) {
    if (!arguments.follows_product) wait_for_inputs(stamp);
    leave_factors(arguments, tile);
    if (waits_last) wait_for_inputs(stamp);
    return;
  }

  const int warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4, count = tile.count;
  const int rows[2] = {tile.rows[g], tile.rows[g + 8]};
  const int stored_row = tile.rows[threadIdx.x / kRankBlock % kAdapterTileRows];
  const int chunks = ceil_div(arguments.in.width, kChunkColumns);
  const int end = chunks * (blockIdx.x + 1) / adapters.splits;
  int chunk = chunks * blockIdx.x / adapters.splits + warp;
  uint4 weights[2][2];  // for eight ranks, and half of a chunk
  const auto load_weights = [&] {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t rank = block * kRankBlock + i / 2 * 8 + g;
      weights[i / 2][i % 2] = __ldg(own.down + (rank * chunks + chunk) * 8 + i % 2 * 4 + t);
    }
  };
  if (chunk < end) load_weights();
  if (!arguments.follows_product) wait_for_inputs(stamp);

  float sums[2][4] = {};
#pragma unroll 1
  while (chunk < end) {
    uint4 x[2][2];  // for eight rows, and half of a chunk
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint16_t* piece =
          element_of(arguments.in, rows[i / 2], chunk * kChunkColumns + i % 2 * 32 + t * 8);
      x[i / 2][i % 2] =
          i / 2 * 8 + g < count ? __ldcg(reinterpret_cast<const uint4*>(piece)) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 low = x[0][i % 2], high = x[1][i % 2], w = weights[i / 2][i % 2];
      mma(sums[i / 2], {low.x, high.x, low.y, high.y}, w.x, w.y);
      mma(sums[i / 2], {low.z, high.z, low.w, high.w}, w.z, w.w);
    }
    if ((chunk += kDownWarps) < end) load_weights();
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    partial[warp][i % 2 * 8 + g][i / 2 * 4 + t] = {sums[i / 2][i % 2 * 2],
                                                   sums[i / 2][i % 2 * 2 + 1]};
  }
  __syncthreads();
  if (threadIdx.x < count * kRankBlock) {
    float sum = 0;
#pragma unroll
    for (const auto& of_warp : partial) sum += reinterpret_cast<const float*>(of_warp)[threadIdx.x];
    ranks_at(adapters, stored_row, blockIdx.x, blockIdx.y)[threadIdx.x % kRankBlock] = sum;
  }
  leave_factors(arguments, tile);
  if (waits_last) wait_for_inputs(stamp);
}

struct Up {
  Product product;
  Adapters adapters;
  Terms terms;
};

LANNER_DEVICE float4 plus(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Adds up the splits of a tile's ranks, as bf16 [rank block][row][kRankBlock].
LANNER_DEVICE void stage_ranks(const Adapters& adapters, const AdapterTile& tile,
                               const OwnRanks& own, int first_thread, uint2* staged) {
  constexpr int kAtOnce = 4, kThreads = kUpWarps * 32;
#pragma unroll 1
  for (int i = (threadIdx.x + first_thread) % kThreads; i < own.blocks * 64; i += kThreads) {
    const int row = i / 4 % kAdapterTileRows, splits = row < tile.count ? adapters.splits : 0;
    const float* ranks =
        ranks_at(adapters, tile.rows[row], 0, own.all.first_block + i / 64) + i % 4 * 4;
    const int stride = adapters.rank_blocks * kRankBlock;
    float4 sum = {};
#pragma unroll 1
    for (int first = 0; first < splits; first += kAtOnce) {
      float4 pieces[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        const auto* piece = reinterpret_cast<const float4*>(ranks + (first + j) * stride);
        pieces[j] = first + j < splits ? __ldcg(piece) : float4{};
      }
#pragma unroll
      for (const float4& piece : pieces) sum = plus(sum, piece);
    }
    staged[i] = {to_bf16_pair(sum.x, sum.y), to_bf16_pair(sum.z, sum.w)};
  }
}

// A warp has `Tiles` tiles of the product's columns. A lane adds up four neighbouring sums of rows
// g and g + 8 for each, which then reach an OutputPair through shared memory.
template <int Tiles>
__global__ void __launch_bounds__(kUpWarps * 32, Tiles == 1 ? 3 : 4)
    up_kernel(const __grid_constant__ Up arguments, Stamp stamp) {
  constexpr int kTiles = kUpWarps * Tiles, kPairs = 8 * kTiles, kAtOnce = Tiles == 1 ? 4 : 1;
  extern __shared__ uint2 staged[];
  __shared__ float4 totals[kAdapterTileRows][4 * kTiles + 4];
  __shared__ float factors[kAdapterTileRows];
  __shared__ AdapterTile tile;
  let_next_kernel_start();
  const Product& p = arguments.product;
  const Adapters& adapters = arguments.adapters;
  const Terms& terms = arguments.terms;
  if (threadIdx.x == 0) tile = adapters.tiles[blockIdx.y];
  __syncthreads();
  int first_tile = blockIdx.x * kTiles, first_column = 0;
  const Matrix& part = p.find_part(first_tile, kTiles);
  for (const Matrix* before = p.parts; before < &part; ++before) {
    first_column += round_up(before->rows, 4);
  }
  const OwnRanks sides[2] = {ranks_of_side(p, part, adapters, tile.adapter, 0),
                             ranks_of_side(p, part, adapters, tile.adapter, 1)};
  const int warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4;
  const int own_tile = first_tile + warp * Tiles;
  // Side 0 gives a lane's gates, or else the first two of its sums.
  const auto weights_of = [&](int side, int block, int index) {
    const int at = min(own_tile + index, part.tiles - 1);
    const int output = p.gated ? at * 8 + g : at * kTileRows + g / 2 * 4 + side * 2 + g % 2;
    return reinterpret_cast<const uint2*>(sides[side].up_at(block, output)) + t;
  };
  uint2 weights[Tiles][2];
  const auto load_weights = [&](int block) {
#pragma unroll
    for (int i = 0; i < 2 * Tiles; ++i) {
      weights[i / 2][i % 2] =
          block < sides[i % 2].blocks ? __ldg(weights_of(i % 2, block, i / 2)) : uint2{};
    }
  };
  load_weights(0);
#pragma unroll
  for (int i = 0; i < 2 * Tiles; ++i) {
#pragma unroll 1
    for (int block = 1 + t; block < sides[i % 2].blocks; block += 4) {
      prefetch_to_l2(weights_of(i % 2, block, i / 2));
    }
  }
  wait_for_inputs(stamp);

  // The product's sums are on their way while the ranks are staged.
  const auto load_term = [&](int term, int index, int half) {
    const int column = (own_tile + index) * kTileRows + 4 * t, row = half * 8 + g;
    const float* at = row_of(terms.first, tile.rows[row]) + term * terms.stride + first_column;
    const bool present = term < terms.count && row < tile.count && column < part.rows;
    return present ? __ldcg(reinterpret_cast<const float4*>(at + column)) : float4{};
  };
  float4 totals_of_lane[Tiles][2];
#pragma unroll
  for (int i = 0; i < 2 * Tiles; ++i) totals_of_lane[i / 2][i % 2] = load_term(0, i / 2, i % 2);
  // The last warp has the least to stage.
  if (p.in.squares && warp == kUpWarps - 1 && lane_id() < tile.count) {
    factors[lane_id()] = __ldcg(p.factors + tile.rows[lane_id()]);
  }
  const auto stage_sides = [&] {
    stage_ranks(adapters, tile, sides[0], 0, staged);
    if (p.gated) stage_ranks(adapters, tile, sides[1], 128, staged + 64 * sides[0].blocks);
  };
  // Only a small block has the registers to wait for further terms meanwhile.
  const bool stages_first = Tiles > 1 || terms.count == 1;
  if (stages_first) stage_sides();
#pragma unroll 1
  for (int first = 1; first < terms.count; first += kAtOnce) {
    float4 loaded[kAtOnce * Tiles * 2];
#pragma unroll
    for (int i = 0; i < kAtOnce * Tiles * 2; ++i) {
      loaded[i] = load_term(first + i / 2 / Tiles, i / 2 % Tiles, i % 2);
    }
    if (!stages_first && first == 1) stage_sides();
#pragma unroll
    for (int i = 0; i < kAtOnce * Tiles * 2; ++i) {
      float4& total = totals_of_lane[i / 2 % Tiles][i % 2];
      total = plus(total, loaded[i]);
    }
  }
  __syncthreads();

  // From the order of the columns to that of the sides, or back.
  const auto reordered = [&](float4 y) { return p.gated ? float4{y.x, y.z, y.y, y.w} : y; };
  float sums[Tiles][2][4];
#pragma unroll
  for (int i = 0; i < 2 * Tiles; ++i) {
    const float4 y = reordered(totals_of_lane[i / 2][i % 2]);
    float *a = sums[i / 2][0] + i % 2 * 2, *b = sums[i / 2][1] + i % 2 * 2;
    a[0] = y.x, a[1] = y.y, b[0] = y.z, b[1] = y.w;
  }
#pragma unroll 1
  for (int block = 0; block < max(sides[0].blocks, sides[1].blocks); ++block) {
    if (block > 0) load_weights(block);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (block >= sides[side].blocks) continue;
      const uint2* ranks = staged + 64 * (block + (side && p.gated ? sides[0].blocks : 0));
      const uint2 low = ranks[lane_id()], high = ranks[32 + lane_id()];
#pragma unroll
      for (int i = 0; i < Tiles; ++i) {
        mma(sums[i][side], {low.x, high.x, low.y, high.y}, weights[i][side].x, weights[i][side].y);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * Tiles; ++i) {
    const float *a = sums[i / 2][0] + i % 2 * 2, *b = sums[i / 2][1] + i % 2 * 2;
    const float4 y = reordered({a[0], a[1], b[0], b[1]});
    // Nothing has written the sums past a part's end.
    const int left = part.rows - (own_tile + i / 2) * kTileRows - 4 * t;
    totals[i % 2 * 8 + g][(warp * Tiles + i / 2) * 4 + t] = {
        y.x, left > 1 ? y.y : 0, left > 2 ? y.z : 0, left > 3 ? y.w : 0};
  }

  // A thread has one pair of columns, and fetches for a row while it finishes an earlier one.
  constexpr int kRowStep = kUpWarps * 32 / kPairs;
  const int pair = threadIdx.x % kPairs, first_row = threadIdx.x / kPairs;
  const auto rows_at = [&](int row) { return RowTile{0, tile.rows[row], 1}; };
  OutputPair next(p, part, rows_at(first_row), first_tile, kTiles, pair);
  if (first_row < tile.count) next.fetch_inputs(p, rows_at(first_row));
  __syncthreads();
#pragma unroll 1
  for (int row = first_row; row < tile.count; row += kRowStep) {
    const OutputPair output = next;
    if (row + kRowStep < tile.count) next.fetch_inputs(p, rows_at(row + kRowStep));
    output.finish(
        p, part, rows_at(row), 1,
        [&](int, int, int, int) { return reinterpret_cast<const float2*>(totals[row])[pair]; },
        [&](int) { return factors[row]; });
  }
}

}  // namespace

int rank_splits(const Product& product) {
  return std::min(ceil_div(product.chunks(), kDownWarps), int{kMaxRankSplits});
}

void launch_down_to_ranks(Queue& queue, const Product& p, const Adapters& adapters,
                          bool follows_product, const Work& work) {
  queue.launch(down_kernel,
               {dim3(adapters.splits, adapters.rank_blocks, adapters.tile_count), kDownWarps * 32},
               Down{adapters, p.in, p.factors, follows_product}, work);
}

void launch_finish_adapted(Queue& queue, const Product& p, const Adapters& adapters,
                           const Terms& terms, const Work& work) {
  constexpr int kLong = 2;
  // Larger blocks have more loads in flight, but there must be enough of them to fill the card.
  const bool large =
      p.blocks(kUpWarps * kLong) * adapters.tile_count > 3 * queue.card().multiprocessors / 2;
  const int tiles = kUpWarps * (large ? kLong : 1);
  const int staged_bytes = adapters.rank_blocks * kAdapterTileRows * kRankBlock * 2;
  queue.launch(large ? up_kernel<kLong> : up_kernel<1>,
               {dim3(p.blocks(tiles), adapters.tile_count), kUpWarps * 32, staged_bytes},
               Up{p, adapters, terms}, work);
}

}  // namespace lanner::cuda
