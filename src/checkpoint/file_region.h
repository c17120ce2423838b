#pragma once

#include <memory>
#include <span>
#include <string>

#include "base/os/input_file.h"
#include "quant/weight.h"

namespace lanner {

// Where one tensor lies in its file.
struct FileRegion {
  std::string name;
  std::shared_ptr<const InputFile> file;
  int64_t offset = 0, bytes = 0;
  int64_t rows = 1, cols = 1;  // `cols` is the last dimension, and `rows` the product of the others

  // `shape` is slowest first. Throws if the product overflows.
  void set_shape(std::span<const int64_t> shape);
  std::string description() const;
  Weight as_weight(Format format) const;
  // For 64-bit integers, such as token ids: the same values as f32.
  Weight integers_as_weight() const;
};

// Throws unless all regions lie within their file, which is the same one, and none overlaps
// another.
void check_regions(std::span<const FileRegion> regions);

}  // namespace lanner
