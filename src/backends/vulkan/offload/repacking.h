#pragma once

#include <array>
#include <vector>

#include "backends/vulkan/shaders/product_interface.h"
#include "quant/encoding.h"

// Turns the CPU's strips into bands, on the device. Both layouts only move, copy or invert a stored
// block's bits. So packing single bits shows where each goes, and one shader follows that table for
// any format.

namespace lanner::vulkan {

// TQ1_0's digits in base 3 are regrouped, which takes arithmetic.
constexpr bool can_repack(Format format) { return format != Format::TQ1_0; }

// A band's header or its chunks: the same words again for each block, or each group of scales.
struct BandRegion {
  uint32_t first_word, unit_words, units;
  std::vector<BitMove> moves;  // as repack.comp reads them
};

std::array<BandRegion, 2> band_regions(const Encoding& encoding, int columns);

}  // namespace lanner::vulkan
