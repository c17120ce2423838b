#include "backends/cuda/kernels/device.cuh"
#include "backends/cuda/kernels/weights/streaming.h"

namespace lanner::cuda {
namespace {

constexpr int kMoveWarps = 8, kWarpBytes = 32;

// A warp writes a sector of each of four rows at a time, and finds its fields once for the strip.
__global__ void strips_to_rows_kernel(const __grid_constant__ StripsToRows p, Stamp stamp) {
  wait_for_inputs(stamp);
  const int row_bytes = static_cast<int>(p.layout.planes.row_bytes);
  const int first = (blockIdx.y * kMoveWarps + threadIdx.x / 32) * kWarpBytes + lane_id() % 8 * 4;
  if (first >= p.pitch) return;
  int places[4], steps[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int at = min(first + i, row_bytes - 1);
    const StripField field = p.layout.field_at(at);
    places[i] = field.first * p.lanes + at - field.first, steps[i] = field.bytes;
  }
  const int64_t first_row = int64_t{blockIdx.x} * p.lanes;
  const uint8_t* strip = p.in + first_row * row_bytes;
#pragma unroll 4
  for (int row = lane_id() / 8; row < p.lanes; row += 4) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      word |= uint32_t{__ldg(strip + places[i] + row * steps[i])} << 8 * i;
    *reinterpret_cast<uint32_t*>(p.out + (first_row + row) * p.pitch + first) = word;
  }
}

// Tiles are in the order of their experts, so those before the chosen are just counted.
__global__ void choose_tiles_kernel(const TileChoice p, Stamp stamp) {
  wait_for_inputs(stamp);
  const int count = *p.all.tile_count;
  int begin = 0, end = 0;
  for (int first = 0; first < count; first += blockDim.x) {
    const int i = first + threadIdx.x, expert = i < count ? p.all.tiles[i].expert : p.end;
    begin += __syncthreads_count(expert < p.first);
    end += __syncthreads_count(expert < p.end);
  }
  for (int i = begin + threadIdx.x; i < end; i += blockDim.x) {
    p.chosen.tiles[i - begin] = p.all.tiles[i];
  }
  if (threadIdx.x == 0) *p.chosen.tile_count = end - begin;
}

}  // namespace

void launch_strips_to_rows(Queue& queue, const StripsToRows& move) {
  queue.fence();
  queue.launch(strips_to_rows_kernel,
               {dim3(move.strips, ceil_div(move.pitch, kMoveWarps * kWarpBytes)), kMoveWarps * 32},
               move, {"strips to rows", 2.0 * move.strips * move.lanes * move.pitch});
}

// The wait for a piece follows it, so the profile counts that here.
void launch_choose_tiles(Queue& queue, const TileChoice& choice) {
  queue.fence();
  queue.launch(choose_tiles_kernel, {dim3(1), 1024}, choice, {"wait for experts"});
}

}  // namespace lanner::cuda
