#pragma once

#include <functional>
#include <vector>

#include "quant/weight.h"

// Lazy views of weights. Those that move whole rows keep the encoding; none reads anything until it
// is itself read. A shape that does not suit a view is an Error.

namespace lanner {

Weight slice_rows(const Weight& source, int64_t first, int64_t rows);

// `first` and `cols` are whole numbers of blocks.
Weight slice_cols(const Weight& source, int64_t first, int64_t cols);

// Row r is the source's row `source_row(r)`.
Weight gather_rows(const Weight& source, int64_t rows, std::function<int64_t(int64_t)> source_row);

// Outputs that are ordered [outer, a, b, inner] become [outer, b, a, inner]. The outputs of a
// matrix are its rows, and those of a bias lie along its one row.
Weight swap_output_axes(const Weight& weight, int64_t a, int64_t b, int64_t inner);

// Columns that are ordered [a, b, inner] become [b, a, inner]. If that cuts blocks, the result is
// f32.
Weight swap_input_axes(const Weight& weight, int64_t a, int64_t b, int64_t inner);

// For INT4 and INT8: code c becomes the source's code order[c], and the scales stay as they are.
// The result has that order.
Weight sort_cols(const Weight& source, std::vector<int32_t> order);

// Parts of one width, one after another. If their encodings or orders differ, the result is f32.
Weight concat_rows(std::string name, std::vector<Weight> parts);

// The same values in the same order, in rows of `cols`, which is a whole number of blocks. A scaled
// format becomes f32 if its width changes.
Weight reshape(const Weight& source, int64_t cols);

// Transposes each of the `matrices` that are stacked in an unquantized weight. A matrix is held in
// memory from the first read of one of its rows until as many as it has were read.
Weight transpose(const Weight& source, int64_t matrices = 1);

// `map` of each value, as f32.
Weight map_values(const Weight& source, std::function<float(float)> map);

}  // namespace lanner
