#pragma once

#include <memory>
#include <span>
#include <vector>

#include "scheduler/scheduler.h"
#include "speculation/drafter.h"

namespace lanner {

// Times, of which a step that decodes one sequence takes 1.
struct DraftCosts {
  double row = 0;         // of each further row in a step
  double slowdown = 1;    // the factor on a step with drafts, which overlaps less with the host
  double draft_step = 0;  // of a drafter's step for each guess, less its rows
  double draft_row = 0;
  double surcharge = 0;  // on a step with drafts, whose kernels are not those for one row
  // For a drafter that guesses a whole block in one step: that step, and each sequence's rows in
  // it.
  double block_step = 0, block_rows = 0;
  bool even_drafts = false;  // the drafter makes each draft as long as the longest
};

// Decides how many tokens each sequence drafts: those for which the batch as a whole can expect the
// most tokens for its time. So drafts shorten as guesses fail, and as the batch fills the device.
class Speculator {
 public:
  // The costs are `drafter`'s. A `copier` guesses for nothing, and serves the sequences that it
  // suits better.
  Speculator(std::unique_ptr<Drafter> drafter, const DraftCosts& costs, int most_tokens,
             std::unique_ptr<Drafter> copier = nullptr);

  // The drafts that are worth making, going by the tokens that are known. Valid until the next
  // call.
  std::span<const DraftOrder> choose(const Scheduler& scheduler);
  // As in Drafter, for the drafts that were chosen last.
  const Step* plan_guesses(Scheduler& scheduler);
  bool guesses_on_host() const { return drafter_->guesses_on_host(); }
  void collect_guesses(const StepResult& result) { drafter_->collect_guesses(result); }
  // Sets those drafts, with no step of the model in flight.
  std::span<const DraftOrder> draft();
  // Before a sequence is removed.
  void forget(const Sequence& sequence);

 private:
  struct Guess {
    float chance;  // that it is accepted, with all before it
    int order;     // index into orders_
    int length;    // of the draft that ends with it
  };
  // The guesses that a step would check.
  struct Load {
    int rows = 0;
    int drafter_rows = 0, drafter_sequences = 0, longest = 0;  // of those that are not copied

    void add(int length, bool is_copied);
  };

  double best_rate_alone(std::span<const float> chances, bool is_copied) const;
  void list_guesses(Sequence& sequence, double least_chance);
  double time_of(int decoding, const Load& load) const;

  std::unique_ptr<Drafter> drafter_, copier_;
  DraftCosts costs_;
  double cost_factor_ = 1;
  std::vector<float> chances_, copier_chances_;
  std::vector<Guess> guesses_;
  std::vector<DraftOrder> orders_;
  size_t uncopied_ = 0;  // those come first
};

}  // namespace lanner
