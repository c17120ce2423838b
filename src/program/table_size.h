#pragma once

#include <optional>

#include "program/program.h"

namespace lanner {

// The rows of the program's first table that is looked up in this way, if it has one.
inline std::optional<int> table_size(const Program& program, Embed::By by) {
  for (const Op& op : program.ops) {
    const auto* embed = std::get_if<Embed>(&op);
    if (embed && embed->by == by) return static_cast<int>(program.weights[embed->table].rows);
  }
  return std::nullopt;
}

}  // namespace lanner
