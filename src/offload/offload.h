#pragma once

#include <optional>
#include <string>
#include <vector>

#include "program/backend.h"

// Programs here are unfused.

namespace lanner {

// The parts of a model that stay on the CPU, besides the token tables that are only looked up.
struct Offload {
  int expert_layers = 0;  // how many expert layers, from the last, run their experts on the CPU
  // If set, the CPU runs the head and this many whole layers before it.
  std::optional<int> trailing_layers;
  // If not 0, the GPU has room to stream those experts, and steps have so many rows by default.
  int streamed_rows = 0;

  bool operator==(const Offload&) const = default;
};

// The possible offloads, from the least on the CPU to the most. Experts go first, since a token
// reads only a few of them. The last offload leaves the GPU one layer.
std::vector<Offload> list_offloads(const Program& program);

// What to try instead of `least`, so that `gpu` can stream the experts: a list for each length of
// step, from the longest, each in the order above. Empty if it cannot, or would gain nothing.
std::vector<std::vector<Offload>> list_streaming_offloads(const Program& program,
                                                          const Offload& least, const Device& gpu);

// The index of the first op of the trailing layers, or the number of ops if there are none.
size_t tail_start(const Program& program, const Offload& offload);

// "the experts of 15 of 24 layers"
std::string describe(const Program& program, const Offload& offload);

}  // namespace lanner
