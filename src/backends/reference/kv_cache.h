#pragma once

#include <span>
#include <vector>

#include "program/program.h"
#include "program/step.h"

namespace lanner::reference {

inline constexpr int kPageTokens = 16;

// One layer's keys and values, in pages that take memory when they are first written.
class KvCache {
 public:
  KvCache(const Cache& shape, int pages) : shape_(shape), page_count_(pages) {}

  static int64_t token_floats(const Cache& shape) {
    return int64_t{shape.heads} * (shape.key_size + shape.value_size);
  }

  void write(const Step& step, int sequence, int position, std::span<const float> keys,
             std::span<const float> values);
  // The token's keys [heads, key_size], then its values [heads, value_size].
  std::span<const float> read(const Step& step, int sequence, int position) const;

 private:
  size_t page_of(const Step& step, int sequence, int position) const;

  Cache shape_;
  int page_count_;
  std::vector<std::vector<float>> pages_;
};

}  // namespace lanner::reference
