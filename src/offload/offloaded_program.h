#pragma once

#include <memory>

#include "offload/split.h"

namespace lanner {

// A program that is split between a GPU and the CPU, with each part fused for its device.
class OffloadedProgram {
 public:
  // `whole` is unfused. The devices outlive this.
  OffloadedProgram(const Program& whole, const Offload& offload, Device& gpu, Device& cpu);

  const Offload& offload() const { return offload_; }
  // The two devices as one, under the GPU's name.
  DeviceInfo info() const;

  // Their pages are those of the whole program's cache groups, of info().page_tokens each.
  Footprint gpu_footprint(const Limits& limits) const;
  // Token tables are not counted, since they stay in their files.
  Footprint cpu_footprint(const Limits& limits) const;

  // What the CPU computes, the lookups aside.
  std::vector<const Program*> cpu_programs() const;

  std::unique_ptr<Executor> load(const Limits& limits, std::span<const int> pages,
                                 ModelMemory& memory, ScratchSpace& gpu_scratch) const;

  // Each part's program, under the name of its device.
  std::string print() const;

 private:
  int page_tokens() const;
  Footprint part_footprint(const Part& part, const Device& device, const Limits& limits) const;

  Offload offload_;
  Device &gpu_, &cpu_;
  Split split_;
  // Of the whole program.
  std::vector<Buffer> buffers_;
  size_t groups_;
  bool has_states_;
};

}  // namespace lanner
