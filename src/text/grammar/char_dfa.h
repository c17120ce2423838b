#pragma once

#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "text/grammar/budget.h"
#include "text/grammar/char_set.h"
#include "text/grammar/edges.h"

namespace lanner {

// A set of strings, as a deterministic automaton over characters. It is built in full, and every
// state can reach an accepting one. That is how patterns, formats and bounds can be intersected
// without leading a model into a dead end.
class CharDfa {
 public:
  struct State {
    std::vector<Edge> edges;  // ascending and disjoint
    bool accepts = false;
  };

  CharDfa() = default;  // no string at all
  // State 0 is the start. States that cannot reach an accepting one are dropped.
  explicit CharDfa(std::vector<State> states);
  static CharDfa any_string();
  static CharDfa one_of(std::span<const std::string_view> strings, Budget& budget);

  // The states reachable from `start`. `describe(key, id_of)` gives the State for a key, calling
  // `id_of(key)` for the targets.
  template <class Key, class Describe>
  static CharDfa explore(const Key& start, Budget& budget, const Describe& describe) {
    std::map<Key, uint32_t> ids;
    std::vector<const Key*> keys;
    const auto id_of = [&](const Key& key) {
      const auto [entry, added] = ids.try_emplace(key, keys.size());
      if (added) keys.push_back(&entry->first);
      budget.spend(added ? 200 : 10);
      return entry->second;
    };
    id_of(start);
    std::vector<State> states;
    while (states.size() < keys.size()) states.push_back(describe(*keys[states.size()], id_of));
    return CharDfa(std::move(states));
  }

  const std::vector<State>& states() const { return states_; }
  bool empty() const { return states_.empty(); }
  bool matches(std::string_view text, Budget& budget) const;

  CharDfa complement() const;
  CharDfa intersect(const CharDfa& other, Budget& budget) const;

 private:
  std::vector<State> states_;
};

std::vector<Edge> edges_to(const CharSet& characters, uint32_t target);
// Throws InvalidRequest on bytes that are not UTF-8.
std::u32string decode_characters(std::string_view text);

}  // namespace lanner
