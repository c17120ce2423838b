#include "backends/vulkan/matrix_layout.h"

#include <algorithm>
#include <set>

namespace lanner::vulkan {
namespace {

constexpr uint32_t kDirectLanes = 32;

// A nibble for each of a thread's elements: 4 if it is in the thread's second row, plus the rank of
// its column among `columns`.
std::optional<uint32_t> order_of(const HeldElements& held, uint32_t lane, uint32_t rows,
                                 const std::set<uint32_t>& columns) {
  if (held.count != rows / 2) return std::nullopt;
  uint32_t order = 0, seen = 0;
  for (uint32_t e = 0; e < held.count; ++e) {
    const uint32_t row = held.places[e] / 16;
    const auto column = columns.find(held.places[e] % 16);
    if (row >= rows || row % 8 != lane / 4 || column == columns.end()) return std::nullopt;
    const uint32_t nibble = row / 8 * 4 + std::distance(columns.begin(), column);
    order |= nibble << 4 * e;
    seen |= 1U << nibble;
  }
  return seen == (1U << rows / 2) - 1 ? std::optional(order) : std::nullopt;
}

std::set<uint32_t> columns_of(const HeldElements& held) {
  std::set<uint32_t> columns;
  for (const uint32_t place : std::span(held.places, std::min(held.count, kMostHeld))) {
    columns.insert(place % 16);
  }
  return columns;
}

}  // namespace

std::optional<MatrixLayout> layout_from(std::span<const HeldElements> held) {
  std::set<uint32_t> all_columns;
  std::optional<MatrixLayout> layout;
  for (size_t lane = 0; lane < kDirectLanes; ++lane) {
    const std::set<uint32_t> columns = columns_of(held[lane % 4 * 2]);
    if (columns.size() != 4) return std::nullopt;
    all_columns.insert(columns.begin(), columns.end());
    const std::optional<uint32_t> weights = order_of(held[2 * lane], lane, 16, columns);
    const std::optional<uint32_t> inputs = order_of(held[2 * lane + 1], lane, kDirectRows, columns);
    if (!weights || !inputs) return std::nullopt;
    const MatrixLayout own{*weights, *inputs};
    if (own != layout.value_or(own)) return std::nullopt;
    layout = own;
  }
  return all_columns.size() == 16 ? layout : std::nullopt;
}

std::optional<MatrixLayout> probe_matrix_layout(Context& context) {
  if (!context.device.abilities().narrow_fragments) return std::nullopt;
  constexpr size_t kLists = size_t{2} * kDirectLanes;
  const Memory lists(context.device, Where::Host, kLists * sizeof(HeldElements), "a probe");
  Commands commands(context);
  commands.begin();
  commands.dispatch({"probe_layout.COOPERATIVE", kDirectLanes}, {},
                    ProbeArguments{lists[0].address}, {"probe the layout"});
  commands.end();
  commands.submit_to_wait();
  commands.wait();
  return layout_from({reinterpret_cast<const HeldElements*>(lists[0].mapped), kLists});
}

}  // namespace lanner::vulkan
