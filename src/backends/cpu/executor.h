#pragma once

#include <memory>

#include "backends/cpu/instruction_set.h"
#include "base/thread_pool.h"

namespace lanner::cpu {

Footprint plan_footprint(const Program& program, const Limits& limits, const InstructionSet& set,
                         int threads);

std::unique_ptr<Executor> make_executor(const Program& program, const Limits& limits,
                                        std::span<const int> pages, const InstructionSet& set,
                                        ThreadPool& pool);

}  // namespace lanner::cpu
