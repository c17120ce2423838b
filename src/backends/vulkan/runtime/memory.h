#pragma once

#include <span>

#include "backends/vulkan/runtime/device.h"
#include "backends/vulkan/shaders/interface.h"

namespace lanner::vulkan {

// A byte of a buffer, as copies, shaders and (if it is mapped) the host each name it.
struct Place {
  VkBuffer buffer = nullptr;
  int64_t offset = 0;
  Address address = 0;
  std::byte* mapped = nullptr;

  Place operator+(int64_t bytes) const {
    return {buffer, offset + bytes, address + bytes, mapped ? mapped + bytes : nullptr};
  }
};

// BothQueues is on the device, for the queue of copies too.
enum class Where : uint8_t { Device, Host, BothQueues };

// Pieces of memory, spread over as many buffers as the device's limits call for.
class Memory {
 public:
  Memory() = default;
  // `what` names the contents in errors.
  Memory(const LogicalDevice& device, Where where, std::span<const int64_t> sizes,
         std::string_view what);
  Memory(const LogicalDevice& device, Where where, int64_t bytes, std::string_view what)
      : Memory(device, where, {&bytes, 1}, what) {}
  // One piece that is the host's own pages, to copy from. Throws if the driver refuses them.
  Memory(const LogicalDevice& device, std::span<const std::byte> pages);

  static int64_t bytes_for(std::span<const int64_t> sizes);

  bool empty() const { return places_.empty(); }
  const Place& operator[](size_t piece) const { return places_[piece]; }

 private:
  struct Block {
    Owned<VkDeviceMemory> memory;
    Owned<VkBuffer> buffer;
  };

  Place add_block(const LogicalDevice& device, Where where, int64_t bytes, std::string_view what);

  std::vector<Block> blocks_;
  std::vector<Place> places_;
};

}  // namespace lanner::vulkan
