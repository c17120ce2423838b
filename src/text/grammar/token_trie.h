#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "text/grammar/automaton.h"

namespace lanner {

inline void allow(std::span<uint32_t> mask, Token token) { mask[token / 32] |= 1U << token % 32; }

// Tokens by their bytes, so that those with a common start are tried, or ruled out, together.
class TokenTrie {
 public:
  struct Entry {
    std::string_view bytes;
    Token token;
  };

  TokenTrie() = default;
  // Sorted by their bytes, and none empty.
  explicit TokenTrie(std::span<const Entry> entries);

  // Sets the bits of the tokens that can follow `state`. Returns how many nodes that visited.
  size_t allow_tokens(Automaton& automaton, Term state, std::span<uint32_t> mask) const {
    return walk(automaton, 0, state, mask);
  }

 private:
  // Nodes are in breadth-first order, so each one's children and tokens end where the next one's
  // begin.
  struct Node {
    uint32_t first_child, first_token;
  };

  size_t walk(Automaton& automaton, uint32_t node, Term state, std::span<uint32_t> mask) const;

  std::vector<Node> nodes_;
  std::vector<uint8_t> bytes_;  // that leads to each node
  std::vector<Token> tokens_;
};

}  // namespace lanner
