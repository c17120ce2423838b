#pragma once

#include <memory>
#include <string>
#include <vector>

#include "quant/weight.h"

namespace lanner {

// What one adapter adds to a matrix: up x down, both of floats and in the order of the inputs.
// The views that move whole rows carry it along, as does swap_input_axes. The others drop it.
struct WeightChange {
  int adapter;
  std::shared_ptr<const Weight> down;  // [rank, inputs]; views of the matrix's rows share it
  Weight up;                           // [outputs, rank], times the adapter's scale
  std::vector<std::string> modules;    // that it comes from, as the adapter's file names them
};

// The changes of `source`, for a view of it that `view` makes of any matrix.
WeightChanges with_rows_viewed(const Weight& source,
                               const std::function<Weight(const Weight&)>& view);
WeightChanges with_cols_viewed(const Weight& source,
                               const std::function<Weight(const Weight&)>& view);

// Column c of each becomes its column order[c].
WeightChanges with_cols_sorted(const Weight& source, const ColumnOrder& order);

// For the parts' rows, one after another. An adapter's ranks add up, unless the parts share them.
WeightChanges concat_changes(const std::vector<Weight>& parts);

}  // namespace lanner
