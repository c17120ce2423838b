#pragma once

#include <optional>
#include <vector>

#include "backends/common/host_memory.h"
#include "backends/cpu/kernels.h"
#include "program/program.h"
#include "program/step.h"

namespace lanner::cpu {

// The states of recurrent ops, as [slot][state]. A slot takes memory when it is first written.
class StateSlots {
 public:
  StateSlots(const Program& program, const Kernels& kernels);

  int64_t slot_bytes() const { return slot_bytes_; }
  // The slot of zeros that comes on top of those asked for.
  int64_t slack_bytes() const { return slot_bytes_; }
  void allocate(int slots) { memory_.emplace((slots + 1) * slot_bytes_); }

  // kNoState has zeros, which must not be written.
  float* at(int32_t slot, StateId state) const {
    static_assert(kNoState == -1);
    return reinterpret_cast<float*>(memory_->data() + (slot + 1) * slot_bytes_ + offsets_[state]);
  }

  std::byte* slot(int32_t slot) const { return memory_->data() + (slot + 1) * slot_bytes_; }

 private:
  std::vector<int64_t> offsets_;
  int64_t slot_bytes_ = 0;
  std::optional<HostMemory> memory_;
};

}  // namespace lanner::cpu
