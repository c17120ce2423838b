#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace lanner {

// One page of a cache group or, for the pool after the last group, one state slot.
struct PageCopy {
  int pool;
  int32_t page;
  std::span<std::byte> host;  // as large as the footprint says that the page is
};

enum class CopyTo : uint8_t { Host, Device };

// A KvStore whose pages can leave the device and come back. In host memory a page is in the
// backend's own layout, and does not depend on where it was, or on the size of its pool.
class PageCopier {
 public:
  virtual ~PageCopier() = default;

  // On the executor's thread; it returns when all is copied. A step may be in flight only for a
  // copy to the host, of pages that the step does not write.
  virtual void copy_pages(CopyTo to, std::span<const PageCopy> copies) = 0;
};

}  // namespace lanner
