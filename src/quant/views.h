#pragma once

#include <functional>
#include <vector>

#include "quant/weight.h"

// Lazy views of weights. Those that move whole rows keep the format; none reads anything until it
// is itself read.

namespace lanner {

Weight slice_rows(const Weight& source, int64_t first, int64_t rows);

// Row r is the source's row `source_row(r)`.
Weight gather_rows(const Weight& source, int64_t rows, std::function<int64_t(int64_t)> source_row);

// Parts of one width, one after another. If their formats differ, the result is f32.
Weight concat_rows(std::string name, std::vector<Weight> parts);

// The same values in the same order, in rows of `cols`, which is a whole number of blocks.
Weight reshape(const Weight& source, int64_t cols);

// Transposes each of the `matrices` that are stacked in an unquantized weight.
Weight transpose(const Weight& source, int64_t matrices = 1);

// `map` of each value, as f32.
Weight map_values(const Weight& source, std::function<float(float)> map);

}  // namespace lanner
