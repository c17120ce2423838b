#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "offload/offloaded_program.h"
#include "parallel/rank_group.h"

namespace lanner {

// Where a model runs: whole on `device`, split between it and the CPU, or sharded over ranks of
// which this process is the first. A draft model always runs whole on `device`.
//
// The methods take the model's program, which is fused only if it runs whole.
struct Placement {
  std::unique_ptr<Device> device;

  std::unique_ptr<Device> cpu;  // for `offloaded`
  std::optional<OffloadedProgram> offloaded;

  std::unique_ptr<RankGroup> ranks;
  std::vector<Program> shards;  // one for each of `ranks`

  // For a plan that is not to be loaded: as if `device` had so much free.
  std::optional<int64_t> assumed_free_bytes;

  int64_t tower_bytes = 0;  // that a vision tower will take of `device`, and so are not free

  // Of all the devices as one.
  DeviceInfo info() const;
  Ceilings measure_ceilings() const;

  // Of `device`; with ranks, of the one that is the worst off.
  int64_t free_bytes() const;
  Footprint footprint(const Program& program, const Limits& limits) const;

  // `scratch` is on `device`, and has room for the footprint.
  std::unique_ptr<Executor> load(const Program& program, const Limits& limits,
                                 std::span<const int> pages, ModelMemory& memory,
                                 ScratchSpace& scratch) const;

  // What runs in this process, for people to read.
  std::string print(const Program& program) const;
};

}  // namespace lanner
