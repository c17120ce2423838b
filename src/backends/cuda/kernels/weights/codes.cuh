#pragma once

#include "backends/cuda/kernels/device.cuh"
#include "backends/cuda/kernels/weights/layout.h"
#include "quant/traits.h"

// Decodes the codes of a chunk (see layout.h) to bf16, exactly, in registers and two at a time.
//
// A lane has 16 pairs of neighbouring columns. Pair j is register j % 4 of the `a` operand for the
// 16 columns from j / 4 * 16. The instruction's rows g and g + 8 are the tile's rows 2g and 2g + 1,
// so a lane's sums are two neighbouring outputs, or a gate and its up.

namespace lanner::cuda {

inline constexpr uint32_t kBothHalves = 0x00010001;
// The bf16 128, whose seven fraction bits count in ones.
inline constexpr uint32_t kBoth128 = 0x4300 * kBothHalves;

// Where word `word` of `owner` lies, when each of `owners` has `words`: loads are 16 bytes at most.
constexpr int word_index(int words, int owners, int owner, int word) {
  return words <= 4 ? owner * words + word : (word / 4 * owners + owner) * 4 + word % 4;
}

template <int Words, int Owners>
LANNER_DEVICE void load_words(uint32_t* out, const uint8_t* bytes, int owner) {
  if constexpr (Words == 1) {
    out[0] = reinterpret_cast<const uint32_t*>(bytes)[owner];
  } else if constexpr (Words == 2) {
    const uint2 two = reinterpret_cast<const uint2*>(bytes)[owner];
    out[0] = two.x, out[1] = two.y;
  } else {
#pragma unroll
    for (int i = 0; i < Words; i += 4) {
      const uint4 four = reinterpret_cast<const uint4*>(bytes)[i / 4 * Owners + owner];
      out[i] = four.x, out[i + 1] = four.y, out[i + 2] = four.z, out[i + 3] = four.w;
    }
  }
}

// Where each bit of the four FP4 codes in 16 bits lies. Three codes need just a shift and a mask to
// become the sign, the two lowest exponent bits and the highest fraction bit of a bf16.
constexpr int fp4_bit_position(int code, int bit) {
  if (code < 3) return (bit == 3 ? 15 : 6 + bit) - 3 * code;
  return bit < 2 ? 10 + bit : 11 + bit;
}

// Of the four pairs in a word of Table4 codes. A code is stored with its highest bit as its sign.
constexpr int table4_nibble(int pair, int half) { return pair / 2 * 4 + pair % 2 + half * 2; }

// Where a lane's 16 E4M3 bytes for one of its two rows lie. Each eight rows are a swizzled matrix
// that Hopper's FP8 product reads as it is.
constexpr int e4m3_bytes_at(int lane, int row) {
  return row * 512 + lane / 4 * 64 + (lane % 4 ^ lane / 8) * 16;
}

// The bf16 2^-n.
constexpr uint32_t halved(int n) { return (127 - n) << 7; }

// Integers come out less half their range. All but Dense come out tiny.
template <Codes C>
class CodeWords {
 public:
  LANNER_DEVICE explicit CodeWords(const uint8_t* bytes) {
    if constexpr (C == Codes::E4m3) {
      load_words<4, 1>(low_, bytes + e4m3_bytes_at(lane_id(), 0), 0);
      load_words<4, 1>(low_ + 4, bytes + e4m3_bytes_at(lane_id(), 1), 0);
    } else {
      load_words<kLowBits, 32>(low_, bytes, lane_id());
      load_words<kHighBits, 32>(high_, bytes + 128 * kLowBits, lane_id());
    }
  }

  LANNER_DEVICE __nv_bfloat162 pair(int j) const {
    const uint32_t word = low_[j * kLowBits / 16];
    if constexpr (C == Codes::Dense) {
      return pair_of(word);
    } else if constexpr (C == Codes::E4m3) {
      const uint32_t spread = pick_bytes(low_[j % 2 * 4 + j / 4], 0, j % 4 < 2 ? 0x9180 : 0xb3a2);
      return pair_of(spread << 4 & 0x87f0 * kBothHalves);
    } else if constexpr (C == Codes::Fp4) {
      return pair_of(j % 4 < 3 ? word << (j % 4 * 3) & 0x81c0 * kBothHalves
                               : mask_or(word << 1, 0x8000 * kBothHalves,
                                         mask_or(word >> 5, 0x100 * kBothHalves,
                                                 word >> 4 & 0xc0 * kBothHalves)));
    } else if constexpr (C == Codes::Table4) {
      // Either way alone would be bound by the one unit that it uses.
      return pair_of(j / 4 % 2 ? look_up_in_lanes(word, j % 4) : look_up_in_bytes(word, j % 4));
    } else {
      return __hfma2(unsigned_pair(j), pair_of(halved(lift(j)) * kBothHalves), less_middle());
    }
  }

  // Integers as they are stored, and 2^lift(j) times too large: a field stays where it lies in its
  // byte, which saves most shifts.
  LANNER_DEVICE __nv_bfloat162 unsigned_pair(int j) const {
    const uint32_t word = low_[j * kLowBits / 16];
    if constexpr (C == Codes::Int8) return pair_of(pick_bytes(word, 0, 0x4240 + j % 2 * 0x0101));
    const uint32_t low = word >> (j * kLowBits % 16 - lift(j));
    uint32_t bits = low & (((1 << kLowBits) - 1) << lift(j)) * kBothHalves;
    if constexpr (kHighBits > 0) {
      const uint32_t high = high_[j * kHighBits / 16];
      const int shift = j * kHighBits % 16 - kLowBits;
      bits = mask_or(shift < 0 ? high << -shift : high >> shift,
                     (((1 << kHighBits) - 1) << kLowBits) * kBothHalves, bits);
    }
    return pair_of(bits);
  }

  static constexpr int lift(int j) { return kHighBits > 0 ? 0 : j * kLowBits % 8; }

  static LANNER_DEVICE __nv_bfloat162 less_middle() {
    return pair_of((0x8000 + (1 << (kLowBits + kHighBits - 1))) * kBothHalves);
  }

 private:
  static constexpr int kLowBits = planes_of(C).low_bits, kHighBits = planes_of(C).high_bits;

  // A magnitude under 128 is a subnormal bf16 as it stands.
  static LANNER_DEVICE uint32_t look_up_in_lanes(uint32_t word, int pair) {
    const int value = Traits<Format::IQ4_NL>::value(lane_id() % 16 ^ 8);
    const uint32_t entry = value < 0 ? 0x8000 - value : value;
    return __shfl_sync(kAllLanes, entry, word >> 4 * table4_nibble(pair, 0), 16) +
           __shfl_sync(kAllLanes, entry, word >> 4 * table4_nibble(pair, 1), 16) * 0x10000;
  }

  // A code of the other sign picks a magnitude's sign, which is zero.
  static LANNER_DEVICE uint32_t look_up_in_bytes(uint32_t word, int pair) {
    const uint32_t codes = word >> pair / 2 * 16;
    const uint32_t magnitudes = pick_bytes(0x26190d01, 0x71594535, codes) +
                                pick_bytes(0x4153687f, 0x0a162331, codes ^ 0x8888);
    const uint32_t signs = (pair % 2 ? word : word << 4) & 0x80808080;
    return pick_bytes(magnitudes, signs, 0x5240 + pair % 2 * 0x0101 + pair / 2 * 0x2020);
  }

  uint32_t low_[kLowBits], high_[kHighBits + 1];
};

// A lane has six bytes of five digits in base 3, each a fraction of 256, and a nibble for its last
// pair. Three planes hold four of the bytes, the other two, and the nibbles.
inline constexpr int kLastTritBytesAt = 128, kTritNibblesAt = 192;

LANNER_DEVICE void decode_trits(const uint8_t* bytes, uint32_t (&pairs)[16]) {
  const auto less_one = [](uint32_t digits) {
    return bits_of(__hsub2_rn(pair_of(mask_or(digits, 3 * kBothHalves, kBoth128)),
                              pair_of(kBoth128 + kBothHalves)));
  };
  const uint32_t four = reinterpret_cast<const uint32_t*>(bytes)[lane_id()];
  const uint32_t two = reinterpret_cast<const uint16_t*>(bytes + kLastTritBytesAt)[lane_id()];
  uint32_t fractions[3] = {four, four >> 8, pick_bytes(two, 0, 0x4140)};
#pragma unroll
  for (int j = 0; j < 15; ++j) {
    fractions[j / 5] = (fractions[j / 5] & 0xff * kBothHalves) * 3;
    pairs[j] = less_one(fractions[j / 5] >> 8);
  }
  const uint32_t nibble = bytes[kTritNibblesAt + lane_id() / 2] >> lane_id() % 2 * 4;
  pairs[15] = less_one(nibble | nibble << 14);
}

}  // namespace lanner::cuda
