#include "checkpoint/file_region.h"

#include <algorithm>

#include "base/sizes.h"

namespace lanner {

std::string FileRegion::description() const { return str("{}: tensor {}", file->name(), name); }

void FileRegion::set_shape(std::span<const int64_t> shape) {
  const std::string what = description();
  // No format takes more than eight bytes a weight, so no size in bytes can overflow later. An
  // extent of zero counts as one, or it would hide a huge one beside it.
  int64_t most_bytes = 8;
  rows = cols = 1;
  for (const int64_t extent : shape) {
    most_bytes = checked_mul(most_bytes, extent == 0 ? 1 : extent, what);
    rows *= cols;
    cols = extent;
  }
}

Weight FileRegion::as_weight(Format format) const {
  return {.name = name,
          .format = format,
          .rows = rows,
          .cols = cols,
          .read = [file = file, offset = offset, row_bytes = bytes_for(format, cols)](
                      int64_t first,
                      std::span<std::byte> out) { file->read(offset + first * row_bytes, out); },
          .is_stored = true};
}

Weight FileRegion::integers_as_weight() const {
  return {.name = name,
          .rows = rows,
          .cols = cols,
          .read = [region = *this](int64_t first, std::span<std::byte> out) {
            std::vector<int64_t> integers(out.size() / sizeof(float));
            region.file->read(region.offset + first * region.cols * 8,
                              std::as_writable_bytes(std::span(integers)));
            const std::vector<float> values(integers.begin(), integers.end());
            std::ranges::copy(std::as_bytes(std::span(values)), out.begin());
          }};
}

void check_regions(std::span<const FileRegion> regions) {
  std::vector<const FileRegion*> in_order;
  for (const FileRegion& region : regions) in_order.push_back(&region);
  std::ranges::sort(in_order, {},
                    [](auto* region) { return std::pair(region->offset, region->bytes); });
  const FileRegion* previous = nullptr;
  for (const FileRegion* region : in_order) {
    const int64_t end = checked_add(region->offset, region->bytes, region->description());
    if (end > region->file->size()) {
      fail("{} is cut short: it has {} bytes, but tensor {} ends at byte {}; download it again",
           region->file->name(), region->file->size(), region->name, end);
    }
    if (previous && previous->offset + previous->bytes > region->offset) {
      fail("{} overlaps {}", region->description(), previous->name);
    }
    previous = region;
  }
}

}  // namespace lanner
