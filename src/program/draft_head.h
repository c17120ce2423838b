#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/token.h"
#include "quant/weight.h"

namespace lanner {

// A draft pass scores the whole vocabulary; a head may have a second, which scores fewer tokens.
inline constexpr int kWholeDraftPass = 1, kFrequentDraftPass = 2;

// How to run the draft passes of a program. The sequence's newest token, at position p, has not yet
// been through the model.
struct DraftHead {
  enum class Steps : uint8_t {
    Chain,    // step i has one row at p + i, with the newest token or the last guess
    InPlace,  // the same, but every row is at p - 1, since the head reads the model's own caches
    Block,    // one step: the newest token, then rows of `mask` that each guess their own position
  };

  // Tokenizers number their tokens about by frequency, and put control tokens at either end.
  struct FrequentTokens {
    Token below, from;

    bool has(Token token) const { return token < below || token >= from; }
  };

  // Chooses among the best `candidates` of each row of a block, from left to right, by
  //   logit + (predecessors[the token before] * the row of the pass's output) . successors[token]
  struct Selector {
    int candidates;
    Weight predecessors, successors;
  };

  std::string name;  // of its kind, for people
  Steps steps = Steps::Chain;
  int block_rows = 0;
  Token mask = 0;
  std::optional<FrequentTokens> frequent;  // what kFrequentDraftPass scores
  std::optional<Selector> selector;
};

}  // namespace lanner
