#include "backends/cpu/packing.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/grid_table.h"
#include "base/sizes.h"

namespace lanner::cpu {

static_assert(kGroupColumns == kStripColumns);

PackedMatrix::PackedMatrix(const Weight& weight, int experts, const Kernels& kernels)
    : encoding_(weight.encoding()),
      lanes_(kernels.lanes * (has_integer_codes(weight.format) ? 1 : kernels.panel_strips)),
      panel_strips_(kernels.lanes * kernels.panel_strips / lanes_),
      experts_(experts),
      rows_(static_cast<int>(weight.rows / experts)),
      columns_(static_cast<int>(weight.cols)),
      expert_strips_(round_up(ceil_div(rows_, lanes_), panel_strips_)),
      layout_(encoding_, columns_),
      strip_bytes_(lanes_ * layout_.planes.row_bytes) {}

template <class Move>
void PackedMatrix::for_each_run(Move move) const {
  const BlockFields fields = layout_.fields;
  const auto move_any = [&](int field_bytes, int64_t begin, int64_t end) {
    if (field_bytes == 4) return move.template operator()<4>(begin, end);
    field_bytes == 2 ? move.template operator()<2>(begin, end)
                     : move.template operator()<1>(begin, end);
  };
  const Planes planes = layout_.planes;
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
      rearrange_for_strips(format(), std::span(in + row * padded_bytes, layout_.planes.scales_at));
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
          .scales_at = layout_.planes.scales_at * lanes_,
          .zeros_at = encoding_.scaling.has_zeros ? layout_.planes.zeros_at * lanes_ : 0,
          .scale_type = encoding_.scaling.type,
          .groups_per_scale = encoding_.scaling.group / kGroupColumns};
}

void PackedMatrix::decode_row(int row, std::span<float> out) const {
  const std::byte* in = data_ + row / lanes_ * strip_bytes_;
  const int lane = row % lanes_;
  thread_local std::vector<std::byte> stored;
  stored.resize(layout_.planes.row_bytes);
  for_each_run([&]<int Bytes>(int64_t from, int64_t to) {
    for (int64_t at = from; at < to; at += Bytes) {
      std::memcpy(&stored[at], in + at * lanes_ + lane * Bytes, Bytes);
    }
  });
  rearrange_from_strips(format(), std::span(stored).first(layout_.planes.scales_at));
  decode(encoding_, columns_, stored, out);
}

}  // namespace lanner::cpu
