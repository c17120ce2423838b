#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "quant/encoding.h"

// Weights in the layout of shaders/weights.glsl. Packing changes no weight's value, and adds under
// 4% to a whole band's bytes.

namespace lanner::vulkan {

// The constants that describe an encoding to the shaders.
std::vector<uint32_t> format_constants(const Encoding& encoding);

int64_t band_bytes(const Encoding& encoding, int64_t columns);
// Of those, the ones before its first chunk.
int64_t header_bytes(const Encoding& encoding, int64_t columns);

// Writes a stored row as row `index` of a band that started as zeros.
void pack_row(const Encoding& encoding, int64_t columns, std::span<const std::byte> row, int index,
              std::span<std::byte> band);

// As shaders/grids.glsl reads it. Empty for a format that has none.
std::vector<uint32_t> packed_grid(Format format);

}  // namespace lanner::vulkan
