#pragma once

#include "backends/cuda/kernels/queue.h"

namespace lanner::cuda {

// Either side may be pinned memory. Both, and `bytes`, are multiples of 4.
struct ByteMove {
  const uint8_t* from;
  uint8_t* to;
  int64_t bytes;
};

struct ByteMoves {
  const ByteMove* moves;
  int count;
};
void launch_byte_moves(Queue& queue, const ByteMoves& moves);

}  // namespace lanner::cuda
