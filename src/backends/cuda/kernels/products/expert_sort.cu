// Groups rows by expert, so that an expert's weights are read once for all of its rows. The order
// within a group is arbitrary; no result depends on it.

#include "backends/cuda/kernels/e4m3.cuh"
#include "backends/cuda/kernels/products/product.h"
#include "backends/cuda/kernels/routing.cuh"

namespace lanner::cuda {
namespace {

constexpr int kSortThreads = 1024;
static_assert(kSortThreads > kMaxExperts, "each expert has a thread, and so has the shared one");
// Up to here one block routes and sorts, which saves a launch.
constexpr int kRowsRoutedInSort = 64;
constexpr int kBlockAssignments = kRowsRoutedInSort * kMaxChosenExperts;

LANNER_DEVICE void route_rows(const ExpertSort& p) {
  const int warps = blockDim.x / 32, per_row = p.routing.per_row();
  for (int row = blockIdx.x * warps + warp_id(); row < p.rows; row += gridDim.x * warps) {
    const Choice choice = choose_experts(p.routing, row, p.routing.chosen);
    const int place = expert_place(p.routing, choice), own = row * per_row + lane_id();
    if (lane_id() < per_row) p.place_of[own] = place;
    if (!p.weights) continue;
    const float weight = expert_weight(p.routing, row, choice);
    if (lane_id() < per_row) p.weights[own] = weight;
  }
}

__global__ void route_kernel(const ExpertSort p, Stamp stamp) {
  begin_kernel(stamp);
  route_rows(p);
}

// The sum of `x` over the block's earlier threads.
LANNER_DEVICE uint64_t sum_before(uint64_t x) {
  __shared__ uint64_t of_warp[kSortThreads / 32];
  const int warp = warp_id();
  const uint64_t through = inclusive_warp_scan(x);
  if (lane_id() == 31) of_warp[warp] = through;
  __syncthreads();
  const uint64_t earlier = inclusive_warp_scan(lane_id() < warp ? of_warp[lane_id()] : 0);
  return __shfl_sync(kAllLanes, earlier, 31) + through - x;
}

// A block finds slots for a stretch of the assignments. Each block counts all of them, which is
// quicker than sharing the counts.
__global__ void __launch_bounds__(kSortThreads) sort_kernel(const ExpertSort p, Stamp stamp) {
  __shared__ int before[kSortThreads], later[kSortThreads];  // than the stretch's start, by expert
  const int expert = threadIdx.x;
  before[expert] = later[expert] = 0;
  begin_kernel(stamp);
  if (p.rows <= kRowsRoutedInSort) route_rows(p);
  __syncthreads();
  const int assignments = p.rows * p.routing.per_row(), first = blockIdx.x * kBlockAssignments;
  for (int base = threadIdx.x; base < assignments; base += 8 * kSortThreads) {
    int places[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int at = base + i * kSortThreads;
      places[i] = at < assignments ? p.place_of[at] : -1;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      int* counts = base + i * kSortThreads < first ? before : later;
      if (places[i] >= 0) atomicAdd(counts + places[i], 1);
    }
  }
  __syncthreads();

  const int count = before[expert] + later[expert], tiles = ceil_div(count, p.tile_rows);
  const uint64_t firsts = sum_before(static_cast<uint64_t>(tiles) << 32 | round_up(count, 8));
  const int first_slot = static_cast<int>(firsts), first_tile = static_cast<int>(firsts >> 32);
  int* next_slot = before;
  next_slot[expert] += first_slot;
  for (int i = blockIdx.x; i < tiles; i += gridDim.x) {
    p.order.tiles[first_tile + i] = {expert, first_slot + i * p.tile_rows,
                                     min(p.tile_rows, count - i * p.tile_rows)};
  }
  if (blockIdx.x == 0 && expert == kSortThreads - 1) *p.order.tile_count = first_tile;
  __syncthreads();

  const int end = min(first + kBlockAssignments, assignments);
  for (int i = first + threadIdx.x; i < end; i += kSortThreads) {
    const int place = p.place_of[i], slot = place < 0 ? -1 : atomicAdd(next_slot + place, 1);
    p.order.slot_of[i] = slot;
    if (slot >= 0) p.order.assignment_of[slot] = i;
  }
}

// A block copies one row to each of its slots.
__global__ void gather_kernel(const ExpertSort p, Stamp stamp) {
  begin_kernel(stamp);
  const int row = blockIdx.x;
  for (int column = threadIdx.x * 8; column < round_up(p.in.width, kChunkColumns);
       column += blockDim.x * 8) {
    const uint4 piece = *reinterpret_cast<const uint4*>(element_of(p.in, row, column));
    for (int rank = 0; rank < p.routing.per_row(); ++rank) {
      const int slot = p.order.slot_of[row * p.routing.per_row() + rank];
      if (slot >= 0) *reinterpret_cast<uint4*>(element_of(p.gathered, slot, column)) = piece;
    }
  }
}

// The same, rounding to E4M3. With no order, a row is its own slot.
__global__ void round_kernel(const ExpertSort p, Stamp stamp) {
  begin_kernel(stamp);
  const int row = blockIdx.x, slots = p.order.slot_of ? p.routing.per_row() : 1;
  const int own_slot = lane_id() >= slots ? -1
                       : p.order.slot_of  ? p.order.slot_of[row * slots + lane_id()]
                                          : row;
  constexpr int kAtOnce = 4;
  const int stride = blockDim.x * 4;
  for (int first = threadIdx.x * 4; first < p.in.width; first += kAtOnce * stride) {
    uint2 fours[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int column = min(first + i * stride, p.in.width - 4);
      fours[i] = *reinterpret_cast<const uint2*>(element_of(p.in, row, column));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * stride >= p.in.width) break;
      const float2 low = __bfloat1622float2(pair_of(fours[i].x));
      const float2 high = __bfloat1622float2(pair_of(fours[i].y));
      const E4m3Block block({low.x, low.y, high.x, high.y});
      const int index = (first + i * stride) / kE4m3Columns;
      if (own_slot >= 0) block.store_scale(p.gathered, own_slot, index);
#pragma unroll 3
      for (int rank = 0; rank < slots; ++rank) {
        const int slot = __shfl_sync(kAllLanes, own_slot, rank);
        if (slot >= 0) block.store_codes(p.gathered, slot, index);
      }
    }
  }
}

int rounding_threads(int width) { return std::min(round_up(width / 16, 32), 256); }

}  // namespace

void launch_round_to_e4m3(Queue& queue, const Operand& in, const Operand& out, int rows) {
  queue.launch(round_kernel, {dim3(rows), rounding_threads(in.width)},
               ExpertSort{.in = in, .gathered = out}, {"round to FP8", 3.0 * rows * in.width});
}

void launch_expert_sort(Queue& queue, const ExpertSort& sort) {
  if (sort.rows > kRowsRoutedInSort) {
    queue.launch(route_kernel, {dim3(ceil_div(sort.rows, 8)), 256}, sort, {"route"});
  }
  const int blocks = ceil_div(sort.rows * sort.routing.per_row(), kBlockAssignments);
  queue.launch(sort_kernel, {dim3(blocks), kSortThreads}, sort, {"sort by expert"});
  if (sort.gathered.scales) {
    queue.launch(
        round_kernel, {dim3(sort.rows), rounding_threads(sort.in.width)}, sort,
        {"gather by expert", 1.0 * sort.rows * sort.in.width * (sort.routing.per_row() + 2)});
  } else if (sort.gathered.data) {
    queue.launch(
        gather_kernel, {dim3(sort.rows), 128}, sort,
        {"gather by expert", 2.0 * sort.rows * sort.in.width * (sort.routing.per_row() + 1)});
  }
}

}  // namespace lanner::cuda
