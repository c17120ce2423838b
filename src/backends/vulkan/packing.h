#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "quant/format.h"

// Weights in the layout of shaders/weights.glsl. Packing changes no weight's value.

namespace lanner::vulkan {

// The constants that describe a format to the shaders.
std::vector<uint32_t> format_constants(Format format);

int64_t band_bytes(Format format, int64_t columns);

// Writes a stored row as row `index` of a band that started as zeros.
void pack_row(Format format, std::span<const std::byte> row, int index, std::span<std::byte> band);

}  // namespace lanner::vulkan
