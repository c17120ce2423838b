#include "backends/cpu/packing.h"

#include <algorithm>
#include <cstring>

#include "base/sizes.h"

namespace lanner::cpu {
namespace {

constexpr int kMaxBlockBytes = 256;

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
    case Format::BF16: return {weights, bytes};
    case Format::F16: return {weights, bytes, 0, bytes};
    case Format::Q8_0:
    case Format::Q4_0:
    case Format::Q5_0:
    case Format::IQ4_NL: return {weights, bytes, 0, 2};
    case Format::Q4_1:
    case Format::Q5_1:
    case Format::Q4_K:
    case Format::Q5_K:
    case Format::IQ4_XS: return {weights, bytes, 0, 4};
    case Format::Q2_K: return {weights, bytes, bytes - 4, bytes};
    case Format::Q3_K:
    case Format::Q6_K: return {weights, bytes, bytes - 2, bytes};
    case Format::MXFP4: return {weights, bytes, 0, 1, 1};
    default: __builtin_unreachable();
  }
}

// Calls move.operator()<field bytes>(begin, end) for each run of like fields.
template <class Move>
void for_each_run(const Fields& fields, Move move) {
  move.template operator()<4>(0, fields.narrow_begin);
  if (fields.narrow_bytes == 2) {
    move.template operator()<2>(fields.narrow_begin, fields.narrow_end);
  } else {
    move.template operator()<1>(fields.narrow_begin, fields.narrow_end);
  }
  move.template operator()<4>(fields.narrow_end, fields.block_bytes);
}

// Interleaves one block of each of four rows, which are `row_bytes` apart.
void interleave(const Fields& fields, const std::byte* in, int64_t row_bytes, int lanes, int lane,
                std::byte* out) {
  for_each_run(fields, [=]<int Bytes>(int begin, int end) {
    for (int at = begin; at < end; at += Bytes) {
      std::byte* to = out + at * lanes + lane * Bytes;
#pragma GCC unroll 4
      for (int r = 0; r < 4; ++r) std::memcpy(to + r * Bytes, in + r * row_bytes + at, Bytes);
    }
  });
}

}  // namespace

PackedMatrix::PackedMatrix(const Weight& weight, int experts, const Kernels& kernels)
    : format_(weight.format),
      lanes_(kernels.lanes * (is_quantized(format_) ? 1 : kernels.panel_strips)),
      panel_strips_(kernels.lanes * kernels.panel_strips / lanes_),
      experts_(experts),
      rows_(static_cast<int>(weight.rows / experts)),
      columns_(static_cast<int>(weight.cols)),
      expert_strips_(round_up(ceil_div(rows_, lanes_), panel_strips_)),
      strip_bytes_(lanes_ * bytes_for(format_, round_up(columns_, kGroupColumns))) {}

void PackedMatrix::pack(const Weight& weight, int first, int end,
                        std::vector<std::byte>& scratch) const {
  const Fields fields = fields_of(format_);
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

    for (const int stop = first + strips; first < stop; ++first, in += strip_bytes_) {
      for (int64_t at = 0; at < padded_bytes; at += fields.block_bytes) {
        for (int lane = 0; lane < lanes_; lane += 4) {
          interleave(fields, in + lane * padded_bytes + at, padded_bytes, lanes_, lane,
                     data_ + first * strip_bytes_ + at * lanes_);
        }
      }
    }
  }
}

Strips PackedMatrix::strips(int expert, int first_strip) const {
  return {format_, data_ + (expert * expert_strips_ + first_strip) * strip_bytes_, strip_bytes_,
          ceil_div(columns_, kGroupColumns)};
}

void PackedMatrix::decode_row(int row, std::span<float> out) const {
  const Fields fields = fields_of(format_);
  const std::byte* in = data_ + row / lanes_ * strip_bytes_;
  const int lane = row % lanes_;
  std::byte block[kMaxBlockBytes];
  for (; !out.empty(); in += fields.block_bytes * lanes_) {
    for_each_run(fields, [&]<int Bytes>(int begin, int end) {
      for (int at = begin; at < end; at += Bytes) {
        std::memcpy(block + at, in + at * lanes_ + lane * Bytes, Bytes);
      }
    });
    const auto count = std::min<int64_t>(fields.block_weights, std::ssize(out));
    decode(format_, {block, block + bytes_for(format_, count)}, out.first(count));
    out = out.subspan(count);
  }
}

}  // namespace lanner::cpu
