#pragma once

#include "program/backend.h"

// The least work that a program needs, whatever the kernels: matrices and attention only.

namespace lanner {

// What one step must read to decode `batch` sequences at `position`: each matrix once, the experts
// that evenly spread choices would touch, and each sequence's keys and values.
double decode_bytes(const Program& program, KvType kv_type, int batch, int position, int pass = 0);

// The multiplications and additions to run one sequence's positions [first, first + rows).
double prefill_operations(const Program& program, int first, int rows, int pass = 0);

}  // namespace lanner
