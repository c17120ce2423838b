#include "engine/load/placement.h"

#include <algorithm>

#include "program/printer.h"

namespace lanner {

DeviceInfo Placement::info() const {
  if (offloaded) return offloaded->info();
  return ranks ? ranks->info() : device->info();
}

Ceilings Placement::measure_ceilings() const {
  return ranks ? ranks->measure_ceilings() : device->measure_ceilings();
}

int64_t Placement::free_bytes() const {
  if (assumed_free_bytes) return *assumed_free_bytes - tower_bytes;
  const int64_t bytes =
      ranks ? std::min(ranks->free_bytes(), device->budget().left_bytes()) : device->free_bytes();
  return bytes - tower_bytes;
}

Footprint Placement::footprint(const Program& program, const Limits& limits) const {
  if (offloaded) return offloaded->gpu_footprint(limits);
  return ranks ? ranks->footprint(shards, limits) : device->size(program, limits).footprint;
}

std::unique_ptr<Executor> Placement::load(const Program& program, const Limits& limits,
                                          std::span<const int> pages, ModelMemory& memory,
                                          ScratchSpace& scratch) const {
  if (offloaded) return offloaded->load(limits, pages, memory, scratch);
  if (ranks) return ranks->load(program, device->size(shards[0], limits), pages, memory, scratch);
  return memory.load(*device, device->size(program, limits), pages, scratch);
}

std::string Placement::print(const Program& program) const {
  return offloaded ? offloaded->print() : print_program(ranks ? shards[0] : program);
}

}  // namespace lanner
