#pragma once

#include <span>

#include "backends/cpu/kernels.h"
#include "quant/weight.h"

namespace lanner::cpu {

// A weight with its bytes permuted so that a vector's lanes are rows. A strip is as many rows as
// there are lanes, or for floats, a whole panel. Each GGUF block is cut into fields, which are its
// 16- or 8-bit scales and otherwise four bytes each, and a strip holds each field of all its rows
// side by side, and after them likewise any scales and zeros. Zeros pad a row to whole groups, and
// each expert to whole panels.
class PackedMatrix {
 public:
  PackedMatrix(const Weight& weight, int experts, const Kernels& kernels);

  Format format() const { return encoding_.format; }
  int rows() const { return rows_; }  // of one expert
  int columns() const { return columns_; }
  int64_t row_bytes() const { return strip_bytes_ / lanes_; }
  int strip_rows() const { return lanes_; }
  int panel_strips() const { return panel_strips_; }
  int64_t strip_bytes() const { return strip_bytes_; }
  int strip_count() const { return experts_ * expert_strips_; }
  int64_t bytes() const { return strip_count() * strip_bytes_; }

  // `data` is bytes() of zeros.
  void place(std::byte* data) { data_ = data; }
  // Reads strips [first, end) from the weight. Threads may pack different strips at once.
  void pack(const Weight& weight, int first, int end, std::vector<std::byte>& scratch) const;

  Strips strips(int expert, int first_strip) const;
  // For an embedding that shares the head's weight.
  void decode_row(int row, std::span<float> out) const;

 private:
  // Calls move.operator()<field bytes>(begin, end) for each run of like fields in a row.
  template <class Move>
  void for_each_run(Move move) const;

  Encoding encoding_;
  int lanes_, panel_strips_, experts_, rows_, columns_;
  int expert_strips_;
  Planes planes_;  // of a padded row
  int64_t strip_bytes_;
  std::byte* data_ = nullptr;
};

}  // namespace lanner::cpu
