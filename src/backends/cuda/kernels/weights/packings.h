#pragma once

#include <bit>
#include <optional>

#include "backends/cuda/kernels/weights/layout.h"
#include "quant/grid_traits.h"

// Which packing each encoding gets.

namespace lanner::cuda {
namespace packing_detail {

inline constexpr Field kOne{.plus = 1};
inline constexpr Field kBf16{.mask = 0xffff0000, .bits = 16, .at = 16};
inline constexpr Field kPowerOfTwo{.mask = 0x7f800000, .bits = 8, .at = 23};
inline constexpr Field kUnsignedE4m3{.mask = 0x07f00000, .times = 0x1p120F, .bits = 8, .at = 20};

// n * times + plus, for an unsigned n. Floats from 2^23 on count in ones.
constexpr Field integer(uint8_t bits, float times = 1, float plus = 0) {
  return {(1U << bits) - 1, 0x4b000000, times, plus - 0x1p23F * times, bits, 0};
}
inline constexpr Field kSignedByte = integer(8, 1, -128), kOddNibble = integer(4, 2, 1);

constexpr std::optional<Layout> tuned_layout(const Encoding& encoding, bool compact) {
  const auto unless_compact = [&](Layout layout) {
    return compact ? std::nullopt : std::optional(layout);
  };
  const bool has_zeros = encoding.scaling.has_zeros;
  switch (encoding.format) {
    case Format::F32:
    case Format::F16:
    case Format::BF16: return Layout::Dense;
    case Format::Q8_0: return Layout::Int8;
    case Format::Q5_1: return Layout::Int5;
    case Format::Q4_0: return Layout::Int4;
    case Format::Q4_1: return Layout::Int4Offset;
    case Format::IQ4_NL: return Layout::Table4;
    case Format::Q6_K: return unless_compact(Layout::Int6);
    case Format::Q5_0:
    case Format::Q5_K: return unless_compact(Layout::Int5);
    case Format::Q4_K: return unless_compact(Layout::Int4Offset);
    case Format::MXFP4: return unless_compact(Layout::Fp4);
    case Format::IQ4_XS: return unless_compact(Layout::Table4);
    case Format::INT4:
      if (!has_zeros && encoding.scaling.group == 32) return Layout::Int4;
      return unless_compact(has_zeros ? Layout::Int4Offset : Layout::Int4);
    case Format::INT8: return has_zeros ? std::nullopt : unless_compact(Layout::Int8);
    default: return std::nullopt;
  }
}

constexpr Packing multiplied_out(const LayoutInfo& info) {
  if (info.group == 0) return {.scale = kOne};
  return {.codes = info.codes,
          .groups = static_cast<uint8_t>(kChunkColumns / info.group),
          .offset_kind = info.has_offset ? Packing::Offset::Stored : Packing::Offset::None,
          .scale = kBf16,
          .offset = info.has_offset ? kBf16 : Field{}};
}

// An f16 for each of the format's blocks, times a field for each group, times `unit`.
constexpr Packing in_blocks(Format format, Codes codes, int group = kChunkColumns,
                            Field scale = kOne, float unit = 1) {
  const auto columns = static_cast<unsigned>(info(format).block_weights);
  scale.times *= unit * scale_factor(codes), scale.plus *= unit * scale_factor(codes);
  return {.codes = codes,
          .groups = static_cast<uint8_t>(kChunkColumns / group),
          .block_words = 1,
          .block_shift = static_cast<uint8_t>(std::countr_zero(columns)),
          .scale = scale};
}

constexpr Packing centered(Packing packing, float center, Field minimum = {}) {
  packing.offset_kind = Packing::Offset::Minimum;
  minimum.times /= kTinyCodesSumFactor, minimum.plus /= kTinyCodesSumFactor;
  packing.center = center * kTinyUnit, packing.offset = minimum;
  if (minimum.bits > 0) packing.block_words = 2;
  return packing;
}

template <Format F>
constexpr Packing in_grid(Codes codes, Field scale = kOddNibble) {
  using T = Traits<F>;
  Packing packing = in_blocks(F, codes, T::kGroup, scale, T::kScaleUnit);
  packing.grid_bytes = 4 * (kGridHeaderWords + T::kEntries * (T::kEntries == 2048 ? 2 : 1));
  return packing;
}

// The blocks are the scaling's groups, or the largest power of two that divides them.
constexpr Packing in_planes(const Scaling& scaling, Codes codes) {
  const int shift = std::countr_zero(static_cast<unsigned>(scaling.group));
  const bool takes_e4m3_inputs = scaling.fp8_inputs && shift >= 7;
  const Format type = takes_e4m3_inputs ? Format::F32 : scaling.type;
  Packing packing{.codes = codes,
                  .block_words = static_cast<uint8_t>(type == Format::F32 ? 2 : 1),
                  .block_shift = static_cast<uint8_t>(shift),
                  .block_type = type,
                  .takes_e4m3_inputs = takes_e4m3_inputs,
                  .factor = scale_factor(codes),
                  .scale = kOne};
  if (scaling.has_zeros) {
    packing.groups = shift == 5 ? 2 : 1;
    packing.offset_kind = Packing::Offset::Zero;
    packing.center = (codes == Codes::Int8 ? 128 : 8) * kTinyUnit;
    packing.offset = integer(8, kTinyUnit);
  }
  return packing;
}

constexpr Packing general_packing(const Encoding& encoding) {
  using enum Format;
  const Format format = encoding.format;
  switch (format) {
    case Q6_K: return in_blocks(format, Codes::Int6, 16, kSignedByte);
    case Q5_K: return centered(in_blocks(format, Codes::Int5, 32, integer(8)), 16, integer(8));
    case Q4_K: return centered(in_blocks(format, Codes::Int4, 32, integer(8)), 8, integer(8));
    case Q3_K: return in_blocks(format, Codes::Int3, 16, kSignedByte);
    case Q2_K: return centered(in_blocks(format, Codes::Int2, 16, integer(4)), 2, integer(4));
    case Q2_0:
    case TQ2_0: return centered(in_blocks(format, Codes::Int2), 1);
    case Q1_0: return centered(in_blocks(format, Codes::Int1, kChunkColumns, {.plus = 2}), 0.5F);
    case TQ1_0: return in_blocks(format, Codes::Trits);
    case IQ4_XS: return in_blocks(format, Codes::Table4, 32, kSignedByte);
    case IQ1_S: {
      Field three_bits = kOddNibble;  // the fourth is the delta's sign
      three_bits.mask = 7;
      return in_grid<IQ1_S>(Codes::Iq1S, three_bits);
    }
    case IQ1_M: return in_grid<IQ1_M>(Codes::Iq1M);
    case IQ2_XXS: return in_grid<IQ2_XXS>(Codes::Iq2Xxs);
    case IQ2_XS: return in_grid<IQ2_XS>(Codes::Iq2Xs);
    case IQ2_S: return in_grid<IQ2_S>(Codes::Iq2S);
    case IQ3_XXS: return in_grid<IQ3_XXS>(Codes::Iq3Xxs);
    case IQ3_S: return in_grid<IQ3_S>(Codes::Iq3S);
    // FP4's values are doubled in its traits, and so in its factor.
    case MXFP4:
      return {.codes = Codes::Fp4,
              .groups = 2,
              .factor = scale_factor(Codes::Fp4) / 2,
              .scale = kPowerOfTwo};
    case NVFP4: {
      Packing packing = in_planes(encoding.scaling, Codes::Fp4);
      packing.groups = 4, packing.factor /= 2, packing.scale = kUnsignedE4m3;
      return packing;
    }
    case F8_E4M3: return in_planes(encoding.scaling, Codes::E4m3);
    case INT4: return in_planes(encoding.scaling, Codes::Int4);
    case INT8: return in_planes(encoding.scaling, Codes::Int8);
    default: return multiplied_out({Codes::Int5, 32, false});
  }
}

}  // namespace packing_detail

// With `compact`, or if no tuned layout fits, it takes at most 1.05 times the encoding's bytes.
constexpr Packing packing_for(const Encoding& encoding, bool compact) {
  using namespace packing_detail;
  const std::optional<Layout> tuned = tuned_layout(encoding, compact);
  Packing packing = tuned ? multiplied_out(layout_info(*tuned)) : general_packing(encoding);
  packing.format = encoding.format;
  packing.layout = tuned.value_or(Layout::General);
  packing.sum_factor = scale_factor(packing.codes) == 1 ? 1 : kTinyCodesSumFactor;
  packing.scales_at = code_bytes(packing.codes);
  // IQ2_XXS hides its scales among its signs.
  const int scale_bytes =
      packing.codes == Codes::Iq2Xxs ? 0 : packing.groups * packing.entry_bits();
  packing.chunk_bytes = packing.scales_at + scale_bytes;
  return packing;
}

}  // namespace lanner::cuda
