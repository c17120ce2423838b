// Adds up a deterministic wide product's segments. Reads the sums once, mostly from L2.

#include "backends/cuda/kernels/products/segment_sums.cuh"

namespace lanner::cuda {
namespace {

constexpr int kTiles = 64;

// Blocks that start early go wherever there is room. At this size only two fit, so they spread.
__global__ void __maxnreg__(64)
    finish_kernel(const __grid_constant__ SegmentSums arguments, Stamp stamp) {
  const Product& p = arguments.product;
  let_next_kernel_start();
  int first_tile = blockIdx.x * kTiles;
  const Matrix& part = p.find_part(first_tile, kTiles);
  const RowTile rows{0, arguments.first_row + static_cast<int>(blockIdx.y), 1};
  OutputPair output(p, part, rows, first_tile, kTiles, threadIdx.x);
  const int column = first_tile * kTileRows + 2 * threadIdx.x;
  const float* in = row_of(arguments.sums, blockIdx.y) + part.first_column + column;
  wait_for_inputs(stamp);
  float2 sums[kMaxSegments] = {};
#pragma unroll
  for (int i = 0; i < kMaxSegments; ++i, in += p.split_stride) {
    if (i < p.splits && column < part.rows) sums[i].x = in[0];
    if (i < p.splits && column + 1 < part.rows) sums[i].y = in[1];
  }
  output.fetch_inputs(p, rows);
  const float factor = p.in.squares ? find_factor(p.in, rows.first) : 1;
  output.finish(
      p, part, rows, p.splits, [&](int segment, int, int, int) { return sums[segment]; },
      [&](int) { return factor; });
}

constexpr int kFactorWarps = 8;

__global__ void factors_kernel(const __grid_constant__ Product p, Stamp stamp) {
  begin_kernel(stamp);
  const int row = min(blockIdx.x * kFactorWarps + warp_id(), p.rows - 1);
  p.factors[row] = find_factor(p.in, row);
}

}  // namespace

void launch_norm_factors(Queue& queue, const Product& product) {
  queue.launch(factors_kernel, {dim3(ceil_div(product.rows, kFactorWarps)), kFactorWarps * 32},
               product, {"norm factors", 16.0 * product.rows * product.chunks()});
}

void launch_finish_segments(Queue& queue, const SegmentSums& sums) {
  queue.launch(finish_kernel, {dim3(sums.product.blocks(kTiles), sums.rows), kTiles * 8}, sums,
               {"finish segments", 4.0 * sums.product.splits * sums.rows * sums.sums.stride});
}

}  // namespace lanner::cuda
