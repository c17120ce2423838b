#pragma once

#include "backends/cpu/kernels/strip_formats.h"

// The formats whose rows end in planes of scales and zeros; see quant/encoding.h.

namespace lanner::cpu::LANNER_ISA {

// Of one vector of rows.
LANNER_INLINE Floats load_scales(Format type, const std::byte* from) {
  if (type == Format::F16) return load_f16(from);
  return type == Format::F32 ? load(from) : as<Floats>(load_uint16(from) << 16);
}

// Follows a strip's blocks with their scales and zeros.
template <Format F>
class ScaledBlock : public Block {
 public:
  Floats scale{};
  Ints zero = splat(F == Format::INT4 ? 8 : 128);
  Ints zero_factor = dot_factor(zero);

  // The first block will be the one that begins with group `first` of the inputs.
  LANNER_INLINE ScaledBlock(const Strips& panel, const std::byte* strip, int first)
      : panel_(panel), skipped_(first % panel.groups_per_scale) {
    const int index = first / panel.groups_per_scale;
    scales_ = strip + panel.scales_at + index * scale_bytes();
    zeros_ = panel.zeros_at > 0 ? strip + panel.zeros_at + index * kLanes : nullptr;
  }

  LANNER_INLINE void move_to(const std::byte* block) {
    data = block;
    if (--left_ > 0) return;
    left_ = panel_.groups_per_scale - skipped_;
    skipped_ = 0;
    scale = load_scales(panel_.scale_type, scales_);
    scales_ = after(scales_, scale_bytes());
    if (!zeros_) return;
    zero = load_int8(zeros_) & 255;
    zero_factor = dot_factor(zero);
    zeros_ = after(zeros_, kLanes);
  }

 private:
  LANNER_INLINE int scale_bytes() const {
    return panel_.scale_type == Format::F32 ? 4 * kLanes : 2 * kLanes;
  }

  // The stream of blocks leaps over the planes, and so leaves these two places unfetched.
  LANNER_INLINE const std::byte* after(const std::byte* entry, int bytes) const {
    __builtin_prefetch(entry + kStreamAheadBytes);
    __builtin_prefetch(entry + panel_.strip_bytes);
    return entry + bytes;
  }

  const Strips& panel_;
  const std::byte *scales_, *zeros_;
  int left_ = 0, skipped_;
};

// Zeros are at most 16, so moving them there makes Q5_0's codes. A stream of few rows instead
// starts its sums from the zero, and takes the nibbles as they are.
template <>
struct StripFormat<Format::INT4> : Coded<Format::INT4, 16, 16> {
  using Own = ScaledBlock<Format::INT4>;
  LANNER_INLINE static Words codes(const Own& block, int i) {
    return block.quad_of<4>(0, i) + as<Words>(16 - block.zero) * 0x01010101;
  }
  LANNER_INLINE static Floats scale(const Own& block, int) { return block.scale; }
};

template <>
struct StripFormat<Format::INT8> {
  using Own = ScaledBlock<Format::INT8>;
  using Codes = CodeKind<32, kWideZero, true, kWideDotDiffers>;
  LANNER_INLINE static Words codes(Block block, int i) {
    return block.word(i) ^ (128 - kWideZero) * 0x01010101U;
  }
  LANNER_INLINE static Floats scale(const Own& block, int) { return block.scale; }
  LANNER_INLINE static Floats offset(const Own& block, int) {
    return block.scale * to_floats(block.zero - 128);
  }
};

template <>
struct StripFormat<Format::NVFP4> : Coded<Format::NVFP4, 16, 12> {
  LANNER_INLINE static Words codes(Block block, int i) {
    return through_table<Format::NVFP4, 16>(block.bits(4 + i / 16 * 8 + i % 8, i % 16 / 8 * 4, 4));
  }
  LANNER_INLINE static Floats scale(const ScaledBlock<Format::NVFP4>& block, int g) {
    return load_e4m3(block.field(g)) * (block.scale * (kE4m3Factor / 2));
  }
};

}  // namespace lanner::cpu::LANNER_ISA
