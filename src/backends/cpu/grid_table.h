#pragma once

#include "backends/cpu/kernels.h"

namespace lanner::cpu {

// Null for a format that has no grid.
const GridTable* grid_table(Format format);

}  // namespace lanner::cpu
