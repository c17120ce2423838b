// Groups rows by expert, so that an expert's weights are read once for all of its rows. The order
// within a group is arbitrary; no result depends on it.

#include "backends/cuda/kernels/product.h"
#include "backends/cuda/kernels/routing.cuh"

namespace lanner::cuda {
namespace {

constexpr int kSortThreads = 1024;
// Up to here the sorting block routes too, which saves a launch.
constexpr int kRowsRoutedInSort = 64;

// Leaves each assignment's expert in slot_of. One that another rank holds is -1 there for good.
LANNER_DEVICE void route_rows(const ExpertSort& p) {
  const int warps = blockDim.x / 32, chosen = p.routing.chosen;
  for (int row = blockIdx.x * warps + warp_id(); row < p.rows; row += gridDim.x * warps) {
    const Choice choice = choose_experts(p.routing, row, chosen);
    if (lane_id() < chosen)
      p.order.slot_of[row * chosen + lane_id()] = p.routing.place_of(choice.expert);
  }
}

__global__ void route_kernel(const ExpertSort p, Stamp stamp) {
  begin_kernel(stamp);
  route_rows(p);
}

__global__ void __launch_bounds__(kSortThreads) sort_kernel(const ExpertSort p, Stamp stamp) {
  __shared__ int counts[kMaxExperts], next_slot[kMaxExperts];
  if (threadIdx.x < kMaxExperts) counts[threadIdx.x] = 0;
  begin_kernel(stamp);
  if (p.rows <= kRowsRoutedInSort) route_rows(p);
  __syncthreads();
  const int assignments = p.rows * p.routing.chosen;
#pragma unroll 4
  for (int i = threadIdx.x; i < assignments; i += kSortThreads) {
    if (const int expert = p.order.slot_of[i]; expert >= 0) atomicAdd(&counts[expert], 1);
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    int slots_before = 0, tiles_before = 0;
    for (int expert = lane_id(); expert < round_up(p.routing.held, 32); expert += 32) {
      const int count = counts[expert];
      const int slots = round_up(count, 8), tiles = ceil_div(count, p.tile_rows);
      const int slots_end = slots_before + inclusive_warp_scan(slots);
      const int tiles_end = tiles_before + inclusive_warp_scan(tiles);
      next_slot[expert] = slots_end - slots;
      for (int i = 0; i < tiles; ++i) {
        p.order.tiles[tiles_end - tiles + i] = {expert, slots_end - slots + i * p.tile_rows,
                                                min(p.tile_rows, count - i * p.tile_rows)};
      }
      slots_before = __shfl_sync(kAllLanes, slots_end, 31);
      tiles_before = __shfl_sync(kAllLanes, tiles_end, 31);
    }
    if (threadIdx.x == 0) *p.order.tile_count = tiles_before;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < assignments; i += kSortThreads) {
    const int expert = p.order.slot_of[i];
    if (expert < 0) continue;
    const int slot = atomicAdd(&next_slot[expert], 1);
    p.order.slot_of[i] = slot;
    p.order.assignment_of[slot] = i;
  }
}

// A block copies one row to each of its slots.
__global__ void gather_kernel(const ExpertSort p, Stamp stamp) {
  begin_kernel(stamp);
  const int row = blockIdx.x;
  for (int column = threadIdx.x * 8; column < round_up(p.in.width, kChunkColumns);
       column += blockDim.x * 8) {
    const uint4 piece = *reinterpret_cast<const uint4*>(element_of(p.in, row, column));
    for (int rank = 0; rank < p.routing.chosen; ++rank) {
      const int slot = p.order.slot_of[row * p.routing.chosen + rank];
      if (slot >= 0) *reinterpret_cast<uint4*>(element_of(p.gathered, slot, column)) = piece;
    }
  }
}

}  // namespace

void launch_expert_sort(Queue& queue, const ExpertSort& sort) {
  if (sort.rows > kRowsRoutedInSort) {
    queue.launch(route_kernel, {dim3(ceil_div(sort.rows, 8)), 256}, sort, {"route"});
  }
  queue.launch(sort_kernel, {dim3(1), kSortThreads}, sort, {"sort by expert"});
  if (sort.gathered.data) {
    queue.launch(gather_kernel, {dim3(sort.rows), 128}, sort,
                 {"gather by expert", 2.0 * sort.rows * sort.in.width * (sort.routing.chosen + 1)});
  }
}

}  // namespace lanner::cuda
