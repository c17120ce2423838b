#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace lanner {

// No upper limit on a count.
inline constexpr uint32_t kNoLimit = UINT32_MAX;

// The counts that remain after one more.
constexpr uint32_t one_fewer(uint32_t count) {
  return count == 0 || count == kNoLimit ? count : count - 1;
}

inline void sort_unique(std::vector<uint32_t>& ids) {
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
}

// The symbols from `low` to `high`, both included, lead to `target`.
struct Edge {
  uint32_t low, high, target;
};

// Adds an edge above all the others.
inline void append_edge(std::vector<Edge>& edges, Edge edge) {
  if (!edges.empty() && edges.back().target == edge.target && edges.back().high + 1 == edge.low) {
    edges.back().high = edge.high;
  } else {
    edges.push_back(edge);
  }
}

// Of ascending, disjoint edges, the one that has the symbol, or null.
inline const Edge* find_edge(std::span<const Edge> edges, uint32_t symbol) {
  const auto edge = std::ranges::lower_bound(edges, symbol, {}, &Edge::high);
  return edge != edges.end() && edge->low <= symbol ? &*edge : nullptr;
}

// Makes overlapping edges ascending and disjoint. `join` turns the targets that a symbol has,
// in a vector that it may change, into one.
template <class Join>
std::vector<Edge> disjoint_edges(std::vector<Edge> edges, const Join& join) {
  std::ranges::sort(edges, {}, &Edge::low);
  std::vector<Edge> out, active;
  std::vector<uint32_t> targets;
  out.reserve(edges.size());
  uint32_t low = 0;
  for (auto next = edges.begin(); next != edges.end() || !active.empty();) {
    if (active.empty()) low = next->low;
    while (next != edges.end() && next->low == low) active.push_back(*next++);
    uint32_t high = next == edges.end() ? UINT32_MAX : next->low - 1;
    targets.clear();
    for (const Edge& edge : active) {
      high = std::min(high, edge.high);
      targets.push_back(edge.target);
    }
    append_edge(out, {low, high, join(targets)});
    std::erase_if(active, [&](const Edge& edge) { return edge.high == high; });
    low = high + 1;
  }
  return out;
}

// For the symbols that two ascending, disjoint lists share: an edge to `join` of both targets.
template <class Join>
std::vector<Edge> common_edges(std::span<const Edge> first, std::span<const Edge> second,
                               const Join& join) {
  std::vector<Edge> out;
  for (auto a = first.begin(), b = second.begin(); a != first.end() && b != second.end();) {
    const uint32_t low = std::max(a->low, b->low), high = std::min(a->high, b->high);
    if (low <= high) append_edge(out, {low, high, join(a->target, b->target)});
    ++(a->high < b->high ? a : b);
  }
  return out;
}

}  // namespace lanner
