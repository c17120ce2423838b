#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "cache/paged_cache.h"
#include "program/step.h"
#include "scheduler/prompt_span.h"

namespace lanner {

inline constexpr int kNoHorizon = std::numeric_limits<int>::max();

// What is asked of one sequence.
struct SequenceSpec {
  std::vector<Token> prompt;      // not empty
  std::vector<PromptSpan> spans;  // in order; with whole ones, the prompt is not scored
  int max_tokens = 0;             // to sample; with the prompt, they fit in the context
  CacheScope scope{};
  int adapter = kNoAdapter;  // the scope covers it
  int resume_from = 0;       // see PageTable
  int system_end = 0;        // see SnapshotPoints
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

  // Sequences with the same nonzero `request` get one share of the batch between them. With 0,
  // the sequence is a request of its own.
  int64_t request = 0;
  // The choices of one prompt in a request have the same nonzero `shared_prompt`. Their leader is
  // added first and computes the prompt, and the others share its pages.
  int64_t shared_prompt = 0;
  bool is_leader = false;

  bool is_follower() const { return shared_prompt != 0 && !is_leader; }
};

struct RequestQueue;

// A sequence's progress. Its owner may set `horizon`, `awaits_mask`, `draft` and the floats of its
// spans, and raise `scored` before it first runs. Only the scheduler changes the rest.
struct Sequence {
  SequenceSpec spec;  // its prompt has moved to `tokens`
  void* owner = nullptr;
  // Rows from this position on wait until the owner raises it.
  int horizon = kNoHorizon;
  // While this is set, the sequence sits out the steps in which it would sample.
  bool awaits_mask = false;
  // Guesses at the next tokens, for the next step to check. The owner may set up to draft_room()
  // while the sequence is in no step. The scheduler may shorten the draft, and clears it
  // afterwards. While a step checks it, the owner may shorten it too, and must replace each
  // guessed_token() by its value.
  std::vector<Token> draft;
  int checked = 0;  // guesses in the step in flight

  std::vector<Token> tokens;  // the prompt, then each sample that the host has seen
  int prompt_tokens = 0;
  int cached_tokens = -1;  // how many of the prompt's it found when it first ran

  int slot = -1;      // while it runs
  int scheduled = 0;  // positions that are computed, or in a step in flight
  int scored = 0;     // rows of the prompt that were given a token to score
  int steps_in_flight = 0;
  bool slot_has_history = false;
  int uncounted = 0;  // the last tokens, which its slot's penalty counts lack
  bool removed = false;
  bool failed = false;     // see Scheduler::fail
  bool retracted = false;  // see Scheduler::retract
  int64_t arrival = 0;     // counts up with each sequence added
  RequestQueue* request = nullptr;
  PageTable table;

  int known() const { return static_cast<int>(tokens.size()); }
  int generated() const { return known() - prompt_tokens; }
  // The last sample is never run: nothing follows it.
  int row_limit() const {
    return std::min(horizon, prompt_tokens + std::max(spec.max_tokens - 1, 0));
  }
  bool is_decoding() const { return scheduled >= std::max(prompt_tokens, known() - 1); }
  bool is_stopped() const { return removed || failed || retracted; }
  // For the sample that becomes tokens[index].
  const std::vector<std::pair<Token, float>>& bias_at(int index) const {
    return index - prompt_tokens < spec.min_tokens ? spec.early_logit_bias : spec.logit_bias;
  }
  int draft_room() const {
    if (is_stopped() || awaits_mask || slot < 0 || !is_decoding()) return 0;
    if (spec.sampling.has_penalties() && !slot_has_history) return 0;
    return std::max(0, row_limit() - newest_position() - 1);
  }
  // Of its newest token, once the step in flight has sampled and if that accepts no guess.
  int newest_position() const { return std::max(known() - 1, scheduled - checked); }
  bool awaits_guesses() const { return !draft.empty() && draft.front() < 0; }
  // The rows that could run now. Past its known tokens, a sequence runs the sample in flight.
  int ready_rows() const {
    const int drafted = static_cast<int>(draft.size());
    if (is_stopped() || (drafted + checked > 0 && steps_in_flight > 0)) return 0;
    const int end = awaits_mask ? known() - 1 : std::max(known() + drafted, scheduled + 1);
    return std::max(0, std::min({end, row_limit(), first_awaited()}) - scheduled);
  }
  // The start of the first span that it has not passed, and that has no floats yet.
  int first_awaited() const {
    for (const PromptSpan& span : spans_from(spec.spans, scheduled)) {
      if (!span.floats) return span.first;
    }
    return kNoPosition;
  }
  bool is_scoring() const { return spec.prompt_top_logprobs >= 0 && scored < prompt_tokens - 1; }
  // The first position that it may yet be cut back to.
  int undo_from() const {
    if (spec.provisional) return prompt_tokens;
    return draft.empty() && checked == 0 ? kNoPosition : known();
  }
};

}  // namespace lanner
