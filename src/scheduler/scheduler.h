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
};

// What a step did for a sequence.
struct Outcome {
  enum class Kind : uint8_t {
    Scored,     // a token of its prompt
    Sampled,    // a token, which is now the last of Sequence::tokens
    Prefilled,  // the end of a prompt after which nothing is to be sampled
  };

  Kind kind;
  Sequence* sequence;
  int output;  // index into StepResult::outputs, unless Prefilled
};

// Decides which tokens run next, first come first served. Up to two steps are in flight.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerOptions& options);

  // The sequence stays valid until it is removed, which its owner must do in the end.
  Sequence& add(SequenceSpec spec, void* owner);
  // At any time. What steps in flight compute for it is dropped.
  void remove(Sequence& sequence);

  // The next step, which the caller must run, or null if nothing can run before the step in flight
  // completes or a sequence is added or changed. It stays unchanged until it is completed.
  const Step* plan();
  // The sequence of one of that step's outputs.
  const Sequence& sequence_of(const StepOutput& output) const;
  // Takes the result of the oldest step in flight. The outcomes are valid until the next plan().
  std::span<const Outcome> complete(const StepResult& result);

  int running() const { return running_count_; }
  int waiting() const { return waiting_count_; }
  int64_t preemptions() const { return preemptions_; }
  const PagedCache& cache() const { return cache_; }

 private:
  struct Flight {
    Step step;
    std::vector<Sequence*> sequences;  // beside Step::sequences
    int table_entries = 0;
  };
  // What is left for prompts, once each decoding sequence has its row and its output.
  struct Budget {
    int rows, outputs;
    int set_aside = 0;  // rows that the oldest prompt must leave to the others
  };

  Flight& next_flight() { return flights_[planned_ % 2]; }
  void delete_removed();
  int admit_overtakers();
  Budget prompt_budget() const;
  void schedule_prompt(size_t index, Budget& budget);
  void schedule(size_t index, int rows);
  bool admit(int most_rows);
  bool awaits_leader(const Sequence& sequence) const;
  void preempt_newest();
  void vacate(Sequence& sequence);
  void publish(Sequence& sequence);
  void append_rows(Sequence& sequence, int rows);
  void append_outputs(Sequence& sequence, int rows);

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
