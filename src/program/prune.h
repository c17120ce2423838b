#pragma once

#include "program/program.h"

namespace lanner {

// Drops the ops, buffers and weights that no output or cache needs, and renumbers the rest. Inputs
// and caches all stay, so a step fits the program as before.
void prune(Program& program);

}  // namespace lanner
