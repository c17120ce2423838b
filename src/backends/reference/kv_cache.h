#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backends/common/host_memory.h"
#include "program/program.h"
#include "program/step.h"

namespace lanner::reference {

inline constexpr int kPageTokens = 16;

// Equal arrays of floats, for pages or for states. Each takes memory when it is first written.
class Slots {
 public:
  Slots(int count, int64_t floats)
      : floats_(floats),
        written_(count),
        memory_(std::make_unique<HostMemory>(4 * floats * count)) {}

  // Both throw if there is no such slot, and reading does if it was never written.
  std::span<float> write(int32_t slot);
  std::span<const float> read(int32_t slot) const;

 private:
  std::span<float> at(int32_t slot) const;

  int64_t floats_;
  std::vector<bool> written_;
  std::unique_ptr<HostMemory> memory_;
};

// One layer's keys and values.
class KvCache {
 public:
  KvCache(const Cache& shape, int pages, bool rounds_to_fp8)
      : shape_(shape),
        rounds_to_fp8_(rounds_to_fp8),
        pages_(pages, kPageTokens * token_floats(shape)) {}

  static int64_t token_floats(const Cache& shape) {
    return int64_t{shape.heads} * (shape.key_size + shape.value_size);
  }

  void write(const Step& step, int sequence, int position, std::span<const float> keys,
             std::span<const float> values);
  // The token's keys [heads, key_size], then its values [heads, value_size].
  std::span<const float> read(const Step& step, int sequence, int position) const;

  int group() const { return shape_.group; }
  Slots& pages() { return pages_; }

 private:
  int32_t page_of(const Step& step, int sequence, int position) const;

  Cache shape_;
  bool rounds_to_fp8_;
  Slots pages_;
};

}  // namespace lanner::reference
