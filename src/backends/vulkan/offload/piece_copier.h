#pragma once

#include <future>
#include <map>

#include "backends/common/hosted_experts.h"
#include "backends/vulkan/runtime/commands.h"

namespace lanner::vulkan {

// Copies pieces of the host's experts to a few slots on the device, beside its other work. The
// device reads the host's own memory where it can. Otherwise each piece passes through a buffer.
class PieceCopier {
 public:
  PieceCopier(Context& context, std::span<const HostedStack> stacks, int64_t slot_bytes);

  const Place& place(size_t slot) const { return on_device_[slot]; }
  // The device has finished with what the slot held.
  void start(size_t slot, const ExpertPiece& piece);
  void wait(size_t slot) { slots_[slot].copied.get(); }

 private:
  struct Slot {
    Owned<VkCommandPool> pool;
    VkCommandBuffer commands = nullptr;
    Owned<VkFence> fence;
    std::future<void> copied;  // last, since destroying it waits for the copy
  };

  void import(std::span<const HostedStack> stacks);
  void copy(size_t slot, const ExpertPiece& piece);

  Context& context_;
  Memory on_device_, staging_;
  std::map<const std::byte*, Memory> imported_;  // by where each block ends
  std::array<Slot, kPiecesInFlight> slots_;
};

}  // namespace lanner::vulkan
