#pragma once

#include "backends/vulkan/runtime/memory.h"
#include "program/backend.h"

namespace lanner::vulkan {

// The states of recurrent ops. Shaders get a slot's address, and each state's offset within it.
class StateSlots {
 public:
  // Only lays a slot out.
  explicit StateSlots(const Program& program);

  int64_t slot_bytes() const { return slot_bytes_; }
  void allocate(const LogicalDevice& device, int slots);

  Address slot(int32_t index) const { return index == kNoState ? 0 : memory_[index].address; }
  const Place& place(int32_t index) const { return memory_[index]; }
  uint offset(StateId state) const { return offsets_[state]; }

 private:
  std::vector<uint> offsets_;
  int64_t slot_bytes_ = 0;
  Memory memory_;
};

}  // namespace lanner::vulkan
