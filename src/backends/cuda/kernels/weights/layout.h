#pragma once

#include <cstdint>
#include <vector>

#include "quant/encoding.h"

// How weights lie on the device. A matrix is cut into tiles of 16 rows, and a tile into chunks of
// 64 columns, one after another. A chunk has its codes, where each lane of a warp finds the weights
// that a tensor-core instruction wants from it, and then the scales of its groups of columns. The
// scales of longer blocks lie apart, as [expert][block][tile].

namespace lanner::cuda {

inline constexpr int kTileRows = 16;
inline constexpr int kChunkColumns = 64;

// codes.cuh and grid_codes.cuh say where their bits are.
enum class Codes : uint8_t {
  Dense,
  Int8,
  Int6,
  Int5,
  Int4,
  Int3,
  Int2,
  Int1,
  Fp4,
  Table4,
  Trits,
  E4m3,
  Iq1S,
  Iq1M,
  Iq2Xxs,
  Iq2Xs,
  Iq2S,
  Iq3Xxs,
  Iq3S,
};

// A code is split in two planes, so that neither straddles a word.
struct CodePlanes {
  int low_bits, high_bits;
};

constexpr CodePlanes planes_of(Codes codes) {
  switch (codes) {
    case Codes::Dense: return {16, 0};
    case Codes::Int8:
    case Codes::E4m3: return {8, 0};
    case Codes::Int6: return {4, 2};
    case Codes::Int5: return {4, 1};
    case Codes::Int3: return {2, 1};
    case Codes::Int2: return {2, 0};
    case Codes::Int1: return {1, 0};
    default: return {4, 0};
  }
}

// A chunk of indices into a grid: their low bytes, the signs, and then the indices' other bits. A
// lane has a nibble of those in each plane. Two planes make a byte, and an odd one lies after them.
struct GridPlanes {
  int index_words;  // for each lane: 1 if an entry has eight weights, 2 if it has four
  bool has_signs;
  int nibble_planes;

  constexpr int signs_at() const { return 128 * index_words; }
  constexpr int nibbles_at() const { return signs_at() + 128 * has_signs; }
  constexpr int nibble_bit(int plane, int lane) const {
    const bool is_paired = (plane | 1) < nibble_planes;
    return (nibbles_at() + plane / 2 * 32) * 8 + (is_paired ? lane * 8 + plane % 2 * 4 : lane * 4);
  }
};

constexpr bool uses_grid(Codes codes) { return codes >= Codes::Iq1S; }

constexpr GridPlanes grid_planes_of(Codes codes) {
  switch (codes) {
    case Codes::Iq1S: return {1, false, 3};
    case Codes::Iq1M: return {1, false, 4};
    case Codes::Iq2S: return {1, true, 2};
    case Codes::Iq3Xxs: return {2, true, 0};
    case Codes::Iq3S: return {2, true, 2};
    default: return {1, true, 0};
  }
}

constexpr int code_bytes(Codes codes) {
  if (codes == Codes::Trits) return 208;
  if (!uses_grid(codes)) return 128 * (planes_of(codes).low_bits + planes_of(codes).high_bits);
  return grid_planes_of(codes).nibbles_at() + 16 * grid_planes_of(codes).nibble_planes;
}

// Most codes decode to a tiny power of two times their value, since their bits are just moved into
// a bf16. Their scales make up for most of that, and leave this factor for the sums, so that they
// cannot overflow.
inline constexpr float kTinyCodesSumFactor = 0x1p32F;
// The bf16 whose bits are an integer under 256 is that integer times this.
inline constexpr float kTinyUnit = 0x1p-133F;

constexpr float scale_factor(Codes codes) {
  if (codes == Codes::Fp4) return 0x1p95F;
  if (codes == Codes::E4m3) return 0x1p88F;
  return codes == Codes::Dense || codes == Codes::Trits ? 1 : 0x1p101F;
}

// The packings that have a loop of their own in the products. Their scales are multiplied out to
// bf16 and lie in the chunk, which is quickest but may take more room than the file does. One
// general loop reads any packing.
enum class Layout : uint8_t { Dense, Int8, Int6, Int5, Int4, Int4Offset, Fp4, Table4, General };

struct LayoutInfo {
  Codes codes;
  int group;  // columns that share a scale; 0 for no scales
  bool has_offset;

  // Words for each pair of rows: a scale, and perhaps an offset, for each group.
  constexpr int scale_words() const { return group ? kChunkColumns / group * (1 + has_offset) : 0; }
  constexpr int chunk_bytes() const { return code_bytes(codes) + 32 * scale_words(); }
};

constexpr LayoutInfo layout_info(Layout layout) {
  switch (layout) {
    case Layout::Int8: return {Codes::Int8, 32, false};
    case Layout::Int6: return {Codes::Int6, 16, false};
    case Layout::Int5: return {Codes::Int5, 32, true};
    case Layout::Int4: return {Codes::Int4, 32, false};
    case Layout::Int4Offset: return {Codes::Int4, 32, true};
    case Layout::Fp4: return {Codes::Fp4, 32, false};
    case Layout::Table4: return {Codes::Table4, 32, false};
    default: return {Codes::Dense, 0, false};
  }
}

// One of a group's numbers. Its bits go to bit `at` of a float that has `fill` for its other bits,
// and the number is that float * times + plus.
struct Field {
  uint32_t mask = 0, fill = 0;
  float times = 1, plus = 0;
  uint8_t bits = 0, at = 0;
};

// weight = code * s + o, where s = the scale field * the block's scale * factor, and for o see
// Offset. For each pair of rows and each group, a chunk has two scale fields and two offset fields.
struct Packing {
  enum class Offset : uint8_t {
    None,
    Stored,   // the field itself
    Minimum,  // s * center - the field * the block's second scale
    Zero,     // s * (center - the field)
  };

  Layout layout = Layout::Dense;
  Codes codes = Codes::Dense;
  Format format = Format::BF16;  // in the checkpoint
  uint16_t chunk_bytes = 0;
  float sum_factor = 1;  // restores the sums: decoded weights and offsets are that much too small

  uint16_t scales_at = 0;
  uint16_t grid_bytes = 0;
  uint8_t groups = 1;  // in a chunk
  Offset offset_kind = Offset::None;
  // A tile's scales for a block of 2^block_shift columns are block_words times eight words, one for
  // each pair of rows: a pair of 16-bit scales and perhaps of second scales, or two float32.
  uint8_t block_words = 0, block_shift = 0;
  Format block_type = Format::F16;
  bool takes_e4m3_inputs = false;
  float factor = 1, center = 0;  // like a decoded code, the center is tiny
  Field scale, offset;

  constexpr int entry_bits() const { return 2 * (scale.bits + offset.bits); }
  constexpr int blocks(int chunks) const {
    return ((chunks * kChunkColumns - 1) >> block_shift) + 1;
  }
};

// What grid_codes.cuh looks up: the grid's eight magnitudes as bytes, two spare words, and for each
// entry a word with the number of each weight's magnitude in a nibble.
inline constexpr int kGridHeaderWords = 4;
std::vector<uint32_t> grid_table(Format format);
// IQ1's magnitudes are its values plus this.
inline constexpr int kIq1Bias = 9;

}  // namespace lanner::cuda
