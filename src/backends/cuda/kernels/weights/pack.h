#pragma once

#include "backends/cuda/kernels/queue.h"
#include "backends/cuda/kernels/weights/layout.h"

namespace lanner::cuda {

// Rows as a checkpoint stores them, on the device, to be written as whole tiles.
struct Pack {
  Format format;
  Planes planes;
  const uint8_t* sources[2];  // with two, their rows alternate
  int rows, columns;          // both sources together; whatever lies beyond becomes zero
  int tiles, chunks;
  Packing packing;
  uint8_t* out;
  uint32_t* block_scales;  // of the first tile and block
  int block_stride;        // in words
  // All of the above is of one expert. Their sources are `expert_bytes` apart, and their results
  // follow each other.
  int experts = 1;
  int64_t expert_bytes = 0;
  bool from_strips = false;  // the rows' codes are still spread, if their format's are
};

void launch_pack(Queue& queue, const Pack& pack);

}  // namespace lanner::cuda
