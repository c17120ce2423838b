#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace lanner {

// How a row of weights is stored. Blocks are laid out as in GGUF.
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
};

struct FormatInfo {
  Format format;
  std::string_view name;
  int ggml_type;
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
};

constexpr const FormatInfo& info(Format format) { return kFormats[static_cast<int>(format)]; }
constexpr bool is_quantized(Format format) { return info(format).block_weights > 1; }

// `weights` is a whole number of blocks.
constexpr int64_t bytes_for(Format format, int64_t weights) {
  return weights / info(format).block_weights * info(format).block_bytes;
}

// Fills `out`, a whole number of blocks. `blocks` may have any alignment.
void decode(Format format, std::span<const std::byte> blocks, std::span<float> out);

}  // namespace lanner
