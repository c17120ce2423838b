#include "backends/cpu/grid_table.h"

#include <array>
#include <set>

#include "quant/grids.h"

namespace lanner::cpu {
namespace {

GridTable make_table(Format format) {
  const std::span<const int8_t> grid = grid_of(format);
  const std::set<int8_t> levels(grid.begin(), grid.end());
  const bool is_iq1 = format <= Format::IQ1_M;
  const size_t entry_weights = format >= Format::IQ3_XXS ? 4 : 8;
  GridTable table{};
  std::array<uint32_t, 256> nibble_of{};
  for (uint32_t nibble = 0; const int8_t level : levels) {
    table.codes[nibble] = grid_zero(format) + (is_iq1 ? 8 * level + 1 : level);
    table.codes[nibble + 8] = grid_zero(format) + (is_iq1 ? 8 * level - 1 : -level);
    nibble_of[static_cast<uint8_t>(level)] = nibble++;
  }
  for (size_t at = 0; at < grid.size(); ++at) {
    const size_t i = at % entry_weights;
    table.entries[GridTable::kMargin + at / entry_weights] |=
        nibble_of[static_cast<uint8_t>(grid[at])] << (i % 4 * 8 + i / 4 * 4);
  }
  return table;
}

}  // namespace

const GridTable* grid_table(Format format) {
  if (!uses_grid(format)) return nullptr;
  constexpr int kFirst = static_cast<int>(Format::IQ1_S), kLast = static_cast<int>(Format::IQ3_S);
  static const auto tables = [] {
    std::array<GridTable, kLast + 1 - kFirst> all;
    for (int i = kFirst; i <= kLast; ++i) all[i - kFirst] = make_table(static_cast<Format>(i));
    return all;
  }();
  return &tables[static_cast<int>(format) - kFirst];
}

}  // namespace lanner::cpu
