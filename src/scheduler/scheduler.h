#pragma once

#include <array>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "cache/paged_cache.h"
#include "program/backend.h"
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
};

// What a step did for a sequence.
struct Outcome {
  enum class Kind : uint8_t {
    Scored,     // a token of its prompt
    Sampled,    // a token, now in Sequence::tokens; one more for each that a draft got right
    Prefilled,  // the end of a prompt after which nothing is to be sampled
    Pooled,     // its pooled_row
  };

  Kind kind;
  Sequence* sequence;
  int output;             // index into Step::outputs, unless Prefilled
  int drafted = 0;        // with a step's first sample: the length of the draft that it checked
  bool accepted = false;  // this sample counts because a draft token was right
};

// Decides which tokens run next, first come first served. Up to two steps are in flight.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerOptions& options);

  // The sequence stays valid until it is removed, which its owner must do in the end.
  Sequence& add(SequenceSpec spec, void* owner);
  // At any time. What steps in flight compute for it is dropped.
  void remove(Sequence& sequence);
  // Gives a provisional sequence that is in no step what really follows its prompt, at least one
  // token, in place of its samples. That extends its prompt, and it may sample `max_tokens` more.
  void revise(Sequence& sequence, std::span<const Token> tokens, int max_tokens);

  // The next step, which the caller must run, or null if nothing can run before the step in flight
  // completes or a sequence is added or changed. It stays unchanged until it is completed.
  const Step* plan();
  // The sequence of one of that step's outputs.
  const Sequence& sequence_of(const StepOutput& output) const;
  // Takes the result of the oldest step in flight. The outcomes are valid until the next plan().
  std::span<const Outcome> complete(const StepResult& result);

  // The rows, and outputs, that a step has for drafts.
  int draft_budget() const;
  // Whether the step last planned checks a draft. Its sequences then wait for it to complete.
  bool checks_drafts() const { return flights_[(planned_ + 1) % 2].checks_drafts; }

  // The running sequences, oldest first, and removed ones that a step still names.
  std::span<const std::unique_ptr<Sequence>> batch() const { return running_; }
  int running() const { return running_count_; }
  int waiting() const { return waiting_count_; }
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
    int set_aside = 0;  // rows that the oldest prompt must leave to the others
  };

  Flight& next_flight() { return flights_[planned_ % 2]; }
  void delete_removed();
  void trim_drafts();
  int admit_overtakers();
  Budget prompt_budget() const;
  void schedule_prompt(size_t index, Budget& budget);
  void schedule(size_t index, int rows);
  bool admit(int most_rows);
  bool awaits_leader(const Sequence& sequence) const;
  void mark_landmarks(Sequence& sequence, std::span<const Token> reusable) const;
  void preempt_newest();
  void vacate(Sequence& sequence);
  void publish(Sequence& sequence);
  void append_rows(Sequence& sequence, int rows);
  void append_outputs(Sequence& sequence, int rows);
  void collect_outputs(Sequence& sequence, const Step& step, const StepResult& result, int first,
                       int end);
  void cut_back(Sequence& sequence, int position);

  SchedulerOptions options_;
  PagedCache cache_;
  // Both oldest first, and every running sequence is older than every waiting one.
  std::vector<std::unique_ptr<Sequence>> running_;
  std::deque<std::unique_ptr<Sequence>> waiting_;
  int running_count_ = 0, waiting_count_ = 0;  // less the removed
  std::vector<int> free_slots_;

  std::array<Flight, 2> flights_;
  int64_t planned_ = 0, completed_ = 0, preemptions_ = 0;
  bool short_of_pages_ = false;
  std::vector<Outcome> outcomes_;
};

}  // namespace lanner
