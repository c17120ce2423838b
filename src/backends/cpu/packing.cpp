#include "backends/cpu/packing.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/grid_table.h"
#include "base/sizes.h"

namespace lanner::cpu {
namespace {

// Bytes [narrow_begin, narrow_end) of a block are fields of `narrow_bytes`, and the rest of four.
struct Fields {
  int block_weights, block_bytes;
  int narrow_begin = 0, narrow_end = 0, narrow_bytes = 2;
};

// Floats count as blocks of one group.
Fields fields_of(Format format) {
  const int weights = std::max(info(format).block_weights, kGroupColumns);
  const auto bytes = static_cast<int>(bytes_for(format, weights));
  switch (format) {
    case Format::F32:
    case Format::BF16:
    case Format::IQ1_M:
    case Format::INT4:
    case Format::INT8: return {weights, bytes};
    case Format::F8_E4M3: return {weights, bytes, 0, bytes, 1};
    case Format::F16: return {weights, bytes, 0, bytes};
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
    case Format::IQ4_NL: return {weights, bytes, 0, 2};
    case Format::Q4_1:
    case Format::Q5_1:
    case Format::Q4_K:
    case Format::Q5_K:
    case Format::IQ4_XS: return {weights, bytes, 0, 4};
    case Format::Q2_K: return {weights, bytes, bytes - 4, bytes};
    case Format::Q3_K:
    case Format::TQ1_0:
    case Format::TQ2_0:
    case Format::Q6_K: return {weights, bytes, bytes - 2, bytes};
    case Format::MXFP4: return {weights, bytes, 0, 1, 1};
    case Format::NVFP4: return {weights, bytes, 0, 4, 1};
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

// Changes a row's blocks in place, for the formats that kernels do not read as they are stored.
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

PackedMatrix::PackedMatrix(const Weight& weight, int experts, const Kernels& kernels)
    : encoding_(weight.encoding()),
      lanes_(kernels.lanes * (has_integer_codes(weight.format) ? 1 : kernels.panel_strips)),
      panel_strips_(kernels.lanes * kernels.panel_strips / lanes_),
      experts_(experts),
      rows_(static_cast<int>(weight.rows / experts)),
      columns_(static_cast<int>(weight.cols)),
      expert_strips_(round_up(ceil_div(rows_, lanes_), panel_strips_)),
      planes_(encoding_.planes(round_up(columns_, kGroupColumns))),
      strip_bytes_(lanes_ * planes_.row_bytes) {}

template <class Move>
void PackedMatrix::for_each_run(Move move) const {
  const Fields fields = fields_of(format());
  const auto move_any = [&](int field_bytes, int64_t begin, int64_t end) {
    if (field_bytes == 4) return move.template operator()<4>(begin, end);
    field_bytes == 2 ? move.template operator()<2>(begin, end)
                     : move.template operator()<1>(begin, end);
  };
  const Planes planes = planes_;
  for (int64_t at = 0; at < planes.scales_at; at += fields.block_bytes) {
    move.template operator()<4>(at, at + fields.narrow_begin);
    move_any(fields.narrow_bytes, at + fields.narrow_begin, at + fields.narrow_end);
    move.template operator()<4>(at + fields.narrow_end, at + fields.block_bytes);
  }
  move_any(info(planes.scaling.type).block_bytes, planes.scales_at, planes.zeros_at);
  move_any(1, planes.zeros_at, planes.row_bytes);
}

void PackedMatrix::pack(const Weight& weight, int first, int end,
                        std::vector<std::byte>& scratch) const {
  const int64_t row_bytes = weight.row_bytes(), padded_bytes = strip_bytes_ / lanes_;
  while (first < end) {
    const int expert = first / expert_strips_, first_row = first % expert_strips_ * lanes_;
    const int strips = std::min(end, (expert + 1) * expert_strips_) - first;
    const int rows = std::clamp(rows_ - first_row, 0, strips * lanes_);
    scratch.resize(std::max<size_t>(scratch.size(), strips * strip_bytes_));
    std::byte* in = scratch.data();
    if (rows > 0) weight.read(int64_t{expert} * rows_ + first_row, {in, in + rows * row_bytes});
    for (int row = rows - 1; row >= 0 && padded_bytes != row_bytes; --row) {
      std::memmove(in + row * padded_bytes, in + row * row_bytes, row_bytes);
      std::memset(in + row * padded_bytes + row_bytes, 0, padded_bytes - row_bytes);
    }
    std::memset(in + rows * padded_bytes, 0, strips * strip_bytes_ - rows * padded_bytes);
    for (int row = 0; row < rows; ++row) {
      rearrange<false>(format(), std::span(in + row * padded_bytes, planes_.scales_at));
    }

    for (const int stop = first + strips; first < stop; ++first, in += strip_bytes_) {
      // Four rows at a time.
      for_each_run([=, lanes = lanes_, out = data_ + first * strip_bytes_]<int Bytes>(int64_t from,
                                                                                      int64_t to) {
        for (int lane = 0; lane < lanes && from < to; lane += 4) {
          const std::byte* four = in + lane * padded_bytes;
          for (int64_t at = from; at < to; at += Bytes) {
            std::byte* field = out + at * lanes + lane * Bytes;
#pragma GCC unroll 4
            for (int r = 0; r < 4; ++r)
              std::memcpy(field + r * Bytes, four + r * padded_bytes + at, Bytes);
          }
        }
      });
    }
  }
}

Strips PackedMatrix::strips(int expert, int first_strip) const {
  return {.format = format(),
          .data = data_ + (expert * expert_strips_ + first_strip) * strip_bytes_,
          .strip_bytes = strip_bytes_,
          .groups = ceil_div(columns_, kGroupColumns),
          .grid = grid_table(format()),
          .scales_at = planes_.scales_at * lanes_,
          .zeros_at = encoding_.scaling.has_zeros ? planes_.zeros_at * lanes_ : 0,
          .scale_type = encoding_.scaling.type,
          .groups_per_scale = encoding_.scaling.group / kGroupColumns};
}

void PackedMatrix::decode_row(int row, std::span<float> out) const {
  const std::byte* in = data_ + row / lanes_ * strip_bytes_;
  const int lane = row % lanes_;
  thread_local std::vector<std::byte> stored;
  stored.resize(planes_.row_bytes);
  for_each_run([&]<int Bytes>(int64_t from, int64_t to) {
    for (int64_t at = from; at < to; at += Bytes) {
      std::memcpy(&stored[at], in + at * lanes_ + lane * Bytes, Bytes);
    }
  });
  rearrange<true>(format(), std::span(stored).first(planes_.scales_at));
  decode(encoding_, columns_, stored, out);
}

}  // namespace lanner::cpu
