#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "program/program.h"

namespace lanner {

// Scratch memory that is needed from one op to another, both included.
struct Lifetime {
  int64_t bytes;
  int first_op, last_op;
};

struct BufferPlan {
  std::vector<int64_t> offsets;  // one for each lifetime
  int64_t bytes = 0;
};

// One for each buffer, as dense float32 rows. Inputs live from the first op, outputs past the
// last, and logits past the last of their pass.
std::vector<Lifetime> buffer_lifetimes(const Program& program, int rows, int picked_rows);

// Places lifetimes in one arena, so that those that overlap in time do not overlap in memory.
BufferPlan plan_buffers(std::span<const Lifetime> lifetimes, int64_t alignment);

}  // namespace lanner
