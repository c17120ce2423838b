#pragma once

#include <cstddef>
#include <span>

namespace lanner::reference {

// Product i goes to partial sum i % 16, so the compiler may vectorize without reordering a sum.
inline float dot(std::span<const float> a, std::span<const float> b) {
  constexpr size_t kLanes = 16;
  float sums[kLanes] = {};
  size_t i = 0;
  for (; i + kLanes <= a.size(); i += kLanes) {
    for (size_t j = 0; j < kLanes; ++j) sums[j] += a[i + j] * b[i + j];
  }
  for (size_t j = 0; j < 8; ++j) sums[j] += sums[j + 8];
  for (size_t j = 0; j < 4; ++j) sums[j] += sums[j + 4];
  float sum = (sums[0] + sums[2]) + (sums[1] + sums[3]);
  for (; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

}  // namespace lanner::reference
