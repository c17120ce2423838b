#pragma once

#include <span>
#include <vector>

#include "program/program.h"

namespace lanner {

// Some of an unfused program's ops as a program of their own, with only the weights, caches and
// states that they use.
struct Part {
  Program program;
  // What the whole program calls each of this one's inputs, outputs and cache groups.
  std::vector<BufferId> inputs, outputs;
  std::vector<int> groups;
};

// What `ops` read and do not write becomes inputs. An input of picked rows is given at those rows'
// places among all. Those of `wanted` that they write become outputs.
Part cut_part(const Program& whole, std::span<const Op> ops, std::span<const BufferId> wanted);

// The same, but with the whole program's own outputs and logits.
Part cut_last_part(const Program& whole, std::span<const Op> ops);

// For ops that treat each row on its own, as a Handoff's partner takes them: one input that has
// `in` side by side, and one output, which is the last op's.
Program cut_rowwise(const Program& whole, std::span<const Op> ops, std::span<const Value> in);

}  // namespace lanner
