#pragma once

#include "backends/cuda/kernels/layout.h"
#include "backends/cuda/kernels/queue.h"

namespace lanner::cuda {

// Rows as a checkpoint stores them, on the device, to be written as whole tiles.
struct Pack {
  Format format;
  const uint8_t* sources[2];  // with two, their rows alternate
  int64_t row_bytes;
  int rows, columns;  // both sources together; whatever lies beyond becomes zero
  int tiles, chunks;
  uint8_t* out;
};

void launch_pack(Queue& queue, const Pack& pack);

}  // namespace lanner::cuda
