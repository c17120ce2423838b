#include "quant/encode.h"

#include <cstring>

#include "base/error.h"
#include "quant/e4m3.h"
#include "quant/scale_search.h"

namespace lanner {
namespace {

using namespace scale_search;

constexpr int kSuperBlock = 256;

uint16_t to_half(float value) {
  return float_to_f16(std::clamp(value, -kLargestEncodable, kLargestEncodable));
}

float as_half(float value) { return f16_to_float(to_half(value)); }

void put_half(float value, uint8_t* bytes) {
  const uint16_t bits = to_half(value);
  std::memcpy(bytes, &bits, sizeof bits);
}

// Packs `Bits` bits of each code, from bit `Shift` up. Every `Width` bytes take 8 / Bits runs of
// `Width` codes, the first run in the lowest bits. Most of GGUF's layouts are of this kind.
template <int Bits, int Width, int Shift = 0>
void pack(const uint8_t* __restrict codes, int count, uint8_t* __restrict bytes) {
  constexpr int kRuns = 8 / Bits;
  for (; count > 0; count -= kRuns * Width, codes += kRuns * Width, bytes += Width) {
    for (int i = 0; i < Width; ++i) {
      uint8_t byte = 0;
      for (int run = 0; run < kRuns; ++run) {
        byte |= (codes[run * Width + i] >> Shift & ((1 << Bits) - 1)) << run * Bits;
      }
      bytes[i] = byte;
    }
  }
}

// Formats whose block is one group, with its scale in f16.
template <Format F>
void encode_small_blocks(const Input& input, uint8_t* block) {
  const Groups<F> groups(input);
  Fit fit = groups.search();
  for (float& scale : fit.scale) scale = as_half(scale);
  for (float& offset : fit.offset) offset = as_half(offset);
  const auto all_codes = groups.codes(fit);
  for (size_t b = 0; b < input.values.size() / 32; ++b, block += info(F).block_bytes) {
    const uint8_t* codes = &all_codes[b * 32];
    put_half(fit.scale[b], block);
    if constexpr (Traits<F>::kHasOffset) put_half(-fit.offset[b], block + 2);
    if constexpr (F == Format::Q8_0) {
      for (int i = 0; i < 32; ++i) block[2 + i] = codes[i] ^ 128;
    } else {
      uint8_t* nibbles = block + info(F).block_bytes - 16;
      pack<4, 16>(codes, 32, nibbles);
      if constexpr (Traits<F>::kBits == 5) pack<1, 1, 4>(codes, 32, nibbles - 4);
    }
  }
}

// In the other formats, a group's scale is a small integer times its block's, and likewise its
// offset.
template <Format F>
class SuperBlocks {
 public:
  explicit SuperBlocks(const Input& input) : groups_(input) {
    const Fit ideal = groups_.search();
    for (int first = 0; first < kLanes; first += kGroups) {
      set_unit(ideal.scale, first, unit_.scale);
      if constexpr (kHasOffset) set_unit(ideal.offset, first, unit_.offset);
    }
    // The nearest multiples are not always the best, as the weights then round differently.
    BestFit best;
    constexpr float kSteps[] = {0, -1, 1};
    for (int i = 0; i < (kHasOffset ? 9 : 3); ++i)
      try_multiples(ideal, kSteps[i % 3], kSteps[i / 3], best);
    multiples_ = best.fit();
    codes_ = groups_.codes(times_unit(multiples_));
  }

  void write(int index, uint8_t* block) const {
    const int first = index * kGroups;
    const uint8_t* codes = &codes_[index * kSuperBlock];
    uint8_t scales[kGroups], offsets[kGroups];
    for (int g = 0; g < kGroups; ++g) {
      scales[g] = static_cast<int>(multiples_.scale[first + g]) + (F == Format::IQ4_XS ? 32 : 0);
      offsets[g] = static_cast<int>(multiples_.offset[first + g]);
    }
    if constexpr (F == Format::Q6_K) {
      pack<4, 64>(codes, kSuperBlock, block);
      pack<2, 32, 4>(codes, kSuperBlock, block + 128);
      std::memcpy(block + 192, scales, kGroups);
      put_half(unit_.scale[first], block + 208);
    } else if constexpr (F == Format::IQ4_XS) {
      put_half(unit_.scale[first], block);
      pack<2, 1, 4>(scales, kGroups, block + 2);
      pack<4, 1>(scales, kGroups, block + 4);
      pack<4, 16>(codes, kSuperBlock, block + 8);
    } else {
      put_half(unit_.scale[first], block);
      put_half(unit_.offset[first], block + 2);
      for (int g = 0; g < 4; ++g) {
        block[4 + g] = scales[g] | scales[g + 4] >> 4 << 6;
        block[8 + g] = offsets[g] | offsets[g + 4] >> 4 << 6;
        block[12 + g] = (scales[g + 4] & 15) | offsets[g + 4] << 4;
      }
      if constexpr (F == Format::Q5_K) pack<1, 32, 4>(codes, kSuperBlock, block + 16);
      pack<4, 32>(codes, kSuperBlock, block + info(F).block_bytes - 128);
    }
  }

 private:
  static constexpr int kGroups = kSuperBlock / Traits<F>::kGroup;
  static constexpr bool kHasOffset = Traits<F>::kHasOffset;
  static constexpr float kLeast = kHasOffset ? 0 : F == Format::Q6_K ? -128 : -32;
  static constexpr float kMost = kHasOffset ? 63 : -kLeast - 1;

  // The block's largest takes the multiple that is farthest from zero.
  static void set_unit(const Lanes& ideal, int first, Lanes& unit) {
    float extreme = 0;
    for (int l = first; l < first + kGroups; ++l) {
      if ((kHasOffset ? ideal[l] : std::abs(ideal[l])) > std::abs(extreme)) extreme = ideal[l];
    }
    // A small unit is subnormal in f16, and rounding it down would put the largest out of reach.
    const float exact = extreme / (kHasOffset ? kMost : kLeast);
    const float stored = as_half(exact + (exact == 0 ? 0 : std::copysign(0x1p-25F, exact)));
    std::fill_n(unit.begin() + first, kGroups, stored);
  }

  Fit times_unit(Fit multiples) const {
    for (int l = 0; l < kLanes; ++l) {
      multiples.scale[l] *= unit_.scale[l];
      multiples.offset[l] *= unit_.offset[l];
    }
    return multiples;
  }

  void try_multiples(const Fit& ideal, float scale_step, float offset_step, BestFit& best) const {
    Fit multiples;
#pragma GCC unroll 1
    for (int l = 0; l < kLanes; ++l) {
      multiples.scale[l] =
          round_within(ideal.scale[l] * inverse(unit_.scale[l]) + scale_step, kLeast, kMost);
      // The offset follows the scale, so that the middle level stays where it was.
      const float drift =
          (multiples.scale[l] * unit_.scale[l] - ideal.scale[l]) * Levels<F>::most() / 2;
      multiples.offset[l] = round_within(
          (ideal.offset[l] + drift) * inverse(unit_.offset[l]) + offset_step, 0, kMost);
    }
    best.offer(multiples, groups_.loss(times_unit(multiples)));
  }

  Groups<F> groups_;
  Fit unit_, multiples_;
  Groups<F>::Codes codes_;
};

template <Format F>
void encode_as(const Input& input, uint8_t* bytes) {
  constexpr size_t kPiece = kLanes * Traits<F>::kGroup;
  for (size_t first = 0; first < input.values.size(); first += kPiece) {
    const Input piece = input.part(first, kPiece);
    if constexpr (info(F).block_weights == kSuperBlock) {
      const SuperBlocks<F> blocks(piece);
      for (int b = 0; b < std::ssize(piece.values) / kSuperBlock; ++b)
        blocks.write(b, bytes + b * info(F).block_bytes);
    } else {
      encode_small_blocks<F>(piece, bytes);
    }
    bytes += bytes_for(F, std::ssize(piece.values));
  }
}

template <uint16_t (*Narrow)(float)>
void encode_halves(std::span<const float> values, uint8_t* bytes) {
  for (size_t i = 0; i < values.size(); ++i) {
    const uint16_t bits = Narrow(values[i]);
    std::memcpy(bytes + i * sizeof bits, &bits, sizeof bits);
  }
}

void encode_portably(Format format, const Input& input, uint8_t* bytes) {
  const std::span<const float> values = input.values;
  switch (format) {
    case Format::F32: std::memcpy(bytes, values.data(), values.size_bytes()); return;
    case Format::F16: return encode_halves<float_to_f16>(values, bytes);
    case Format::BF16: return encode_halves<float_to_bf16>(values, bytes);
    case Format::Q8_0: return encode_as<Format::Q8_0>(input, bytes);
    case Format::Q4_0: return encode_as<Format::Q4_0>(input, bytes);
    case Format::Q5_0: return encode_as<Format::Q5_0>(input, bytes);
    case Format::Q5_1: return encode_as<Format::Q5_1>(input, bytes);
    case Format::Q4_K: return encode_as<Format::Q4_K>(input, bytes);
    case Format::Q5_K: return encode_as<Format::Q5_K>(input, bytes);
    case Format::Q6_K: return encode_as<Format::Q6_K>(input, bytes);
    case Format::IQ4_NL: return encode_as<Format::IQ4_NL>(input, bytes);
    case Format::IQ4_XS: return encode_as<Format::IQ4_XS>(input, bytes);
    default: fail("lanner reads {} but cannot write it", info(format).name);
  }
}

uint32_t largest_bits(std::span<const float> values) {
  int32_t largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<int32_t>(value) & INT32_MAX);
  }
  return largest;
}

void encode_fp8_row(std::span<const float> values, uint8_t* __restrict bytes) {
  const float scale =
      std::max(std::bit_cast<float>(largest_bits(values)) / kLargestE4m3, 0x1p-100F);
  for (size_t i = 0; i < values.size(); ++i) bytes[i] = float_to_e4m3(values[i] / scale);
  std::memcpy(bytes + values.size(), &scale, sizeof scale);
}

#ifdef __x86_64__
// The same code, inlined whole and so compiled again with wider vectors.
template <class Work>
[[gnu::target("avx2"), gnu::flatten]] auto run_with_avx2(const Work& work) {
  return work();
}
#endif

template <class Work>
auto with_widest_vectors(const Work& work) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return run_with_avx2(work);
#endif
  return work();
}

}  // namespace

void encode(Format format, std::span<const float> values, std::span<std::byte> blocks,
            std::span<const float> emphasis) {
  auto* bytes = reinterpret_cast<uint8_t*>(blocks.data());
  with_widest_vectors([&] { encode_portably(format, {values, emphasis}, bytes); });
}

void encode_fp8_rows(std::span<const float> values, int64_t cols, std::span<std::byte> rows) {
  auto* row = reinterpret_cast<uint8_t*>(rows.data());
  for (; !values.empty(); values = values.subspan(cols), row += cols + sizeof(float)) {
    with_widest_vectors([&] { encode_fp8_row(values.first(cols), row); });
  }
}

float largest_magnitude(std::span<const float> values) {
  return std::bit_cast<float>(with_widest_vectors([&] { return largest_bits(values); }));
}

}  // namespace lanner
