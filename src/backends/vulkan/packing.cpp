#include "backends/vulkan/packing.h"

#include <array>
#include <cstring>

#include "backends/vulkan/shaders/interface.h"
#include "base/sizes.h"
#include "quant/traits.h"

namespace lanner::vulkan {
namespace {

struct Layout {
  uint bits, codes, zero, scales;

  constexpr int scale_bytes() const {
    return scales == kNoScales             ? 0
           : scales == kExponent           ? 1
           : scales == kF16ScaleAndMinimum ? 4
                                           : 2;
  }
  constexpr int64_t chunk_bytes() const { return int64_t{kBandRows} * (4 * bits + scale_bytes()); }
  constexpr int64_t header_bytes(int64_t chunks) const {
    return scales >= kScaleAndOffset ? chunks / 8 * kBandRows * 4 : 0;
  }
};

constexpr Layout layout_of(Format format) {
  switch (format) {
    case Format::F32: return {32, kF32Codes, 0, kNoScales};
    case Format::F16: return {16, kF16Codes, 0, kNoScales};
    case Format::BF16: return {16, kBf16Codes, 0, kNoScales};
    case Format::Q8_0: return {8, kLinearCodes, 0, kF16Scale};
    case Format::Q4_0: return {4, kLinearCodes, 8, kF16Scale};
    case Format::Q4_1: return {4, kLinearCodes, 0, kF16ScaleAndMinimum};
    case Format::Q5_0: return {5, kLinearCodes, 16, kF16Scale};
    case Format::Q5_1: return {5, kLinearCodes, 0, kF16ScaleAndMinimum};
    case Format::Q2_K: return {2, kLinearCodes, 0, kTwoScalesAndOffsets};
    case Format::Q3_K: return {3, kLinearCodes, 4, kTwoScales};
    case Format::Q4_K: return {4, kLinearCodes, 0, kScaleAndOffset};
    case Format::Q5_K: return {5, kLinearCodes, 0, kScaleAndOffset};
    case Format::Q6_K: return {6, kLinearCodes, 32, kTwoScales};
    case Format::IQ4_NL: return {4, kNonLinearCodes, 0, kF16Scale};
    case Format::IQ4_XS: return {4, kNonLinearCodes, 0, kTwoScales};
    case Format::MXFP4: return {4, kMxfp4Codes, 0, kExponent};
    default: __builtin_unreachable();
  }
}

// Fills in one row's entries in a chunk's planes, from the first plane to the last.
class ChunkWriter {
 public:
  ChunkWriter(std::byte* chunk, int row) : plane_(chunk), row_(row) {}

  void add(const void* entry, int64_t bytes) {
    std::memcpy(plane_ + row_ * bytes, entry, bytes);
    plane_ += kBandRows * bytes;
  }

 private:
  std::byte* plane_;
  int row_;
};

using Words = std::array<uint32_t, 8>;

// A byte for each weight, as the shaders' bytes_of gives them.
template <Format F>
Words code_bytes(const uint8_t* block, int first) {
  Words words{};
#pragma GCC unroll 32
  for (int i = 0; i < 32; ++i) {
    uint32_t code = Traits<F>::code(block, first + i);
    if (F == Format::Q8_0) code ^= 128;
    if (F == Format::MXFP4 && code == 8) code = 0;
    words[i / 4] |= code << (i % 2 * 16 + i % 4 / 2 * 8);
  }
  return words;
}

template <uint Bits>
void add_codes(const Words& words, ChunkWriter& writer) {
  std::array<uint32_t, 4> fours{};
  std::array<uint32_t, 2> twos{};
  uint32_t ones = 0;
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
void add_scales(const uint8_t* block, int first, ChunkWriter& writer) {
  using T = Traits<F>;
  constexpr Layout kLayout = layout_of(F);
  if constexpr (kLayout.scales < kScaleAndOffset) {
    writer.add(block, kLayout.scale_bytes());
  } else {
    const auto byte_of_half = [&](int half) {
      const int group = (first + 16 * half) / T::kGroup;
      const int scale = T::group_scale(block, group), offset = T::group_offset(block, group);
      if (kLayout.scales == kScaleAndOffset) return static_cast<uint8_t>(half ? offset : scale);
      return static_cast<uint8_t>(scale | offset << 4);
    };
    const std::array bytes = {byte_of_half(0), byte_of_half(1)};
    writer.add(bytes.data(), 2);
  }
}

template <class Tag>
void pack_blocks(std::span<const std::byte> row, int index, std::byte* band) {
  constexpr Format kFormat = Tag::kFormat;
  constexpr Layout kLayout = layout_of(kFormat);
  const int64_t blocks = std::ssize(row) / Tag::kBlockBytes;
  std::byte* chunk = band + kLayout.header_bytes(blocks * Tag::kBlockWeights / kChunkColumns);
  ChunkWriter header(band, index);
  for (int64_t b = 0; b < blocks; ++b) {
    const auto* block = reinterpret_cast<const uint8_t*>(row.data()) + b * Tag::kBlockBytes;
    if constexpr (kLayout.scales >= kScaleAndOffset) {
      const std::array pair = {float_to_f16(Traits<kFormat>::block_scale(block)),
                               float_to_f16(Traits<kFormat>::block_offset(block))};
      header.add(pair.data(), 4);
    }
    for (int c = 0; c < Tag::kBlockWeights / 32; ++c, chunk += kLayout.chunk_bytes()) {
      ChunkWriter writer(chunk, index);
      add_codes<kLayout.bits>(code_bytes<kFormat>(block, 32 * c), writer);
      add_scales<kFormat>(block, 32 * c, writer);
    }
  }
}

}  // namespace

std::vector<uint32_t> format_constants(Format format) {
  const Layout layout = layout_of(format);
  return {layout.bits, layout.codes, layout.zero, layout.scales};
}

int64_t band_bytes(Format format, int64_t columns) {
  const Layout layout = layout_of(format);
  const int64_t chunks = ceil_div(columns, kChunkColumns);
  return layout.header_bytes(chunks) + chunks * layout.chunk_bytes();
}

void pack_row(Format format, std::span<const std::byte> row, int index, std::span<std::byte> band) {
  if (is_quantized(format)) {
    return with_block_format(format, [&]<class Tag>(Tag) {
      if constexpr (Tag::kFormat <= Format::MXFP4) pack_blocks<Tag>(row, index, band.data());
    });
  }
  for (size_t at = 0; at < row.size(); at += 16) {
    std::memcpy(&band[at * kBandRows + size_t{16} * index], &row[at],
                std::min<size_t>(16, row.size() - at));
  }
}

}  // namespace lanner::vulkan
