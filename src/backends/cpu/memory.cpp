#include "backends/cpu/memory.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "base/sizes.h"

namespace lanner::cpu {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;

}  // namespace

Memory::Memory(int64_t bytes)
    : mapped_bytes_(bytes + kHugePageBytes),
      mapping_(mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
  if (mapping_ == MAP_FAILED) {
    fail("cannot reserve {} bytes of memory: {}", bytes, std::strerror(errno));
  }
  const auto address = reinterpret_cast<uintptr_t>(mapping_);
  data_ = static_cast<std::byte*>(mapping_) + (round_up(address, kHugePageBytes) - address);
  madvise(data_, bytes, MADV_HUGEPAGE);  // only advice: small pages work too
}

Memory::~Memory() { munmap(mapping_, mapped_bytes_); }

}  // namespace lanner::cpu
