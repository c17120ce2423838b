#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace lanner {

// How the blocks of a row are stored: as in GGUF, for the formats that it has. The last four need
// the scales of an Encoding too.
enum class Format : uint8_t {
  F32,
  F16,
  BF16,
  Q8_0,
  Q4_0,
  Q4_1,
  Q5_0,
  Q5_1,
  Q2_K,
  Q3_K,
  Q4_K,
  Q5_K,
  Q6_K,
  IQ4_NL,
  IQ4_XS,
  MXFP4,
  Q1_0,
  Q2_0,
  TQ1_0,
  TQ2_0,
  IQ1_S,
  IQ1_M,
  IQ2_XXS,
  IQ2_XS,
  IQ2_S,
  IQ3_XXS,
  IQ3_S,
  NVFP4,
  F8_E4M3,
  INT4,
  INT8,
};

struct FormatInfo {
  Format format;
  std::string_view name;
  int ggml_type;  // or -1
  int block_weights;
  int block_bytes;
};

inline constexpr FormatInfo kFormats[] = {
    {Format::F32, "f32", 0, 1, 4},
    {Format::F16, "f16", 1, 1, 2},
    {Format::BF16, "bf16", 30, 1, 2},
    {Format::Q8_0, "q8_0", 8, 32, 34},
    {Format::Q4_0, "q4_0", 2, 32, 18},
    {Format::Q4_1, "q4_1", 3, 32, 20},
    {Format::Q5_0, "q5_0", 6, 32, 22},
    {Format::Q5_1, "q5_1", 7, 32, 24},
    {Format::Q2_K, "q2_k", 10, 256, 84},
    {Format::Q3_K, "q3_k", 11, 256, 110},
    {Format::Q4_K, "q4_k", 12, 256, 144},
    {Format::Q5_K, "q5_k", 13, 256, 176},
    {Format::Q6_K, "q6_k", 14, 256, 210},
    {Format::IQ4_NL, "iq4_nl", 20, 32, 18},
    {Format::IQ4_XS, "iq4_xs", 23, 256, 136},
    {Format::MXFP4, "mxfp4", 39, 32, 17},
    {Format::Q1_0, "q1_0", 41, 128, 18},
    {Format::Q2_0, "q2_0", 42, 64, 18},
    {Format::TQ1_0, "tq1_0", 34, 256, 54},
    {Format::TQ2_0, "tq2_0", 35, 256, 66},
    {Format::IQ1_S, "iq1_s", 19, 256, 50},
    {Format::IQ1_M, "iq1_m", 29, 256, 56},
    {Format::IQ2_XXS, "iq2_xxs", 16, 256, 66},
    {Format::IQ2_XS, "iq2_xs", 17, 256, 74},
    {Format::IQ2_S, "iq2_s", 22, 256, 82},
    {Format::IQ3_XXS, "iq3_xxs", 18, 256, 98},
    {Format::IQ3_S, "iq3_s", 21, 256, 110},
    {Format::NVFP4, "nvfp4", 40, 64, 36},
    {Format::F8_E4M3, "f8_e4m3", 43, 32, 32},
    {Format::INT4, "int4", -1, 32, 16},
    {Format::INT8, "int8", -1, 32, 32},
};

constexpr const FormatInfo& info(Format format) { return kFormats[static_cast<int>(format)]; }
constexpr bool is_quantized(Format format) { return info(format).block_weights > 1; }
constexpr bool uses_grid(Format format) {
  return format >= Format::IQ1_S && format <= Format::IQ3_S;
}
constexpr bool is_scaled(Format format) { return format >= Format::NVFP4; }

// `weights` is a whole number of blocks.
constexpr int64_t bytes_for(Format format, int64_t weights) {
  return weights / info(format).block_weights * info(format).block_bytes;
}

// Fills `out`, a whole number of blocks. `blocks` may have any alignment. A scaled format comes
// out as if its scales were 1.
void decode(Format format, std::span<const std::byte> blocks, std::span<float> out);

}  // namespace lanner
