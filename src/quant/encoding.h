#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "base/half.h"
#include "quant/format.h"

// A row holds its planes one after another: its blocks and then, if the format is_scaled, a scale
// for each group of columns and perhaps a byte for each group's zero. So every row stands alone,
// whether the checkpoint had a scale for a tensor, a channel, a tile or a group. A weight is
//
//   int4, int8     scale * (code - zero), where a missing zero is 8 or 128
//   f8_e4m3        scale * e4m3_to_float(code)
//   nvfp4          scale * the weight that its block holds

namespace lanner {

inline constexpr int kWholeRow = 1 << 30;

struct Scaling {
  // Columns that share a scale: kWholeRow, or for all but NVFP4 a multiple of 32, which need not
  // divide the row. 0 if the format is not scaled.
  int group = 0;
  Format type = Format::F32;  // or F16 or BF16, for all but NVFP4
  bool has_zeros = false;     // for integers
  bool fp8_inputs = false;    // for FP8: whether a product may round its inputs to FP8 too

  bool operator==(const Scaling&) const = default;
};

// Where a row's scales and zeros are, for the host or a device. Each plane, and the row, is a whole
// number of 4-byte words.
struct Planes {
  Scaling scaling;
  int groups, default_zero;
  int64_t scales_at, zeros_at, row_bytes;

  // Of group g, which is the column divided by scaling.group.
  LANNER_PORTABLE float scale(const uint8_t* row, int g) const {
    const uint8_t* at = row + scales_at + (scaling.type == Format::F32 ? 4 : 2) * g;
    const auto low = static_cast<uint16_t>(at[0] | at[1] << 8);
    if (scaling.type == Format::F16) return f16_to_float(low);
    if (scaling.type == Format::BF16) return bf16_to_float(low);
    return std::bit_cast<float>(low | uint32_t{at[2]} << 16 | uint32_t{at[3]} << 24);
  }
  // Any byte, so it may be more than the largest code.
  LANNER_PORTABLE int zero(const uint8_t* row, int g) const {
    return scaling.has_zeros ? row[zeros_at + g] : default_zero;
  }
};

// All that says how a row is stored.
struct Encoding {
  Format format;
  Scaling scaling;

  // NOLINTNEXTLINE(google-explicit-constructor): most formats are a whole encoding
  constexpr Encoding(Format blocks, Scaling scales = {}) : format(blocks), scaling(scales) {}
  bool operator==(const Encoding&) const = default;

  // Whether the scaling is one that the format takes. A program has no other weights.
  bool is_valid() const;
  Planes planes(int64_t cols) const;
  int64_t row_bytes(int64_t cols) const { return planes(cols).row_bytes; }
  // Such as q4_k, f8_e4m3_g128 or int4_g32z, where z stands for zeros.
  std::string name() const;
};

// Fills `out`, a whole number of rows of `cols`. `rows` may have any alignment.
void decode(const Encoding& encoding, int64_t cols, std::span<const std::byte> rows,
            std::span<float> out);

}  // namespace lanner
