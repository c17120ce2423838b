// Adds up a deterministic wide product's segments. Reads the sums once, mostly from L2.

#include "backends/cuda/kernels/segment_sums.cuh"

namespace lanner::cuda {
namespace {

constexpr int kTiles = 32;

__global__ void finish_kernel(const __grid_constant__ SegmentSums arguments, Stamp stamp) {
  const Product& p = arguments.product;
  let_next_kernel_start();
  int first_tile = blockIdx.x * kTiles;
  const Matrix& part = p.find_part(first_tile, kTiles);
  const RowTile rows{0, arguments.first_row + static_cast<int>(blockIdx.y), 1};
  OutputPair output(p, part, rows, first_tile, kTiles, threadIdx.x);
  wait_for_inputs(stamp);
  output.fetch_inputs(p, rows);
  const float factor = p.in.squares ? find_factor(p, rows.first) : 1;
  const bool paired = part.first_column % 2 == 0 && part.rows == part.tiles * kTileRows;
  const auto sum_of = [&](int segment, int, int, int column) {
    const float* sums =
        row_of(arguments.sums, blockIdx.y) + segment * p.split_stride + part.first_column;
    if (paired) return *reinterpret_cast<const float2*>(sums + column);
    return float2{column < part.rows ? sums[column] : 0,
                  column + 1 < part.rows ? sums[column + 1] : 0};
  };
  output.finish(p, part, rows, p.splits, sum_of, [&](int) { return factor; });
}

}  // namespace

void launch_finish_segments(Queue& queue, const SegmentSums& sums) {
  queue.launch(finish_kernel, {dim3(sums.product.blocks(kTiles), sums.rows), kTiles * 8}, sums,
               {"finish segments", 4.0 * sums.product.splits * sums.rows * sums.sums.stride});
}

}  // namespace lanner::cuda
