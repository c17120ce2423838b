#include "backends/common/plain_steps.h"

#include <algorithm>
#include <utility>

#include "backends/common/step_tables.h"
#include "program/noise.h"

namespace lanner {

// A step that is plain already is not copied, since an executor should allocate nothing.
const Step& PlainSteps::plain_round(const Step& step, int round) {
  const auto is_given = [](Token token) { return token >= 0; };
  if (step.rounds == 0 && std::ranges::all_of(step.tokens, is_given)) return step;
  plain_ = step;
  plain_.rounds = 0;
  for (StepSequence& sequence : plain_.sequences) {
    if (std::exchange(sequence.unsettled, 0) > 0) {
      sequence.position += word(sequence.slot, kAcceptedWord);
    }
    if (!step.rounds_stay) sequence.position += round;
    for (Token& token : std::span(plain_.tokens).subspan(sequence.first_row, sequence.rows)) {
      token = known_token(words_.data(), sequence.slot, round > 0 ? kLastSampled : token);
    }
  }
  for (StepOutput& output : plain_.outputs) {
    if (step.rounds_stay) output.sampling.seed = shifted_seed(output.sampling.seed, round);
    for (Token& token : output.uncounted) {
      token = known_token(words_.data(), step.sequences[output.sequence].slot, token);
    }
  }
  return plain_;
}

void PlainSteps::note_samples(const Step& step, const Step& plain, int round,
                              const StepResult& result) {
  const auto count = static_cast<int>(std::min(step.outputs.size(), result.outputs.size()));
  for (int i = 0; i < count; ++i) {
    if (step.outputs[i].score != kNoToken) continue;
    const int slot = step.sequences[step.outputs[i].sequence].slot;
    const Token token = std::max(result.outputs[i].token, 0);
    word(slot, kLastSampledWord) = token;
    if (step.rounds > 0) word(slot, guess_word(step, i) + round) = token;
  }
  for (int i = 0; i < count; ++i) {
    const int guesses = guesses_after(step, i);
    if (guesses == 0) continue;
    const int slot = step.sequences[step.outputs[i].sequence].slot;
    const auto draft = std::span(plain.tokens).subspan(step.outputs[i].row + 1, guesses);
    int accepted = 0;
    while (accepted < guesses && result.outputs[i + accepted].token == draft[accepted]) ++accepted;
    word(slot, kAcceptedWord) = accepted;
    word(slot, kLastSampledWord) = std::max(result.outputs[i + accepted].token, 0);
  }
}

}  // namespace lanner
