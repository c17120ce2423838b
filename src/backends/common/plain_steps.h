#pragma once

#include <algorithm>
#include <vector>

#include "backends/common/slot_words.h"

namespace lanner {

// Runs any step as plain ones, which have no rounds and give every token and position. This is the
// definition of what a GPU does without the host.
class PlainSteps {
 public:
  explicit PlainSteps(int slots) : words_(static_cast<size_t>(slots) * kSlotWords) {}

  // run_plain(step, result) must fill in the result.
  template <class RunPlain>
  void run(const Step& step, StepResult& result, const RunPlain& run_plain) {
    for (int round = 0; round < std::max(step.rounds, 1); ++round) {
      StepResult& own = round == 0 ? result : later_;
      const Step& plain = plain_round(step, round);
      run_plain(plain, own);
      note_samples(step, plain, round, own);
      if (round == 0) continue;
      result.outputs.insert(result.outputs.end(), own.outputs.begin(), own.outputs.end());
      result.logits.insert(result.logits.end(), own.logits.begin(), own.logits.end());
    }
  }

 private:
  int32_t& word(int slot, int index) { return words_[slot * kSlotWords + index]; }
  const Step& plain_round(const Step& step, int round);
  void note_samples(const Step& step, const Step& plain, int round, const StepResult& result);

  std::vector<int32_t> words_;
  Step plain_;
  StepResult later_;  // of a round after the first
};

}  // namespace lanner
