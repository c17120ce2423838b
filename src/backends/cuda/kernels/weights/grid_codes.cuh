#pragma once

#include "backends/cuda/kernels/weights/codes.cuh"

// Decodes a chunk of an IQ format. Pair j of four neighbouring lanes is one run of eight weights,
// which one entry of the grid gives, or two. So each of the four lanes looks up a quarter of the
// entries, and they then trade bytes.

namespace lanner::cuda {

// Which run's entry byte k of a lane's index word `word` is for, in chunks with so many words.
constexpr int run_of_index(int index_words, int lane, int word, int k) {
  return index_words == 1 ? 4 * k + lane % 4 : 4 * k + 2 * word + lane % 2;
}

// In a lane's word of signs.
constexpr int sign_bit(int j, int half) { return (j % 2 * 2 + half) * 8 + 7 - j / 2; }

// A run of IQ2_XS or IQ2_XXS has an even number of signs, which leaves room for one more bit: it
// flips the last sign. Four lanes' 16 such bits lie in bytes 1 and 3, as four nibbles. They are the
// ninth bits of each lane's indices, or the scales.
constexpr int hidden_nibble_at(int nibble) { return 8 + nibble % 2 * 4 + nibble / 2 * 16; }

// For each 16 columns, a nibble for each of a lane's weights that names its magnitude.
struct GridRuns {
  uint32_t nibbles[4];
  uint32_t signs = 0, hidden = 0;
};

// Each of a byte's four high bits stays in its place, in a byte of its own.
LANNER_DEVICE uint32_t spread_bits(uint32_t byte_four_times) {
  return byte_four_times & 0x80402010;
}

// A table from grid_table(), in any memory.
struct AnyGrid {
  const uint32_t* table;

  LANNER_DEVICE explicit AnyGrid(const uint32_t* words) : table(words) {}
  LANNER_DEVICE uint2 magnitudes() const { return *reinterpret_cast<const uint2*>(table); }
  static constexpr uint32_t first_entry() { return 4 * kGridHeaderWords; }
  LANNER_DEVICE uint32_t entry(uint32_t at) const {
    return *reinterpret_cast<const uint32_t*>(reinterpret_cast<const uint8_t*>(table) + at);
  }
};

// One in shared memory, for a loop that counts its instructions.
class SharedGrid {
 public:
  // threadIdx.y is 0. Values that it knew to be the same in all lanes, the compiler would keep in
  // uniform registers and copy out for each use.
  LANNER_DEVICE explicit SharedGrid(const uint32_t* table)
      : magnitudes_(reinterpret_cast<const uint2*>(table)[threadIdx.y]),
        first_entry_(shared_address(table + kGridHeaderWords + threadIdx.y)) {}
  LANNER_DEVICE uint2 magnitudes() const { return magnitudes_; }
  LANNER_DEVICE uint32_t first_entry() const { return first_entry_; }
  LANNER_DEVICE uint32_t entry(uint32_t at) const {
    uint32_t word;
    asm("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(at));
    return word;
  }

 private:
  uint2 magnitudes_;
  uint32_t first_entry_;
};

template <Codes C, class Table>
LANNER_DEVICE GridRuns look_up_runs(const uint8_t* bytes, const Table& table) {
  constexpr GridPlanes kPlanes = grid_planes_of(C);
  constexpr int kWords = kPlanes.index_words;
  constexpr int kSignsAt = kPlanes.signs_at(), kNibblesAt = kPlanes.nibbles_at();
  const int lane = lane_id();
  GridRuns runs;
  uint32_t low[kWords], high[4] = {};  // bit 4 + k of a plane's byte k is for index k
  load_words<kWords, 32>(low, bytes, lane);
  if constexpr (kPlanes.has_signs) load_words<1, 32>(&runs.signs, bytes + kSignsAt, lane);
  if constexpr (C == Codes::Iq2Xs || C == Codes::Iq2Xxs) {
    uint32_t all[4];
    load_words<4, 8>(all, bytes + kSignsAt, lane / 4);
    const uint32_t odd = all[0] ^ all[1] ^ all[2] ^ all[3];
    runs.hidden = odd ^ odd << 8;
    runs.signs ^= runs.hidden & (lane % 4 == 3 ? 0xff00ff00 : 0);
    const uint32_t own = pick_bytes(runs.hidden, 0, lane % 4 < 2 ? 0x1111 : 0x3333);
    high[0] = spread_bits(own << (lane % 2 ? 0 : 4));
  }
#pragma unroll
  for (int plane = 0; plane + 1 < kPlanes.nibble_planes; plane += 2) {
    const uint32_t byte = bytes[kNibblesAt + 16 * plane + lane];
    high[plane] = spread_bits(byte * 0x01010101 << 4);
    high[plane + 1] = spread_bits(byte * 0x01010101);
  }
  if constexpr (C == Codes::Iq1S) {  // a group's delta is the highest bit of its scale's nibble
    high[2] = spread_bits((bytes[kNibblesAt + 32 + lane / 2] >> lane % 2 * 4 & 15U) * 0x10101010);
    const uint32_t scales = reinterpret_cast<const uint16_t*>(bytes + code_bytes(C))[lane / 4];
    high[3] = spread_bits(pick_bytes(scales << (lane % 2 ? 0 : 4), 0, 0x9988));
  }
  constexpr int kHighBits = C == Codes::Iq2Xs  ? 1
                            : C == Codes::Iq1S ? 4
                                               : kPlanes.nibble_planes / kWords;

#pragma unroll
  for (int k = 0; k < 4; ++k) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      // A dot product of bytes picks, shifts and adds in one instruction.
      uint32_t offset = __dp4a(low[i], 4U << 8 * k, table.first_entry());
#pragma unroll
      for (int bit = 0; bit < kHighBits; ++bit) {
        const uint32_t weight = 64U >> k << 8 * k;
        offset = bit == 0 ? __dp4a(high[i], weight, offset)
                          : offset + (__dp4a(high[bit], weight, 0U) << bit);
      }
      word += table.entry(offset) << 16 * i;
    }
    word = pick_bytes(word, __shfl_xor_sync(kAllLanes, word, 1), lane % 2 ? 0x3715 : 0x6240);
    if (kWords == 1) {
      word = pick_bytes(word, __shfl_xor_sync(kAllLanes, word, 2), lane % 4 < 2 ? 0x5410 : 0x3276);
    }
    runs.nibbles[k] = word;
  }
  return runs;
}

// The magnitudes come out tiny, as subnormals. Returns the hidden bits.
template <class Table>
LANNER_DEVICE uint32_t decode_grid(Codes codes, const uint8_t* bytes, const Table& table,
                                   uint32_t (&pairs)[16]) {
  GridRuns runs;
  switch (codes) {
    case Codes::Iq1S: runs = look_up_runs<Codes::Iq1S>(bytes, table); break;
    case Codes::Iq1M: runs = look_up_runs<Codes::Iq1M>(bytes, table); break;
    case Codes::Iq2Xxs: runs = look_up_runs<Codes::Iq2Xxs>(bytes, table); break;
    case Codes::Iq2Xs: runs = look_up_runs<Codes::Iq2Xs>(bytes, table); break;
    case Codes::Iq2S: runs = look_up_runs<Codes::Iq2S>(bytes, table); break;
    case Codes::Iq3Xxs: runs = look_up_runs<Codes::Iq3Xxs>(bytes, table); break;
    default: runs = look_up_runs<Codes::Iq3S>(bytes, table); break;
  }
  const uint2 magnitudes = table.magnitudes();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t four = pick_bytes(magnitudes.x, magnitudes.y, runs.nibbles[i / 2] >> i % 2 * 16);
    const uint32_t signs = runs.signs << i & 0x80808080;
    pairs[2 * i] = pick_bytes(four, signs, 0x5140);
    pairs[2 * i + 1] = pick_bytes(four, signs, 0x7362);
  }
  if (codes <= Codes::Iq1M) {
#pragma unroll
    for (uint32_t& pair : pairs) {
      pair = bits_of(__hsub2_rn(pair_of(pair), pair_of(kIq1Bias * kBothHalves)));
    }
  }
  return runs.hidden;
}

}  // namespace lanner::cuda
