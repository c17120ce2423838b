#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "quant/encoding.h"

namespace lanner {

// Entry c is the input that stored column c multiplies. Null if that is input c.
using ColumnOrder = std::shared_ptr<const std::vector<int32_t>>;

bool same_order(const ColumnOrder& a, const ColumnOrder& b);

struct WeightChange;
using WeightChanges = std::vector<std::shared_ptr<const WeightChange>>;

// A lazy matrix of [rows, cols] weights: nothing is read until a backend asks. A vector is one row,
// and a stack of experts is their rows one after another. Copies are cheap and keep the source
// alive.
struct Weight {
  std::string name;  // for messages
  Format format = Format::F32;
  Scaling scaling;
  int64_t rows = 0, cols = 0;

  // Copies whole rows, from row `first`, into `out`. Any number of threads may call it at once. It
  // throws if the weight's file has changed since it was opened.
  std::function<void(int64_t first, std::span<std::byte> out)> read;

  // Whether memory or a file holds the rows as they are, so that `read` has nothing to work out.
  bool is_stored = false;

  // For a checkpoint whose groups are scattered over the inputs: `read` gives the columns sorted by
  // group. A program's weights have no order, since its builder reorders their inputs.
  ColumnOrder order;

  // What adapters add to it, in their order, until a model is built. `read` does not see them.
  WeightChanges changes;

  Encoding encoding() const { return {format, scaling}; }
  int64_t row_bytes() const { return encoding().row_bytes(cols); }
  int64_t bytes() const { return rows * row_bytes(); }

  // Whole rows, in the order of the inputs.
  void decode_rows(int64_t first, std::span<float> out) const;
  std::vector<float> floats() const;
};

Weight owned_weight(std::string name, Encoding encoding, int64_t cols,
                    std::vector<std::byte> bytes);
Weight owned_weight(std::string name, int64_t cols, std::span<const float> values);

}  // namespace lanner
