// Embedding rows, a warp to a chunk. Decodes 16 rows to keep one, which is the price of a tied head
// and embedding sharing their memory.

#include "backends/common/slot_words.h"
#include "backends/cuda/kernels/products/product.h"
#include "backends/cuda/kernels/values.cuh"
#include "backends/cuda/kernels/weights/chunk.cuh"

namespace lanner::cuda {
namespace {

constexpr int kWarps = 8;

__global__ void lookup_kernel(const __grid_constant__ Lookup p, Stamp stamp) {
  let_next_kernel_start();
  const RowInfo info = p.rows[blockIdx.x];
  wait_for_inputs(stamp);
  const int chunks = ceil_div(p.width, kChunkColumns), chunk = blockIdx.y * kWarps + warp_id();
  if (chunk >= chunks) return;
  const int index = p.by == Embed::By::Token      ? known_token(p.slot_words, info.slot, info.token)
                    : p.by == Embed::By::Position ? info.position
                                                  : info.type;

  const int tile = index / kTileRows;
  const GeneralReader<> reader(p.table, {0, tile, chunk, 0, chunks}, p.table.grid);
  const GeneralChunk weights =
      reader.read(p.table.data + (int64_t{tile} * chunks + chunk) * reader.chunk_bytes(), 0);
  uint32_t a[4][4];
#pragma unroll
  for (int step = 0; step < 4; ++step) weights.decode(step, a[step]);
  if (lane_id() / 4 != index % kTileRows / 2) return;
  const float scale = p.scale * p.table.packing.sum_factor;
  float* out = row_of(p.out, blockIdx.x);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t pair = index % 2 ? a[i / 2][i % 2 * 2 + 1] : a[i / 2][i % 2 * 2];
    const int column = chunk * kChunkColumns + i * 8 + lane_id() % 4 * 2;
    if (column < p.width) out[column] = __low2float(pair_of(pair)) * scale;
    if (column + 1 < p.width) out[column + 1] = __high2float(pair_of(pair)) * scale;
  }
}

}  // namespace

void launch_lookup(Queue& queue, const Lookup& lookup, int rows) {
  queue.launch(lookup_kernel,
               {dim3(rows, ceil_div(lookup.width, kChunkColumns * kWarps)), kWarps * 32}, lookup,
               {"embed", 4.0 * rows * lookup.width});
}

}  // namespace lanner::cuda
