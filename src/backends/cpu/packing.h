#pragma once

#include <span>

#include "backends/cpu/kernels.h"
#include "quant/strips.h"
#include "quant/weight.h"

namespace lanner::cpu {

// A weight in the strips of quant/strips.h, so that a vector's lanes are rows. For floats a strip
// is a whole panel. Zeros pad each expert to whole panels.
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
  HostMatrix within(std::span<const std::byte> allocation) const {
    return {allocation, data_, lanes_, expert_strips_ * lanes_};
  }
  // For an embedding that shares the head's weight.
  void decode_row(int row, std::span<float> out) const;

 private:
  // Calls move.operator()<field bytes>(begin, end) for each run of like fields in a row.
  template <class Move>
  void for_each_run(Move move) const;

  Encoding encoding_;
  int lanes_, panel_strips_, experts_, rows_, columns_;
  int expert_strips_;
  StripLayout layout_;
  int64_t strip_bytes_;
  std::byte* data_ = nullptr;
};

}  // namespace lanner::cpu
