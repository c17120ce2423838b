#pragma once

#include <cstdint>
#include <span>
#include <vector>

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

// Places lifetimes in one arena, so that those that overlap in time do not overlap in memory.
BufferPlan plan_buffers(std::span<const Lifetime> lifetimes, int64_t alignment);

}  // namespace lanner
