#pragma once

#include <array>
#include <chrono>
#include <memory>
#include <span>
#include <vector>

#include "cache/paged_cache.h"
#include "program/backend.h"
#include "scheduler/fair_queue.h"
#include "scheduler/sequence.h"

namespace lanner {

struct SchedulerOptions {
  Limits limits;     // with rows and outputs no fewer than sequences
  CacheShape cache;  // with room for one whole context
  int chunk_rows;    // the most rows of prompts in a step
  bool prefix_cache = true;
  // Each prompt runs in one step, alone if it is longer than chunk_rows. There is then no prefix
  // cache, nothing decodes, and limits.rows holds a whole context.
  bool whole_prompts = false;
  // The longest whole PromptSpan. A step's prompts may pass their rows by less than this to end
  // one, and limits.rows has room for that.
  int whole_span_rows = 0;
};

// What a step did for a sequence.
struct Outcome {
  enum class Kind : uint8_t {
    Scored,     // a token of its prompt
    Sampled,    // a token, now in Sequence::tokens; one more for each that a draft got right
    Prefilled,  // the end of a prompt after which nothing is to be sampled
    Pooled,     // its pooled_row
    Failed,     // an output with no token; see Scheduler::fail
  };

  Kind kind;
  Sequence* sequence;
  int output;             // index into Step::outputs, unless Prefilled
  int drafted = 0;        // with a step's first sample: the length of the draft that it checked
  bool accepted = false;  // this sample counts because a draft token was right
};

// Decides which tokens run next. Up to two steps are in flight. It is fair among requests:
//
// - Slots and pages. The request with the fewest sequences running starts the next one, the oldest
//   on a tie. If there is no room, it preempts requests that run at least two more than it does.
// - Prefill. Prompts take turns, but up to half of a step's rows go to much shorter ones.
// - No starvation. A request is passed only while that cannot keep it waiting for ever.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerOptions& options);

  // The sequence stays valid until it is removed, which its owner must do in the end.
  Sequence& add(SequenceSpec spec, void* owner);
  // At any time. What steps in flight compute for it is dropped.
  void remove(Sequence& sequence);
  // Stops a running sequence whose numbers are not finite, and takes its pages out of the prefix
  // cache. Its owner must still remove it.
  void fail(Sequence& sequence);
  // Drops the sample that the sequence takes in the one step in flight, which must not be its
  // first. The sequence computes that row again in a later step.
  void retract(Sequence& sequence) { sequence.retracted = has_retracted_ = true; }
  // Replaces the samples of a provisional sequence, which is in no step, by the real `tokens` (at
  // least one). They extend its prompt, and it may then sample `max_tokens` more.
  void revise(Sequence& sequence, std::span<const Token> tokens, int max_tokens);

  // For a sequence whose first `pages` were computed earlier and kept elsewhere; see PagedCache.
  // They are of use only before it starts, and should come only when it has the room to start,
  // after the sequences that were promised `promised_pages`. No step may be in flight for adopt.
  enum class Adoption : uint8_t { Useless, LacksRoom, Possible };
  Adoption judge_adoption(const Sequence& sequence, int pages, std::span<const PagePlace> places,
                          int promised_pages) const;
  void adopt(const Sequence& sequence, int pages, std::span<const PagePlace> places,
             const FillPages& fill);

  // The next step, which the caller must run, or null if nothing can run before the step in flight
  // completes or a sequence is added or changed. It stays unchanged until it is completed.
  const Step* plan();
  // The sequence of one of that step's outputs.
  const Sequence& sequence_of(const StepOutput& output) const;
  // Takes the result of the oldest step in flight. The outcomes are valid until the next plan().
  std::span<const Outcome> complete(const StepResult& result);

  // How long the step last completed took. Prompts get fewer rows if that kept streams waiting.
  void pace(std::chrono::microseconds took);

  // The rows, and outputs, that a step has for drafts.
  int draft_budget() const;
  // Whether the step last planned checks a draft. Its sequences then wait for it to complete.
  bool checks_drafts() const { return flights_[(planned_ + 1) % 2].checks_drafts; }

  // For a step of a draft head's pass, which its drafter writes. It runs before any step that is
  // planned later, so nothing need be held for it.
  void start_guesses(Step& step, int pass) const;
  // How many of these rows from `position` on the sequence has pages for, whatever the step in
  // flight accepts. It takes spare ones.
  int room_for_guesses(Sequence& sequence, int position, int rows);
  // Adds all but the rows' tokens, once the step has its rounds.
  void add_guess_rows(Step& step, const Sequence& sequence, int position, int rows) const;
  const Limits& limits() const { return options_.limits; }

  // The running sequences, in the order they started, and removed ones that a step still names.
  std::span<const std::unique_ptr<Sequence>> batch() const { return running_; }
  int running() const { return queue_.running(); }
  int waiting() const { return queue_.waiting(); }
  // The requests that have nothing running.
  int waiting_requests() const { return static_cast<int>(queue_.by_length().size()); }
  int64_t preemptions() const { return preemptions_; }
  const PagedCache& cache() const { return cache_; }

 private:
  struct Flight {
    Step step;
    std::vector<Sequence*> sequences;  // beside Step::sequences
    int table_entries = 0;
    bool checks_drafts = false;
  };
  // What is left for prompts, once each decoding sequence has its rows and its outputs.
  struct Budget {
    int rows, outputs;
  };
  // A sequence's rows in the step being planned.
  struct Turn {
    Sequence* sequence;
    int rows;
  };
  // What a waiting sequence needs in order to start.
  struct Needs {
    std::vector<PrefixId> match;
    int rows;  // to prefill
    int missing_slots, missing_pages, missing_states;

    bool are_met() const { return missing_slots <= 0 && missing_pages <= 0 && missing_states <= 0; }
  };

  // scheduler.cpp: the rows of a step.
  Flight& next_flight() { return flights_[planned_ % 2]; }
  void release_stopped();
  void rewind(Sequence& sequence);
  void trim_drafts();
  Budget prompt_budget() const;
  void share_rows(Budget& budget);
  Turn prompt_turn(Sequence& sequence, Budget& budget) const;
  void reserve_pages(Turn& turn);
  void preempt(Sequence& sequence);
  void vacate(Sequence& sequence);
  void publish(Sequence& sequence);
  void cut_back(Sequence& sequence, int position);

  // admission.cpp: which sequence starts next.
  void admit_early();
  Sequence* admit_next(int most_rows);
  Sequence* admit_short(int most_rows, bool may_preempt);
  Sequence* admit(RequestQueue& request, int most_rows, bool may_preempt);
  RequestQueue* first_in_line() const;
  bool may_pass(RequestQueue& first);
  bool may_start_another() const;
  bool can_preempt_for(int share) const;
  bool preempt_for(const RequestQueue& request, Needs needs);
  Needs needs_of(const Sequence& sequence) const;
  void mark_snapshot_points(Sequence& sequence) const;

  // steps.cpp: writing a Step, and reading its result.
  void clear_step();
  void append(Turn turn);
  void append_rows(Sequence& sequence, int rows);
  int append_pages(Step& step, const Sequence& sequence, int position, int rows) const;
  void append_outputs(Sequence& sequence, int rows);
  void collect_outputs(Sequence& sequence, const Step& step, const StepResult& result, int first,
                       int end);

  // image_rows.cpp
  static void place_images(Flight& flight);

  SchedulerOptions options_;
  PagedCache cache_;
  FairQueue queue_;
  std::vector<std::unique_ptr<Sequence>> running_;
  std::vector<int> free_slots_;

  std::array<Flight, 2> flights_;
  int64_t planned_ = 0, completed_ = 0, preemptions_ = 0;
  int paced_rows_ = options_.chunk_rows;  // the most in a step that has both decodes and prompts
  // A preemption is due, which must wait until the step in flight no longer names its victim.
  bool must_drain_ = false;
  bool has_retracted_ = false;
  std::vector<Turn> turns_;
  std::vector<Sequence*> prompts_, victims_;
  std::vector<Outcome> outcomes_;
};

}  // namespace lanner
