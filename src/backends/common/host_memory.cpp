#include "backends/common/host_memory.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "base/os/machine.h"

namespace lanner {
namespace {

// A third of the addresses, up to this, stay free for what is made after the plan: the tokenizer,
// requests, and a stack for each connection.
constexpr int64_t kSpareAddressBytes = 512 << 20;

struct Reservations {
  std::mutex mutex;
  std::set<const HostMemory*> all;
};

// Never destroyed, since an engine may be a static object itself.
Reservations& reservations() {
  static auto& list = *new Reservations;
  return list;
}

}  // namespace

HostMemory::HostMemory(int64_t bytes) : VirtualMemory(bytes) {
  const std::lock_guard lock(reservations().mutex);
  reservations().all.insert(this);
}

HostMemory::~HostMemory() {
  const std::lock_guard lock(reservations().mutex);
  reservations().all.erase(this);
}

int64_t free_host_bytes() {
  const std::lock_guard lock(reservations().mutex);
  int64_t bytes = free_memory_bytes();
  for (const HostMemory* memory : reservations().all) bytes -= memory->untouched_bytes();
  // A limit on addresses has counted those bytes since they were reserved.
  if (const std::optional<int64_t> left = address_space_left_bytes()) {
    bytes = std::min(bytes, *left - std::min(*left / 3, kSpareAddressBytes));
  }
  return std::max<int64_t>(bytes, 0);
}

}  // namespace lanner
