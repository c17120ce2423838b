#pragma once

#include "backends/cuda/kernels/recurrent/scan.h"
#include "backends/cuda/kernels/values.cuh"
#include "program/step.h"

// What the two forms of the selective scan share.

namespace lanner::cuda {

LANNER_DEVICE float step_of(const Scan& p, int row, int head) {
  const float x = row_of(p.steps, row)[head] + p.step_biases[head];
  return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
}

}  // namespace lanner::cuda
