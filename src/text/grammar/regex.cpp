#include "text/grammar/regex.h"

#include <array>
#include <set>

#include "text/grammar/regex_syntax.h"
#include "text/tokenizer/utf8.h"

namespace lanner {
namespace {

using Kind = RegexNode::Kind;
using Ids = std::vector<uint32_t>;

// Thompson's construction, then the subset construction. A lookahead is compiled on its own, into
// a DFA that the rest of the string must satisfy, and a thread that passes it runs that DFA too.
class Nfa {
 public:
  struct Ends {
    bool open_start = false, open_end = false;  // any text may come before; after
  };

  Nfa(const RegexNode& root, Ends ends, Budget& budget) : budget_(budget) {
    uint32_t last = add({});
    if (ends.open_end) last = tail_ = any_text_then(last);
    start_ = build(root, last);
    if (ends.open_start) start_ = any_text_then(start_);
  }

  // `at_start` says whether ^ holds where the match begins.
  CharDfa determinize(bool at_start) {
    using Key = std::pair<bool, Ids>;
    const uint32_t matched = tail_ == kNone ? kNone : id_of({tail_});
    return CharDfa::explore(
        Key{at_start, {id_of({start_})}}, budget_, [&](const Key& key, auto& id) {
          Ids threads = closure(key.second, key.first, false);
          // Once a search has found its match, nothing else matters.
          if (std::ranges::count(threads, matched) > 0) threads = closure({matched}, false, false);
          std::vector<Edge> edges;
          for (const uint32_t thread : threads) add_moves(thread, edges);
          const auto join = [&](Ids& targets) {
            budget_.spend(4 * targets.size());
            sort_unique(targets);
            return id(Key{false, targets});
          };
          const auto accepts = [&](uint32_t thread) { return is_accepting(*threads_[thread]); };
          return CharDfa::State{disjoint_edges(std::move(edges), join),
                                std::ranges::any_of(closure(threads, key.first, true), accepts)};
        });
  }

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  // Node 0 accepts. Of the kinds, only kCharacter consumes input, and kChoice always passes.
  struct Node {
    Kind kind = Kind::kChoice;
    Ids next;
    const CharSet* characters = nullptr;
    std::array<uint32_t, 2> lookahead{};  // its first state, indexed by whether ^ holds
  };
  // A node, then the states of the lookaheads that are still undecided.
  using Thread = Ids;

  uint32_t add(Node node) {
    budget_.spend(100);
    nodes_.push_back(std::move(node));
    return nodes_.size() - 1;
  }

  uint32_t any_text_then(uint32_t next) {
    const uint32_t loop = add({.next = {next}});
    const uint32_t character = add({Kind::kCharacter, {loop}, &all_});
    nodes_[loop].next.push_back(character);
    return loop;
  }

  uint32_t build(const RegexNode& node, uint32_t next) {
    budget_.spend(5);
    switch (node.kind) {
      case Kind::kCharacter:
      case Kind::kStart:
      case Kind::kEnd: return add({node.kind, {next}, &node.characters});
      case Kind::kSequence:
        for (size_t i = node.parts.size(); i-- > 0;) next = build(node.parts[i], next);
        return next;
      case Kind::kChoice: {
        Ids starts;
        for (const RegexNode& part : node.parts) starts.push_back(build(part, next));
        return starts.size() == 1 ? starts[0] : add({.next = std::move(starts)});
      }
      case Kind::kRepeat: return build_repeat(node, next);
      case Kind::kLookahead:
      case Kind::kNegativeLookahead: break;
    }
    Nfa ahead(node.parts[0], {.open_end = true}, budget_);
    Node test{Kind::kLookahead, {next}};
    for (const bool at_start : {false, true}) {
      const CharDfa dfa = ahead.determinize(at_start);
      test.lookahead[at_start] = adopt(node.kind == Kind::kLookahead ? dfa : dfa.complement());
    }
    return add(std::move(test));
  }

  uint32_t build_repeat(const RegexNode& node, uint32_t next) {
    uint32_t start = next;
    if (node.max == kNoLimit) {
      start = add({.next = {next}});
      const uint32_t body = build(node.parts[0], start);
      nodes_[start].next.push_back(body);
    } else {
      for (uint32_t i = node.min; i < node.max; ++i) {
        start = add({.next = {build(node.parts[0], start), next}});
      }
    }
    for (uint32_t i = 0; i < node.min; ++i) start = build(node.parts[0], start);
    return start;
  }

  uint32_t adopt(const CharDfa& dfa) {
    const uint32_t first = lookahead_states_.size();
    if (dfa.empty()) return kNone;
    for (CharDfa::State state : dfa.states()) {
      for (Edge& edge : state.edges) edge.target += first;
      lookahead_states_.push_back(std::move(state));
    }
    return first;
  }

  uint32_t id_of(const Thread& thread) {
    budget_.spend(10 * thread.size());
    const auto [entry, added] = thread_ids_.try_emplace(thread, threads_.size());
    if (added) threads_.push_back(&entry->first);
    return entry->second;
  }

  uint32_t also_checking(Thread thread, uint32_t state) {
    const auto place = std::lower_bound(thread.begin() + 1, thread.end(), state);
    if (place == thread.end() || *place != state) thread.insert(place, state);
    return id_of(thread);
  }

  // The threads reachable without input.
  Ids closure(Ids pending, bool at_start, bool at_end) {
    std::set<uint32_t> seen;
    while (!pending.empty()) {
      const uint32_t id = pending.back();
      pending.pop_back();
      budget_.spend(5);
      if (!seen.insert(id).second) continue;
      Thread thread = *threads_[id];
      const Node& node = nodes_[thread[0]];
      if (node.kind == Kind::kCharacter || (node.kind == Kind::kStart && !at_start) ||
          (node.kind == Kind::kEnd && !at_end)) {
        continue;
      }
      for (const uint32_t next : node.next) {
        thread[0] = next;
        if (node.kind != Kind::kLookahead) {
          pending.push_back(id_of(thread));
        } else if (node.lookahead[at_start] != kNone) {
          pending.push_back(also_checking(thread, node.lookahead[at_start]));
        }
      }
    }
    return {seen.begin(), seen.end()};
  }

  void add_moves(uint32_t id, std::vector<Edge>& out) {
    const Thread& thread = *threads_[id];
    const Node& node = nodes_[thread[0]];
    if (node.kind != Kind::kCharacter) return;
    std::vector<Edge> edges = edges_to(*node.characters, id_of({node.next[0]}));
    for (const uint32_t state : std::span(thread).subspan(1)) {
      edges = common_edges(edges, lookahead_states_[state].edges, [&](uint32_t to, uint32_t next) {
        return also_checking(*threads_[to], next);
      });
    }
    budget_.spend(4 * edges.size());
    out.insert(out.end(), edges.begin(), edges.end());
  }

  bool is_accepting(const Thread& thread) const {
    return thread[0] == 0 && std::all_of(thread.begin() + 1, thread.end(), [&](uint32_t state) {
             return lookahead_states_[state].accepts;
           });
  }

  Budget& budget_;
  const CharSet all_ = CharSet::all();
  std::vector<Node> nodes_;
  uint32_t start_ = 0, tail_ = kNone;
  std::vector<CharDfa::State> lookahead_states_;
  std::map<Thread, uint32_t> thread_ids_;
  std::vector<const Thread*> threads_;
};

}  // namespace

CharDfa compile_regex(std::string_view pattern, RegexMatch match, Budget& budget) {
  try {
    const bool open = match == RegexMatch::kAnywhere;
    const RegexNode root = parse_regex(pattern, budget);
    return Nfa(root, {.open_start = open, .open_end = open}, budget).determinize(true);
  } catch (const InvalidRequest& error) {
    const std::string_view quoted = pattern.substr(0, valid_utf8_prefix(pattern.substr(0, 200)));
    fail<InvalidRequest>("pattern '{}': {}", quoted, error.what());
  }
}

std::string escape_regex(std::string_view text) {
  std::string pattern;
  for (const char byte : text) {
    if (std::string_view(R"(\^$.|?*+()[]{})").find(byte) != std::string_view::npos) pattern += '\\';
    pattern += byte;
  }
  return pattern;
}

}  // namespace lanner
