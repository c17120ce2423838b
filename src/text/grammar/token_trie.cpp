#include "text/grammar/token_trie.h"

#include <queue>

namespace lanner {

TokenTrie::TokenTrie(std::span<const Entry> entries) : bytes_(1) {
  std::queue<std::pair<std::span<const Entry>, size_t>> pending;  // a node's entries, and its depth
  for (pending.emplace(entries, 0); !pending.empty(); pending.pop()) {
    auto [rest, depth] = pending.front();
    nodes_.emplace_back(bytes_.size(), tokens_.size());
    for (; !rest.empty() && rest[0].bytes.size() == depth; rest = rest.subspan(1)) {
      tokens_.push_back(rest[0].token);
    }
    while (!rest.empty()) {
      size_t count = 1;
      while (count < rest.size() && rest[count].bytes[depth] == rest[0].bytes[depth]) ++count;
      bytes_.push_back(rest[0].bytes[depth]);
      pending.emplace(rest.first(count), depth + 1);
      rest = rest.subspan(count);
    }
  }
  nodes_.emplace_back(bytes_.size(), tokens_.size());
}

size_t TokenTrie::walk(Automaton& automaton, uint32_t node, Term state,
                       std::span<uint32_t> mask) const {
  size_t visited = 0;
  uint32_t child = nodes_[node].first_child;
  const uint32_t end = nodes_[node + 1].first_child;
  for (const Edge& edge : automaton.edges(state)) {
    while (child < end && bytes_[child] < edge.low) ++child;
    for (; child < end && bytes_[child] <= edge.high; ++child, ++visited) {
      const Node &here = nodes_[child], &next = nodes_[child + 1];
      for (uint32_t i = here.first_token; i < next.first_token; ++i) allow(mask, tokens_[i]);
      if (here.first_child < next.first_child) visited += walk(automaton, child, edge.target, mask);
    }
    if (child == end) break;
  }
  return visited;
}

}  // namespace lanner
