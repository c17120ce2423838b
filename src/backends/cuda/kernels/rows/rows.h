#pragma once

#include "backends/cuda/kernels/queue.h"
#include "backends/cuda/kernels/rows/groups.h"
#include "backends/cuda/kernels/values.h"

// Work on one row at a time.

namespace lanner::cuda {

// A row must fit in shared memory to be normalized.
inline constexpr int kMaxNormWidth = 24576;

// Each step is optional:
//   y = the sum of `terms` rows of `in`, times their experts' weights
//   y = curve(y) * up, the up being the odd columns if `gated`
//   y = (norm(y) + residual) * scale
struct RowMap {
  Floats in;
  const RowInfo* picks = nullptr;  // which row of `in` each row reads
  int width = 0;
  int terms = 1;
  int64_t term_stride = 0;
  Routing routing;
  float* weights = nullptr;  // [row][term], if the routing has been worked out
  Curve curve;
  bool gated = false;
  Floats up;
  bool one_up = false;  // its only column serves every column; there is then no curve
  RmsNorm norm;
  Floats residual;
  float scale = 1;
  Target out;  // its operand may have squares only with no `norm`
};
bool can_read_bf16(const Queue& queue, const RowMap& map, int rows);
void launch_row_map(Queue& queue, RowMap map, int rows, const char* name);

// Any Norm op.
struct GroupNorm {
  Floats in;
  Target out;  // an operand only with no norm and no padding
  int group, groups;
  bool centered, own_gains;
  float epsilon;
  const float *gain, *bias;
  // If it has copies, one for each group, they are `in` and are made first. It must be aligned,
  // with groups that can be held.
  Repetition source;
};
constexpr bool can_hold_group(int size) { return size > 256 && size <= 8192 && size % 8 == 0; }
void launch_group_norm(Queue& queue, const GroupNorm& norm, int rows);

// A Splice op.
struct RowSplice {
  Floats in, out;
  const RowInfo* rows;
  int width, first;
  bool adds;
};
void launch_row_splice(Queue& queue, const RowSplice& splice, int rows);

// A Pool op.
struct RowMean {
  Floats in, out;
  const RowInfo* picks;
  int width;
};
void launch_row_mean(Queue& queue, const RowMean& mean, int rows);

}  // namespace lanner::cuda
