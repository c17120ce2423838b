#include "backends/vulkan/packing.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "backends/vulkan/shaders/product_interface.h"
#include "base/sizes.h"
#include "quant/grid_traits.h"
#include "quant/grids.h"

namespace lanner::vulkan {
namespace {

// The constants of weights.glsl.
struct Layout {
  uint bits, codes, zero = 0, scales = kNoScales, scale_bytes = 0;
  uint blocks = kNoBlocks, block_chunks = 8;

  constexpr int block_scale_bytes() const {
    return blocks == kNoBlocks ? 0 : blocks == kF16AndSpares ? 8 : blocks >= kF32Block ? 4 : 2;
  }
  constexpr int64_t chunk_bytes() const { return int64_t{kBandRows} * (4 * bits + scale_bytes); }
  constexpr int64_t header_bytes(int64_t chunks) const {
    return ceil_div(chunks, block_chunks) * kBandRows *
           (block_scale_bytes() + (zero == kStoredZero));
  }
};

// A scaled format's blocks depend on its encoding.
constexpr Layout chunk_layout(Format format) {
  switch (format) {
    case Format::F32: return {32, kF32Codes};
    case Format::F16: return {16, kF16Codes};
    case Format::BF16: return {16, kBf16Codes};
    case Format::Q8_0: return {8, kLinearCodes, 0, kF16Scale, 2};
    case Format::Q4_0: return {4, kLinearCodes, 8, kF16Scale, 2};
    case Format::Q4_1: return {4, kLinearCodes, 0, kF16ScaleAndMinimum, 4};
    case Format::Q5_0: return {5, kLinearCodes, 16, kF16Scale, 2};
    case Format::Q5_1: return {5, kLinearCodes, 0, kF16ScaleAndMinimum, 4};
    case Format::Q2_K: return {2, kLinearCodes, 0, kTwoScalesAndOffsets, 2, kF16AndOffset};
    case Format::Q3_K: return {3, kLinearCodes, 4, kTwoScales, 2, kF16Block};
    case Format::Q4_K: return {4, kLinearCodes, 0, kScaleAndOffset, 2, kF16AndOffset};
    case Format::Q5_K: return {5, kLinearCodes, 0, kScaleAndOffset, 2, kF16AndOffset};
    case Format::Q6_K: return {6, kLinearCodes, 32, kTwoScales, 2, kF16Block};
    case Format::IQ4_NL: return {4, kNonLinearCodes, 0, kF16Scale, 2};
    case Format::IQ4_XS: return {4, kNonLinearCodes, 0, kOneScale, 1, kF16Block};
    case Format::MXFP4: return {4, kMxfp4Codes, 0, kExponent, 1};
    case Format::Q1_0: return {1, kLinearCodes, 1, kNoScales, 0, kF16Block, 4};
    case Format::Q2_0: return {2, kLinearCodes, 1, kNoScales, 0, kF16Block, 2};
    case Format::TQ1_0: return {1, kTritCodes, 1, kPartOfCodes, 2, kF16AndSpares};
    case Format::TQ2_0: return {2, kLinearCodes, 1, kNoScales, 0, kF16Block};
    case Format::IQ1_S: return {1, kIq1sCodes, 9, kPartOfCodes, 2, kF16Block};
    case Format::IQ1_M: return {1, kIq1mCodes, 9, kPartOfCodes, 2, kF16AndSpares};
    case Format::IQ2_XXS: return {2, kIq2xxsCodes, 0, kNoScales, 0, kF16Block};
    case Format::IQ2_XS: return {2, kIq2xsCodes, 0, kPartOfCodes, 1, kF16Block};
    case Format::IQ2_S: return {2, kIq2sCodes, 0, kPartOfCodes, 2, kF16Block};
    case Format::IQ3_XXS: return {3, kIq3xxsCodes, 0, kNoScales, 0, kF16Block};
    case Format::IQ3_S: return {3, kIq3sCodes, 0, kPartOfCodes, 2, kF16Block};
    case Format::NVFP4: return {4, kMxfp4Codes, 0, kTwoE4m3, 2};
    case Format::F8_E4M3: return {8, kE4m3Codes};
    case Format::INT4: return {4, kLinearCodes, 8};
    case Format::INT8: return {8, kLinearCodes};
  }
  __builtin_unreachable();
}

Layout layout_of(const Encoding& encoding) {
  Layout layout = chunk_layout(encoding.format);
  if (!is_scaled(encoding.format)) return layout;
  const Scaling& scaling = encoding.scaling;
  layout.blocks = scaling.type == Format::F32   ? kF32Block
                  : scaling.type == Format::F16 ? kF16Block
                                                : kBf16Block;
  layout.block_chunks = scaling.group / kChunkColumns;
  if (scaling.has_zeros) layout.zero = kStoredZero;
  return layout;
}

// Fills in one row's entries in consecutive planes.
class PlaneWriter {
 public:
  PlaneWriter(std::byte* first, int row) : plane_(first), row_(row) {}

  void add(const void* entry, int64_t bytes) {
    std::memcpy(plane_ + row_ * bytes, entry, bytes);
    plane_ += kBandRows * bytes;
  }
  void add_low(uint64_t bits, int64_t bytes) { add(&bits, bytes); }

 private:
  std::byte* plane_;
  int row_;
};

// Where a word of the shaders' bytes_of has its column, of four.
constexpr int shift_of(int column) { return column % 2 * 16 + column % 4 / 2 * 8; }

using Words = std::array<uint32_t, 8>;

template <Format F>
Words code_bytes(const uint8_t* block, int chunk) {
  Words words{};
#pragma GCC unroll 32
  for (int i = 0; i < 32; ++i) {
    uint32_t code = Traits<F>::code(block, 32 * (chunk & 7) + i);
    if (F == Format::Q8_0 || F == Format::INT8) code ^= 128;
    if (chunk_layout(F).codes == kMxfp4Codes && code == 8) code = 0;
    words[i / 4] |= code << shift_of(i);
  }
  return words;
}

template <uint Bits>
void add_codes(const Words& words, PlaneWriter& writer) {
  std::array<uint32_t, 4> fours{};
  std::array<uint32_t, 2> twos{};
  uint32_t ones = 0;
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    fours[i / 2] |= (words[i] & 0x0f0f0f0f) << i % 2 * 4;
    twos[i / 4] |= (words[i] >> (Bits & 4) & 0x03030303) << i % 4 * 2;
    ones |= (words[i] >> (Bits - 1) & 0x01010101) << i;
  }
  if (Bits == 8) writer.add(words.data(), 16), writer.add(words.data() + 4, 16);
  if (Bits & 4) writer.add(fours.data(), 16);
  if (Bits & 2) writer.add(twos.data(), 8);
  if (Bits & 1) writer.add(&ones, 4);
}

template <Format F>
void add_scales(const uint8_t* block, int chunk, PlaneWriter& writer) {
  using T = Traits<F>;
  constexpr Layout kLayout = chunk_layout(F);
  const auto byte_of_half = [&](int half) -> uint8_t {
    const int group = (32 * chunk + 16 * half) / T::kGroup;
    if constexpr (kLayout.scales < kTwoE4m3) {
      return 0;
    } else if constexpr (kLayout.scales == kTwoE4m3) {
      return (block[group] & 127) == 127 ? 0 : block[group] & 127;
    } else {
      const int scale = T::group_scale(block, group), offset = T::group_offset(block, group);
      if (kLayout.scales == kScaleAndOffset) return half ? offset : scale;
      return scale | offset << 4;
    }
  };
  const std::array bytes = {byte_of_half(0), byte_of_half(1)};
  writer.add(kLayout.scales < kTwoE4m3 ? block : bytes.data(), kLayout.scale_bytes);
}

// See trit_pair in weights.glsl. Returns the chunk's spare bits.
uint32_t add_trits(const std::array<uint8_t, 256>& trits, int chunk, PlaneWriter& writer) {
  const uint8_t* own = &trits[size_t{32} * chunk];
  const auto byte_from = [&](int first) {
    const uint8_t* at = own + first;
    const uint32_t number = 81 * at[0] + 27 * at[2] + 9 * at[4] + 3 * at[6] + at[8];
    return (number * 256 + 242) / 243;
  };
  writer.add_low(byte_from(0) | byte_from(10) << 8 | byte_from(1) << 16 | byte_from(11) << 24, 4);
  writer.add_low(byte_from(20) | byte_from(21) << 8, 2);
  return own[30] | own[31] << 2;
}

// A piece's eight signs, as they lie in a plane of ones if it is the first piece.
constexpr auto kSpreadSigns = [] {
  std::array<uint32_t, 256> spread{};
  for (uint32_t signs = 0; signs < 256; ++signs) {
    for (int i = 0; i < 8; ++i) spread[signs] |= (signs >> i & 1) << (shift_of(i) + i / 4);
  }
  return spread;
}();

// See grids.glsl. Returns the chunk's spare bits.
template <Format F>
uint32_t add_indices(const uint8_t* block, int chunk, PlaneWriter& writer) {
  using T = Traits<F>;
  constexpr int kIndices = 32 / T::kEntryWeights;
  constexpr int kHighBits = F == Format::IQ1_M ? 4 : F == Format::IQ1_S ? 3 : T::kEntries / 512;
  uint64_t lows = 0;
  uint32_t highs = 0;
#pragma GCC unroll 8
  for (int i = 0; i < kIndices; ++i) {
    const uint32_t index = T::index(block, kIndices * (chunk & 7) + i);
    lows |= uint64_t{index & 255} << 8 * i;
    highs |= index >> 8 << kHighBits * i;
  }
  if (chunk_layout(F).bits != 2) writer.add_low(lows, kIndices);
  const auto steps_of = [&](int half) -> uint32_t {
    return T::group_scale(block, (32 * chunk + 16 * half) / T::kGroup) / 2;
  };
  if constexpr (F == Format::IQ1_S) {
    writer.add_low(highs | steps_of(0) << 12 | (T::delta(block, 4 * chunk) < 0) << 15, 2);
  } else if constexpr (F == Format::IQ1_M) {
    for (int i = 0; i < 4; ++i) highs |= (T::delta(block, 4 * chunk + i) < 0) << (4 * i + 3);
    writer.add_low(highs, 2);
    return steps_of(0) | steps_of(1) << 3;
  } else {
    constexpr int kLastBytes = chunk_layout(F).scale_bytes;
    const uint32_t hidden = kLastBytes == 0 ? steps_of(0) : kLastBytes == 1 ? highs : 0;
    uint32_t signs = 0;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      signs |= (kSpreadSigns[T::signs(block, 4 * (chunk & 7) + i)] ^ (hidden >> i & 1)) << 2 * i;
    }
    if (chunk_layout(F).bits == 2) {
      writer.add_low(lows | uint64_t{signs} << 32, 8);
    } else {
      writer.add_low(signs, 4);
    }
    writer.add_low(steps_of(0) | steps_of(1) << 4 | highs << 8, kLastBytes);
  }
  return 0;
}

// A block's entry in the header, less its spare bits.
template <Format F>
uint64_t block_scales(const uint8_t* block) {
  using T = Traits<F>;
  if constexpr (chunk_layout(F).blocks == kF16AndOffset) {
    return float_to_f16(T::block_scale(block)) | uint32_t{float_to_f16(T::block_offset(block))}
                                                     << 16;
  } else if constexpr (requires { T::block_scale(block); }) {
    return float_to_f16(T::block_scale(block));
  } else {
    return float_to_f16(T::scale(block, 0));
  }
}

template <class Tag>
void pack_blocks(const uint8_t* block, int64_t columns, PlaneWriter header, PlaneWriter chunks) {
  constexpr Format kFormat = Tag::kFormat;
  constexpr Layout kLayout = chunk_layout(kFormat);
  for (int64_t b = 0; b < columns / Tag::kBlockWeights; ++b, block += Tag::kBlockBytes) {
    [[maybe_unused]] std::array<uint8_t, 256> trits;
    if constexpr (kFormat == Format::TQ1_0) {
#pragma GCC unroll 256
      for (int i = 0; i < 256; ++i) trits[i] = Traits<kFormat>::code(block, i);
    }
    [[maybe_unused]] uint64_t spares = 0;
    for (int c = 0; c < Tag::kBlockWeights / 32; ++c) {
      uint64_t spare = 0;
      if constexpr (uses_grid(kFormat)) {
        spare = add_indices<kFormat>(block, c, chunks);
      } else if constexpr (kFormat == Format::TQ1_0) {
        spare = add_trits(trits, c, chunks);
      } else {
        add_codes<kLayout.bits>(code_bytes<kFormat>(block, c), chunks);
        add_scales<kFormat>(block, c, chunks);
      }
      spares |= (spare & 15) << (32 + 4 * c) | spare >> 4 << (16 + 2 * c);
    }
    if constexpr (kLayout.blocks != kNoBlocks) {
      header.add_low(block_scales<kFormat>(block) | spares, kLayout.block_scale_bytes());
    }
  }
}

template <int ScaleBytes>
void add_groups(const Planes& planes, const uint8_t* row, PlaneWriter header) {
  for (int64_t group = 0; group < planes.groups; ++group) {
    header.add(row + planes.scales_at + ScaleBytes * group, ScaleBytes);
    if (planes.scaling.has_zeros) header.add(row + planes.zeros_at + group, 1);
  }
}

}  // namespace

std::vector<uint32_t> format_constants(const Encoding& encoding) {
  const Layout layout = layout_of(encoding);
  return {layout.bits,        layout.codes,  layout.zero,        layout.scales,
          layout.scale_bytes, layout.blocks, layout.block_chunks};
}

int64_t header_bytes(const Encoding& encoding, int64_t columns) {
  return layout_of(encoding).header_bytes(ceil_div(columns, kChunkColumns));
}

int64_t band_bytes(const Encoding& encoding, int64_t columns) {
  return header_bytes(encoding, columns) +
         ceil_div(columns, kChunkColumns) * layout_of(encoding).chunk_bytes();
}

void pack_row(const Encoding& encoding, int64_t columns, std::span<const std::byte> row, int index,
              std::span<std::byte> band) {
  if (!is_quantized(encoding.format)) {
    for (size_t at = 0; at < row.size(); at += 16) {
      std::memcpy(&band[at * kBandRows + size_t{16} * index], &row[at],
                  std::min<size_t>(16, row.size() - at));
    }
    return;
  }
  const auto* bytes = reinterpret_cast<const uint8_t*>(row.data());
  const PlaneWriter header(band.data(), index);
  const PlaneWriter chunks(&band[header_bytes(encoding, columns)], index);
  with_block_format(encoding.format,
                    [&]<class Tag>(Tag) { pack_blocks<Tag>(bytes, columns, header, chunks); });
  if (!is_scaled(encoding.format)) return;
  const auto add = encoding.scaling.type == Format::F32 ? add_groups<4> : add_groups<2>;
  add(encoding.planes(columns), bytes, header);
}

std::vector<uint32_t> packed_grid(Format format) {
  const std::span<const int8_t> grid = grid_of(format);
  const bool in_nibbles = chunk_layout(format).bits == 1;
  std::vector<uint32_t> words(grid.size() / (in_nibbles ? 8 : 4));
  for (int i = 0; i < std::ssize(grid); ++i) {
    if (in_nibbles) {
      words[i / 8] |= static_cast<uint32_t>(grid[i] + 1) << (shift_of(i) + i % 8 / 4 * 4);
    } else {
      words[i / 4] |= static_cast<uint32_t>(grid[i]) << shift_of(i);
    }
  }
  return words;
}

}  // namespace lanner::vulkan
