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
  double slowdown = 1;    // the factor on a step with drafts, which cannot overlap with the host
  double draft_step = 0;  // of a draft model's step, less its rows
  double draft_row = 0;
  double surcharge = 0;  // on a step with drafts, whose kernels are not those for one row
};

// Decides how many tokens each sequence drafts: those for which the batch as a whole can expect the
// most tokens for its time. So drafts shorten as guesses fail, and as the batch fills the device.
class Speculator {
 public:
  Speculator(std::unique_ptr<Drafter> drafter, const DraftCosts& costs, int most_tokens);

  // The drafts that are worth making, going by the tokens that are known. Valid until the next
  // call.
  std::span<const DraftOrder> choose(const Scheduler& scheduler);
  // Makes them, with no step in flight.
  std::span<const DraftOrder> draft(const Scheduler& scheduler);
  // Before a sequence is removed.
  void forget(const Sequence& sequence) { drafter_->forget(sequence); }

 private:
  struct Guess {
    float chance;  // that it is accepted, with all before it
    int order;     // index into orders_
    int length;    // of the draft that ends with it
  };

  void list_guesses(Sequence& sequence, double least_chance);
  double time_of(int decoding, int drafted, int longest) const;

  std::unique_ptr<Drafter> drafter_;
  DraftCosts costs_;
  std::vector<float> chances_;
  std::vector<Guess> guesses_;
  std::vector<DraftOrder> orders_;
};

}  // namespace lanner
