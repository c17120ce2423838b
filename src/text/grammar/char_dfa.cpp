#include "text/grammar/char_dfa.h"

#include "text/tokenizer/utf8.h"

namespace lanner {

std::vector<Edge> edges_to(const CharSet& characters, uint32_t target) {
  std::vector<Edge> edges;
  for (const auto [low, high] : characters.ranges()) edges.push_back({low, high, target});
  return edges;
}

std::u32string decode_characters(std::string_view text) {
  std::u32string characters;
  while (!text.empty()) {
    const Utf8Char next = first_char(text);
    if (!next.valid()) fail<InvalidRequest>("a grammar's text is not valid UTF-8");
    characters += next.code;
    text.remove_prefix(next.bytes);
  }
  return characters;
}

CharDfa::CharDfa(std::vector<State> states) {
  std::vector<std::vector<uint32_t>> sources(states.size());
  std::vector<uint32_t> pending;
  for (uint32_t id = 0; id < states.size(); ++id) {
    for (const Edge& edge : states[id].edges) sources[edge.target].push_back(id);
    if (states[id].accepts) pending.push_back(id);
  }
  std::vector<bool> live(states.size());
  while (!pending.empty()) {
    const uint32_t id = pending.back();
    pending.pop_back();
    if (!live[id]) pending.insert(pending.end(), sources[id].begin(), sources[id].end());
    live[id] = true;
  }
  if (states.empty() || !live[0]) return;

  std::vector<uint32_t> new_id(states.size());
  for (uint32_t id = 0; id < states.size(); ++id) {
    new_id[id] = states_.size();
    if (live[id]) states_.push_back(std::move(states[id]));
  }
  for (State& state : states_) {
    std::erase_if(state.edges, [&](const Edge& edge) { return !live[edge.target]; });
    for (Edge& edge : state.edges) edge.target = new_id[edge.target];
  }
}

CharDfa CharDfa::any_string() { return CharDfa({{edges_to(CharSet::all(), 0), true}}); }

CharDfa CharDfa::one_of(std::span<const std::string_view> strings, Budget& budget) {
  std::vector<std::string_view> sorted(strings.begin(), strings.end());
  std::ranges::sort(sorted);
  std::vector<State> trie(1);
  for (const std::string_view text : sorted) {
    budget.spend(20 * text.size());
    uint32_t at = 0;
    for (const char32_t code : decode_characters(text)) {
      if (trie[at].edges.empty() || trie[at].edges.back().low != code) {
        trie[at].edges.push_back({code, code, static_cast<uint32_t>(trie.size())});
        trie.emplace_back();
      }
      at = trie[at].edges.back().target;
    }
    trie[at].accepts = true;
  }
  return CharDfa(std::move(trie));
}

bool CharDfa::matches(std::string_view text, Budget& budget) const {
  budget.spend(5 + 2 * text.size());
  if (empty()) return false;
  uint32_t at = 0;
  for (const char32_t code : decode_characters(text)) {
    const Edge* edge = find_edge(states_[at].edges, code);
    if (edge == nullptr) return false;
    at = edge->target;
  }
  return states_[at].accepts;
}

CharDfa CharDfa::complement() const {
  std::vector<State> states = states_;
  states.emplace_back();
  const std::vector<Edge> to_sink = edges_to(CharSet::all(), states_.size());
  for (State& state : states) {
    state.accepts = !state.accepts;
    state.edges.insert(state.edges.end(), to_sink.begin(), to_sink.end());
    // The sink has the highest id, so any other target wins.
    state.edges = disjoint_edges(std::move(state.edges),
                                 [](const auto& targets) { return std::ranges::min(targets); });
  }
  return CharDfa(std::move(states));
}

CharDfa CharDfa::intersect(const CharDfa& other, Budget& budget) const {
  if (empty() || other.empty()) return {};
  using Pair = std::pair<uint32_t, uint32_t>;
  return explore(Pair{}, budget, [&](Pair pair, const auto& id_of) {
    const State &a = states_[pair.first], &b = other.states_[pair.second];
    budget.spend(a.edges.size() + b.edges.size());
    const auto join = [&](uint32_t first, uint32_t second) { return id_of({first, second}); };
    return State{common_edges(a.edges, b.edges, join), a.accepts && b.accepts};
  });
}

}  // namespace lanner
