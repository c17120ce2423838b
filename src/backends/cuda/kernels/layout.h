#pragma once

#include <cstdint>

#include "quant/format.h"

// How weights lie on the device. A matrix is cut into tiles of 16 rows, and a tile into chunks of
// 64 columns, one after another. Within a chunk each lane of a warp finds exactly the weights that
// a tensor-core instruction wants from it. Codes keep their bits; scales are multiplied out to
// bf16.

namespace lanner::cuda {

inline constexpr int kTileRows = 16;
inline constexpr int kChunkColumns = 64;

enum class Layout : uint8_t { Dense, Int8, Int6, Int5, Int4, Int4Offset, Int3, Int2, Fp4, Table4 };

struct LayoutInfo {
  int low_bits, high_bits;  // a code is split in two planes, so that neither straddles a word
  int group;                // columns that share a scale; 0 for no scales
  bool has_offset;

  // Words for each pair of rows: a scale, and perhaps an offset, for each group.
  constexpr int scale_words() const { return group ? kChunkColumns / group * (1 + has_offset) : 0; }
  constexpr int scales_at() const { return 128 * (low_bits + high_bits); }
  constexpr int chunk_bytes() const { return scales_at() + 32 * scale_words(); }
};

constexpr LayoutInfo layout_info(Layout layout) {
  switch (layout) {
    case Layout::Dense: return {16, 0, 0, false};
    case Layout::Int8: return {8, 0, 32, false};
    case Layout::Int6: return {4, 2, 16, false};
    case Layout::Int5: return {4, 1, 32, true};
    case Layout::Int4Offset: return {4, 0, 32, true};
    case Layout::Int3: return {2, 1, 16, false};
    case Layout::Int2: return {2, 0, 16, true};
    case Layout::Int4:
    case Layout::Fp4:
    case Layout::Table4: break;
  }
  return {4, 0, 32, false};
}

// What a product's sums must be multiplied by. An FP4 code's bits decode to 2^-127 of its value.
// The stored scales make up for most of that, and leave the rest so that they cannot overflow.
constexpr float sum_factor(Layout layout) { return layout == Layout::Fp4 ? 0x1p32F : 1; }
inline constexpr float kFp4ScaleFactor = 0x1p127F / sum_factor(Layout::Fp4);

constexpr Layout layout_for(Format format) {
  switch (format) {
    case Format::Q8_0: return Layout::Int8;
    case Format::Q6_K: return Layout::Int6;
    case Format::Q5_0:
    case Format::Q5_1:
    case Format::Q5_K: return Layout::Int5;
    case Format::Q4_0: return Layout::Int4;
    case Format::Q4_1:
    case Format::Q4_K: return Layout::Int4Offset;
    case Format::Q3_K: return Layout::Int3;
    case Format::Q2_K: return Layout::Int2;
    case Format::MXFP4: return Layout::Fp4;
    case Format::IQ4_NL:
    case Format::IQ4_XS: return Layout::Table4;
    default: break;
  }
  return Layout::Dense;
}

}  // namespace lanner::cuda
