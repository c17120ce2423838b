#include "backends/cuda/kernels/weights/layout.h"

#include <algorithm>
#include <cstring>

#include "quant/grids.h"

namespace lanner::cuda {

std::vector<uint32_t> grid_table(Format format) {
  const std::span<const int8_t> grid = grid_of(format);
  std::vector<int> values(grid.begin(), grid.end());
  if (format == Format::IQ1_S || format == Format::IQ1_M) {
    values.clear();  // the delta's sign becomes the index's highest bit
    for (const int delta : {1, -1}) {
      for (const int value : grid) values.push_back(8 * value + delta + kIq1Bias);
    }
  }
  const size_t in_entry = format == Format::IQ3_S || format == Format::IQ3_XXS ? 4 : 8;
  std::vector<uint32_t> table(kGridHeaderWords + values.size() / in_entry);
  std::vector<uint8_t> magnitudes;
  for (size_t i = 0; i < values.size(); ++i) {
    const auto number =
        static_cast<uint32_t>(std::ranges::find(magnitudes, values[i]) - magnitudes.begin());
    if (number == magnitudes.size()) magnitudes.push_back(values[i]);
    table[kGridHeaderWords + i / in_entry] |= number << (i % in_entry * 4);
  }
  std::memcpy(table.data(), magnitudes.data(), magnitudes.size());
  return table;
}

}  // namespace lanner::cuda
