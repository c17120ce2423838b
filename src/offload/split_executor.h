#pragma once

#include <memory>

#include "offload/split.h"

namespace lanner {

// The limits that a part needs, given the whole model's.
Limits part_limits(const Part& part, Limits limits);

// Compiles `split`, whose parts are fused. `pages` are those of the whole program, and each holds
// `page_tokens`, a multiple of both backends' own.
std::unique_ptr<Executor> make_split_executor(const Program& whole, Split split, Backend& device,
                                              Backend& host, const Limits& limits, int page_tokens,
                                              std::span<const int> pages);

}  // namespace lanner
