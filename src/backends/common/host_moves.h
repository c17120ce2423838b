#pragma once

#include <optional>
#include <span>

#include "backends/common/host_executor.h"
#include "backends/common/kept_rows.h"

// The ops that only move floats, for the devices that compute in host memory.

namespace lanner {

// What Keep has stored. A place takes memory when it is first written.
class HostKeptRows {
 public:
  explicit HostKeptRows(const KeptLayout& layout) : layout_(layout) {}

  const KeptLayout& layout() const { return layout_; }
  void allocate(std::span<const int> pages);

  // Each does the op for one row. `in` is that row of its operand, and `before` the step's row
  // before it, or null if the op has no operand.
  void keep(const Step& step, const RowInfo& row, const float* in) const;
  void recall(const Recall& op, const Step& step, const RowInfo& row, const float* before,
              float* out) const;

  // The row that goes with a page, which is empty if none does.
  std::span<std::byte> row_of_page(int group, int32_t page) const {
    float* const row = at(layout_.place_of_page(group, page));
    return std::as_writable_bytes(std::span(row, row ? layout_.width() : 0));
  }

 private:
  float* at(int32_t place) const;

  KeptLayout layout_;
  std::optional<HostMemory> memory_;
};

// One row of a PickColumns.
void pick_columns(const float* in, std::span<const float> columns, float* out);

}  // namespace lanner
