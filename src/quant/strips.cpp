#include "quant/strips.h"

#include <algorithm>
#include <cstring>

#include "base/sizes.h"

namespace lanner {
namespace {

BlockFields block_fields(Format format) {
  const int weights = std::max(info(format).block_weights, kStripColumns);
  const auto bytes = static_cast<int>(bytes_for(format, weights));
  switch (format) {
    case Format::F32:
    case Format::BF16:
    case Format::IQ1_M:
    case Format::INT4:
    case Format::INT8: return {bytes};
    case Format::F8_E4M3: return {bytes, 0, bytes, 1};
    case Format::F16: return {bytes, 0, bytes};
    case Format::Q8_0:
    case Format::Q4_0:
    case Format::Q5_0:
    case Format::Q1_0:
    case Format::Q2_0:
    case Format::IQ1_S:
    case Format::IQ2_XXS:
    case Format::IQ2_XS:
    case Format::IQ2_S:
    case Format::IQ3_XXS:
    case Format::IQ3_S:
    case Format::IQ4_NL: return {bytes, 0, 2};
    case Format::Q4_1:
    case Format::Q5_1:
    case Format::Q4_K:
    case Format::Q5_K:
    case Format::IQ4_XS: return {bytes, 0, 4};
    case Format::Q2_K: return {bytes, bytes - 4, bytes};
    case Format::Q3_K:
    case Format::TQ1_0:
    case Format::TQ2_0:
    case Format::Q6_K: return {bytes, bytes - 2, bytes};
    case Format::MXFP4: return {bytes, 0, 1, 1};
    case Format::NVFP4: return {bytes, 0, 4, 1};
  }
  __builtin_unreachable();
}

// Moves each bit of a word to the place whose number has bits Low and High swapped.
template <int Low, int High>
void swap_places(uint64_t& words) {
  constexpr int kDistance = (1 << High) - (1 << Low);
  constexpr uint64_t kLower = [] {
    uint64_t places = 0;
    for (int at = 0; at < 64; ++at) places |= uint64_t{(at >> Low & ~at >> High & 1) != 0} << at;
    return places;
  }();
  const uint64_t moved = (words >> kDistance ^ words) & kLower;
  words ^= moved | moved << kDistance;
}

// Gives each of four neighbouring codes its own byte of their word, or with `Undo`, puts them back.
template <int Bits, bool Undo>
void spread_codes(uint64_t& words) {
  if constexpr (Bits == 4) {
    Undo ? swap_places<2, 3>(words) : swap_places<3, 4>(words);
    Undo ? swap_places<3, 4>(words) : swap_places<2, 3>(words);
  } else if constexpr (Bits == 2) {
    swap_places<2, 4>(words), swap_places<1, 3>(words);
  } else {
    if (Undo) swap_places<1, 2>(words), swap_places<0, 2>(words);
    swap_places<0, 3>(words), swap_places<1, 4>(words);
    if (!Undo) swap_places<0, 2>(words), swap_places<1, 2>(words);
  }
}

template <bool Undo>
void rearrange(Format format, std::span<std::byte> blocks) {
  const size_t block_bytes = info(format).block_bytes;
  const auto spread_last_16_bytes = [&](auto spread) {
    for (size_t end = block_bytes; end <= blocks.size(); end += block_bytes) {
      uint64_t words[2];
      std::memcpy(words, &blocks[end - 16], 16);
      spread(words[0]), spread(words[1]);
      std::memcpy(&blocks[end - 16], words, 16);
    }
  };
  if (format == Format::INT4) spread_last_16_bytes([](uint64_t& w) { spread_codes<4, Undo>(w); });
  if (format == Format::Q2_0) spread_last_16_bytes([](uint64_t& w) { spread_codes<2, Undo>(w); });
  if (format == Format::Q1_0) spread_last_16_bytes([](uint64_t& w) { spread_codes<1, Undo>(w); });
  for (size_t at = 0; format == Format::NVFP4 && at < blocks.size(); at += block_bytes) {
    for (std::byte& scale : blocks.subspan(at, 4)) {
      scale &= std::byte{127};
      if (scale == std::byte{127}) scale = {};
    }
  }
}

}  // namespace

StripLayout::StripLayout(const Encoding& encoding, int64_t columns)
    : planes(encoding.planes(round_up(columns, kStripColumns))),
      fields(block_fields(encoding.format)) {}

void rearrange_for_strips(Format format, std::span<std::byte> blocks) {
  rearrange<false>(format, blocks);
}

void rearrange_from_strips(Format format, std::span<std::byte> blocks) {
  rearrange<true>(format, blocks);
}

}  // namespace lanner
