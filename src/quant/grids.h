#pragma once

#include <cstdint>
#include <span>

#include "quant/format.h"

namespace lanner {

// The entries of a format's grid, one after another, with a byte for each weight: -1, 0 or 1 for
// IQ1, and a magnitude for the others. It is 8-byte aligned, and empty unless uses_grid(format).
std::span<const int8_t> grid_of(Format format);

}  // namespace lanner
