#pragma once

#include <span>
#include <vector>

#include "program/step.h"

namespace lanner {

// Sampling as step.h defines it, on the host, with each slot's penalty counts.
class Sampler {
 public:
  Sampler(int vocabulary, int slots);

  // Samples or scores one output of a sequence in `slot`, whose row is at `position`. Threads may
  // call this at once for different outputs of a step: first for the provisional ones, and then
  // for the rest.
  void run(const StepOutput& output, int slot, int position, TokenMask mask,
           std::span<const float> logits, OutputResult& result);

 private:
  struct Slot {
    std::vector<Token> seen;      // in the prompt or the output, each once
    std::vector<int32_t> counts;  // for each token, -1 if unseen, else its uses in the output

    void reset(const StepOutput& output, int vocabulary);
    void count(Token token, int uses);
    void penalize(const StepOutput& output, std::span<float> logits) const;
  };

  void sample_or_score(const StepOutput& output, Slot& state, int position, TokenMask mask,
                       std::span<const float> logits, OutputResult& result) const;
  static Token choose(const StepOutput& output, const Slot& slot, int position, TokenMask mask,
                      std::span<const float> logits);

  int vocabulary_;
  std::vector<Slot> slots_;
};

}  // namespace lanner
