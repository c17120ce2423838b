#pragma once

#include <memory>

#include "backends/cuda/kernels/queue.h"
#include "program/backend.h"

namespace lanner::cuda {

Footprint footprint_of(const Program& program, const Limits& limits);

std::unique_ptr<Executor> make_executor(const Card& card, bool deterministic,
                                        const Program& program, const Limits& limits,
                                        std::span<const int> pages);

}  // namespace lanner::cuda
