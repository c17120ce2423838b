#pragma once

#include <span>

#include "scheduler/sequence.h"

namespace lanner {

class Scheduler;

struct DraftOrder {
  Sequence* sequence;
  int tokens;
  bool is_copied = false;  // see Speculator
};

// A source of guesses at what sequences will sample. A wrong guess costs time, and nothing else.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // How many times its usual cost the next draft is likely to take.
  virtual double cost_factor() const { return 1; }

  // The chance that each of its next guesses is right, if those before it are.
  virtual void forecast(const Sequence& sequence, std::span<float> chances) = 0;

  // For a drafter that guesses on the model's executor: the step that does so, or null. It may
  // follow one step of the model that is in flight, which must be completed before collect_guesses.
  virtual const Step* plan_guesses(Scheduler& /*scheduler*/,
                                   std::span<const DraftOrder> /*orders*/) {
    return nullptr;
  }
  // Whether the guesses are known only once they are collected.
  virtual bool guesses_on_host() const { return false; }
  virtual void collect_guesses(const StepResult& /*result*/) {}

  // Sets each sequence's draft, which may be shorter than ordered. They have just been forecast.
  // Guesses that are planned and not yet collected stand there as guessed_token() until they are.
  virtual void draft(std::span<const DraftOrder> orders) = 0;
  // Before a sequence is removed.
  virtual void forget(const Sequence& sequence) = 0;
};

// How often recent guesses were right.
class HitRate {
 public:
  void add(bool hit) {
    fade(kMemory);
    hits_ += hit ? 1 : 0;
    guesses_ += 1;
  }
  void fade(float share) {
    hits_ *= share;
    guesses_ *= share;
  }
  float chance(float prior) const {
    return (hits_ + kPriorGuesses * prior) / (guesses_ + kPriorGuesses);
  }

 private:
  static constexpr float kMemory = 0.98F, kPriorGuesses = 4;
  float hits_ = 0, guesses_ = 0;
};

}  // namespace lanner
