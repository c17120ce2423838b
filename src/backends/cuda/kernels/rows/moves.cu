// Copies, a thread to a float. Their rows are few, so the launch is what they cost.

#include "backends/cuda/kernels/rows/moves.h"
#include "backends/cuda/kernels/values.cuh"

namespace lanner::cuda {
namespace {

constexpr int kThreads = 512;

__global__ void row_move_kernel(const RowMove p, Stamp stamp) {
  let_next_kernel_start();
  const RowInfo info = p.rows[blockIdx.x];
  const int place = p.places ? p.places[2 * info.row] : -1;
  wait_for_inputs(stamp);
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= p.width) return;
  float* kept = place < 0 ? nullptr : p.kept + int64_t{place} * p.width + column;
  if (!p.out.data) {
    if (kept) *kept = row_of(p.in, blockIdx.x)[column];
  } else if (p.in.data && info.position > info.first_position) {
    row_of(p.out, blockIdx.x)[column] = row_of(p.in, blockIdx.x - 1)[column];
  } else {
    row_of(p.out, blockIdx.x)[column] = kept ? *kept : 0;
  }
}

__global__ void column_pick_kernel(const ColumnPick p, Stamp stamp) {
  let_next_kernel_start();
  const int column = blockIdx.y * kThreads + threadIdx.x;
  const int source = column < p.width ? static_cast<int>(p.columns[column]) : -1;
  wait_for_inputs(stamp);
  if (column >= p.width) return;
  row_of(p.out, blockIdx.x)[column] = source < 0 ? kAbsentColumn : row_of(p.in, blockIdx.x)[source];
}

}  // namespace

void launch_row_move(Queue& queue, const RowMove& move, int rows) {
  queue.launch(row_move_kernel, {dim3(rows, ceil_div(move.width, kThreads)), kThreads}, move,
               {move.out.data ? "recall" : "keep", 8.0 * rows * move.width});
}

void launch_column_pick(Queue& queue, const ColumnPick& pick, int rows) {
  queue.launch(column_pick_kernel, {dim3(rows, ceil_div(pick.width, kThreads)), kThreads}, pick,
               {"pick columns", 8.0 * rows * pick.width});
}

}  // namespace lanner::cuda
