#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/file_region.h"

namespace lanner {

// A tensor of a safetensors file, of any type.
struct StoredTensor {
  FileRegion region;
  std::string dtype;
  std::vector<int64_t> shape;

  // Nothing unless it is F32, F16 or BF16.
  std::optional<Format> float_format() const;
  // 0 for a type that lanner never reads.
  int element_bytes() const;
  int64_t count() const { return region.rows * region.cols; }

  // Each reads from element `first`. Scales may be floats or, in a byte, exponents; one that is not
  // finite is an Error.
  void read(int64_t first, std::span<std::byte> out) const;
  std::vector<float> scales(int64_t first, int64_t count) const;
  std::vector<int64_t> integers(int64_t first, int64_t count) const;
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

}  // namespace lanner
