#pragma once

#include "backends/cuda/kernels/weights/chunk.cuh"

// A chunk's codes as signed bytes, exactly, with their scales beside them.

namespace lanner::cuda {

// For each step of 16 columns. A lane has the weights that codes.cuh gives it.
struct Int8Chunk {
  uint32_t codes[4][2];            // for each of its two rows, in the order of Int8Operand
  uint32_t scales[4], offsets[4];  // pairs of bf16, for the two rows
  float unit;                      // what the scales must be multiplied by
};

namespace int8_detail {

inline constexpr uint32_t kAllBytes = 0x01010101;

// (bits & mask) ^ rest, as mask_or().
LANNER_DEVICE uint32_t mask_xor(uint32_t bits, uint32_t mask, uint32_t rest) {
  uint32_t out;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(out) : "r"(bits), "r"(mask), "r"(rest));
  return out;
}

// Bytes `byte` and `byte` + 2 of two words, in turn.
LANNER_DEVICE uint32_t interleave(uint32_t first, uint32_t second, int byte) {
  return pick_bytes(first, second, 0x6240 + byte * 0x1111);
}

// A plane's fields for one step and row, each at bit `to` of its byte, among other bits.
template <int Bits>
LANNER_DEVICE uint32_t spread_plane(const uint32_t* words, int step, int row, int to) {
  const int first_bit = 4 * step * Bits;
  uint32_t word = words[first_bit / 16];
  if (Bits < 4) word = interleave(word, word >> 2 * Bits, first_bit % 16 / 8);
  const int from = first_bit % 8 + row * Bits;
  return from < to ? word << (to - from) : word >> (from - to);
}

// Narrow codes go to the top of their bytes, where flipping the highest bit centers them.
template <Codes C>
LANNER_DEVICE void move_integers(const uint8_t* bytes, Int8Chunk& out) {
  constexpr int kLow = planes_of(C).low_bits, kHigh = planes_of(C).high_bits;
  constexpr int kSpare = 8 - kLow - kHigh;
  uint32_t low[kLow], high[kHigh + 1];
  load_words<kLow, 32>(low, bytes, lane_id());
  load_words<kHigh, 32>(high, bytes + 128 * kLow, lane_id());
  out.unit = kTinyUnit / (1 << kSpare);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int step = i / 2, row = i % 2;
    uint32_t& code = out.codes[step][row];
    if constexpr (C == Codes::Int8) {
      code = interleave(low[2 * step], low[2 * step + 1], row) ^ 0x80 * kAllBytes;
    } else {
      constexpr uint32_t kLowMask = (((1 << kLow) - 1) << kSpare) * kAllBytes;
      code = mask_xor(spread_plane<kLow>(low, step, row, kSpare), kLowMask, 0x80 * kAllBytes);
      if constexpr (kHigh > 0) {
        constexpr uint32_t kHighMask = (0xff00 >> kHigh & 0xff) * kAllBytes;
        code = mask_xor(spread_plane<kHigh>(high, step, row, 8 - kHigh), kHighMask, code);
      }
    }
  }
}

// From the bf16 that any integer code decodes to. The smallest bf16 count in ones up to 255, so
// 128 + the code, in that unit, is a byte.
template <class Pair>
LANNER_DEVICE void convert_pairs(Codes codes, Pair pair, Int8Chunk& out) {
  const bool is_fp4 = codes == Codes::Fp4, is_tiny = codes != Codes::Trits;
  out.unit = is_fp4 ? 0x1p-127F : is_tiny ? kTinyUnit : 1;
  // kTinyUnit divided by the unit.
  const __nv_bfloat162 factor = pair_of((is_fp4 ? 0x3c80 : is_tiny ? 0x3f80 : 1) * kBothHalves);
  const auto biased = [&](int j) {
    return bits_of(__hfma2(pair(j), factor, pair_of(0x80 * kBothHalves)));
  };
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int j = i / 2 * 4 + i % 2;
    out.codes[i / 2][i % 2] = interleave(biased(j), biased(j + 2), 0) ^ 0x80 * kAllBytes;
  }
}

}  // namespace int8_detail

template <Layout L>
LANNER_DEVICE Int8Chunk read_int8(const uint8_t* bytes) {
  constexpr LayoutInfo kInfo = layout_info(L);
  constexpr Codes kCodes = kInfo.codes;
  constexpr int kGroup = kInfo.group, kWords = kInfo.scale_words();
  constexpr bool kHasOffset = kInfo.has_offset;
  Int8Chunk out;
  if constexpr (kCodes == Codes::Fp4 || kCodes == Codes::Table4) {
    const CodeWords<kCodes> words(bytes);
    int8_detail::convert_pairs(kCodes, [&](int j) { return words.pair(j); }, out);
  } else {
    int8_detail::move_integers<kCodes>(bytes, out);
  }
  uint32_t fields[kWords + 1];
  load_words<kWords, 8>(fields, bytes + code_bytes(kCodes), lane_id() / 4);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const int word = step * 16 / kGroup * (1 + kHasOffset);
    out.scales[step] = fields[word];
    out.offsets[step] = kHasOffset ? fields[word + 1] : 0;
  }
  return out;
}

LANNER_DEVICE Int8Chunk to_int8(Codes codes, const GeneralChunk& chunk) {
  Int8Chunk out;
  int8_detail::convert_pairs(codes, [&](int j) { return pair_of(chunk.pairs[j]); }, out);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    out.scales[step] = chunk.scales[step], out.offsets[step] = chunk.offsets[step];
  }
  return out;
}

}  // namespace lanner::cuda
