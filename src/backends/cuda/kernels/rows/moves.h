#pragma once

#include "backends/cuda/kernels/queue.h"
#include "backends/cuda/kernels/values.h"

// The ops that only move floats.

namespace lanner::cuda {

// A Keep or a Recall.
struct RowMove {
  Floats in, out;  // a Keep has no `out`
  float* kept;     // [place][width]
  const RowInfo* rows;
  const int* places;  // every other one, by the step's rows; negative for none. It may be null.
  int width;
};
void launch_row_move(Queue& queue, const RowMove& move, int rows);

// A PickColumns.
struct ColumnPick {
  Floats in, out;
  const float* columns;
  int width;
};
void launch_column_pick(Queue& queue, const ColumnPick& pick, int rows);

}  // namespace lanner::cuda
