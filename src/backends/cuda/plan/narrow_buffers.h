#pragma once

#include <vector>

#include "program/program.h"

namespace lanner::cuda {

// For each buffer, whether a long step may hold it in bf16; see take_form(). These are the results
// of FP8 products, and what recurrent layers make of them.
std::vector<bool> find_narrow_buffers(const Program& program);

}  // namespace lanner::cuda
