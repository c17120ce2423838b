#pragma once

#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "cache/paged_cache.h"
#include "program/step.h"

namespace lanner {

inline constexpr int kNoHorizon = std::numeric_limits<int>::max();

// What is asked of one sequence.
struct SequenceSpec {
  std::vector<Token> prompt;  // not empty
  int max_tokens = 0;         // to sample; with the prompt, they fit in the context
  int resume_from = 0;        // see PageTable

  Sampling sampling;
  std::vector<std::pair<Token, float>> logit_bias;
  int min_tokens = 0;  // the first so many samples use the next bias instead
  std::vector<std::pair<Token, float>> early_logit_bias;

  int top_logprobs = -1;
  int prompt_top_logprobs = -1;  // unless -1, each token of the prompt but the first is scored
  bool prompt_logits = false;

  // The choices of one request have one prompt and one nonzero family. The first computes the
  // prompt, and the others share its pages.
  uint64_t family = 0;
  bool leads_family = false;
};

// A sequence's progress, which only the scheduler changes, `horizon` aside.
struct Sequence {
  SequenceSpec spec;  // its prompt has moved to `tokens`
  void* owner = nullptr;
  // Rows from this position on wait until the owner raises it.
  int horizon = kNoHorizon;

  std::vector<Token> tokens;  // the prompt, then each sample that the host has seen
  int prompt_tokens = 0;
  int cached_tokens = -1;  // how many of the prompt's it found when it first ran

  int slot = -1;      // while it runs
  int scheduled = 0;  // positions that are computed, or in a step in flight
  int scored = 0;     // rows of the prompt that were given a token to score
  int steps_in_flight = 0;
  bool slot_has_history = false;
  bool removed = false;
  PageTable table;

  int known() const { return static_cast<int>(tokens.size()); }
  int generated() const { return known() - prompt_tokens; }
};

}  // namespace lanner
