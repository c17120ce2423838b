#include "backends/vulkan/runtime/memory.h"

#include <algorithm>

#include "base/progress.h"
#include "base/sizes.h"

namespace lanner::vulkan {
namespace {

constexpr int64_t kAlignment = 256;
// Some drivers accept larger blocks, and then cannot place them.
constexpr int64_t kBlockBytes = int64_t{1} << 30;

int64_t padded(int64_t bytes) { return round_up(std::max<int64_t>(bytes, 1), kAlignment); }

// Drivers list the types with the fewest other properties first.
uint32_t memory_type(const VkPhysicalDeviceMemoryProperties& memory, uint32_t allowed,
                     Where where) {
  constexpr uint32_t kMapped =
      VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  const uint32_t needed =
      where == Where::Host ? kMapped : uint32_t{VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT};
  for (const uint32_t flags :
       {where == Where::Host ? needed | VK_MEMORY_PROPERTY_HOST_CACHED_BIT : needed, needed}) {
    for (uint32_t i = 0; i < memory.memoryTypeCount; ++i) {
      if ((allowed >> i & 1) && (memory.memoryTypes[i].propertyFlags & flags) == flags) return i;
    }
  }
  fail("the device has no memory for buffers");
}

}  // namespace

Memory::Memory(const LogicalDevice& device, Where where, std::span<const int64_t> sizes,
               std::string_view what) {
  const int64_t largest = device.abilities().largest_buffer_bytes;
  while (!sizes.empty()) {
    int64_t bytes = padded(sizes[0]);
    if (bytes > largest) {
      fail("{} would need a buffer of {}, and the device's largest is {}", what,
           format_bytes(bytes), format_bytes(largest));
    }
    size_t count = 1;
    while (count < sizes.size() && bytes + padded(sizes[count]) <= std::min(largest, kBlockBytes)) {
      bytes += padded(sizes[count++]);
    }
    Place next = add_block(device, where, bytes, what);
    for (const int64_t size : sizes.first(count)) {
      places_.push_back(next);
      next = next + padded(size);
    }
    sizes = sizes.subspan(count);
  }
}

Memory::Memory(const LogicalDevice& device, std::span<const std::byte> pages) {
  constexpr auto kKind = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;
  const std::string_view doing = "pinning the CPU's experts";
  auto* first = const_cast<std::byte*>(pages.data());
  VkMemoryHostPointerPropertiesEXT host{VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
  check(vk().GetMemoryHostPointerPropertiesEXT(device.handle(), kKind, first, &host), doing);
  const VkExternalMemoryBufferCreateInfo external{
      .sType = VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, .handleTypes = kKind};
  Block& block = blocks_.emplace_back();
  block.buffer = device.make(vk().CreateBuffer, vk().DestroyBuffer,
                             {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                              .pNext = &external,
                              .size = pages.size(),
                              .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT},
                             doing);
  VkMemoryRequirements needs;
  vk().GetBufferMemoryRequirements(device.handle(), block.buffer.get(), &needs);
  const VkImportMemoryHostPointerInfoEXT import{
      .sType = VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT,
      .handleType = kKind,
      .pHostPointer = first};
  block.memory =
      device.make(vk().AllocateMemory, vk().FreeMemory,
                  {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                   .pNext = &import,
                   .allocationSize = pages.size(),
                   .memoryTypeIndex = memory_type(
                       device.memory(), needs.memoryTypeBits & host.memoryTypeBits, Where::Host)},
                  doing);
  check(vk().BindBufferMemory(device.handle(), block.buffer.get(), block.memory.get(), 0), doing);
  places_.push_back({.buffer = block.buffer.get(), .mapped = first});
}

int64_t Memory::bytes_for(std::span<const int64_t> sizes) {
  int64_t bytes = 0;
  for (const int64_t size : sizes) bytes += padded(size);
  return bytes;
}

Place Memory::add_block(const LogicalDevice& device, Where where, int64_t bytes,
                        std::string_view what) {
  const std::string doing = str("allocating {} for {}", format_bytes(bytes), what);
  const uint32_t families[] = {device.queue_family(), device.copy_family()};
  const bool is_shared = where == Where::BothQueues && families[0] != families[1];
  Block& block = blocks_.emplace_back();
  block.buffer = device.make(
      vk().CreateBuffer, vk().DestroyBuffer,
      {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
       .size = static_cast<VkDeviceSize>(bytes),
       .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT,
       .sharingMode = is_shared ? VK_SHARING_MODE_CONCURRENT : VK_SHARING_MODE_EXCLUSIVE,
       .queueFamilyIndexCount = is_shared ? 2U : 0U,
       .pQueueFamilyIndices = families},
      doing);
  VkMemoryRequirements needs;
  vk().GetBufferMemoryRequirements(device.handle(), block.buffer.get(), &needs);
  const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                        .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  block.memory =
      device.make(vk().AllocateMemory, vk().FreeMemory,
                  {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                   .pNext = &flags,
                   .allocationSize = needs.size,
                   .memoryTypeIndex = memory_type(device.memory(), needs.memoryTypeBits, where)},
                  doing);
  check(vk().BindBufferMemory(device.handle(), block.buffer.get(), block.memory.get(), 0), doing);

  void* mapped = nullptr;
  if (where == Where::Host) {
    check(vk().MapMemory(device.handle(), block.memory.get(), 0, VK_WHOLE_SIZE, 0, &mapped), doing);
  }
  const VkBufferDeviceAddressInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                       .buffer = block.buffer.get()};
  return {block.buffer.get(), 0, vk().GetBufferDeviceAddress(device.handle(), &info),
          static_cast<std::byte*>(mapped)};
}

}  // namespace lanner::vulkan
