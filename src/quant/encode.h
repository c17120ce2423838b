#pragma once

#include <cstddef>
#include <span>

#include "quant/format.h"

namespace lanner {

// Blocks keep their scales in f16.
inline constexpr float kLargestEncodable = 65504;

// The inverse of decode, for floats and the formats of 4 to 8 bits up to IQ4_XS, but not Q4_1.
// `values` are a whole number of blocks, finite and within kLargestEncodable. A block's bytes
// depend only on its own values, and are the same on every processor. `emphasis`, if given, says
// how many times each value's squared error counts.
void encode(Format format, std::span<const float> values, std::span<std::byte> blocks,
            std::span<const float> emphasis = {});

// Rows of `cols` as F8_E4M3, each with one f32 scale, which makes its largest value 448.
void encode_fp8_rows(std::span<const float> values, int64_t cols, std::span<std::byte> rows);

// NaN if any value is.
float largest_magnitude(std::span<const float> values);

}  // namespace lanner
