#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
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
  int system_end = 0;         // see Landmarks
  // Its samples are guesses, which Scheduler::revise may take back. It has no penalties.
  bool provisional = false;
  std::optional<int> fixed_draft;  // for measurements: each draft has this length, right or wrong

  Sampling sampling;
  std::vector<std::pair<Token, float>> logit_bias;
  int min_tokens = 0;  // the first so many samples use the next bias instead
  std::vector<std::pair<Token, float>> early_logit_bias;

  int top_logprobs = -1;
  int prompt_top_logprobs = -1;  // unless -1, each token of the prompt but the first is scored
  bool prompt_logits = false;

  // For a program with no logits: the row of the prompt that is picked. max_tokens is then 0.
  int pooled_row = -1;
  std::vector<int32_t> types;  // of the prompt's tokens, unless all are 0

  // The choices of one request have one prompt and one nonzero family. The first computes the
  // prompt, and the others share its pages.
  uint64_t family = 0;
  bool leads_family = false;
};

// A sequence's progress, which only the scheduler changes, `horizon` and `draft` aside.
struct Sequence {
  SequenceSpec spec;  // its prompt has moved to `tokens`
  void* owner = nullptr;
  // Rows from this position on wait until the owner raises it.
  int horizon = kNoHorizon;
  // Guesses at its next tokens, which its next step checks. The owner may set up to draft_room() of
  // them while it is in no step. The scheduler may drop the last ones, and clears it after the
  // step.
  std::vector<Token> draft;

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
  // The last sample is never run: nothing follows it.
  int row_limit() const {
    return std::min(horizon, prompt_tokens + std::max(spec.max_tokens - 1, 0));
  }
  bool is_decoding() const { return scheduled >= std::max(prompt_tokens, known() - 1); }
  // Penalties are counted on the device, one sample at a time, so they rule out a draft.
  int draft_room() const {
    if (removed || slot < 0 || !is_decoding() || spec.sampling.has_penalties()) return 0;
    return std::max(0, row_limit() - known());
  }
};

}  // namespace lanner
