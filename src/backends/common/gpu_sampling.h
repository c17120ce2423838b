#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "backends/common/step_tables.h"

// The host's side of sampling on a GPU.

namespace lanner {

// A token's penalty count is its uses in the output, with this bit set if the prompt has it.
inline constexpr uint32_t kPromptBit = 1U << 31;

// Sets the count of every token of the vocabulary from StepOutput::history.
inline void count_history(const StepOutput& output, std::span<uint32_t> counts) {
  std::ranges::fill(counts, 0);
  for (int i = 0; i < std::ssize(output.history); ++i) {
    uint32_t& count = counts[output.history[i]];
    count = i < output.prompt_tokens ? count | kPromptBit : count + 1;
  }
}

inline bool allow_all_tokens(std::span<const TokenMask> masks) {
  return std::ranges::all_of(masks, &TokenMask::empty);
}

// `row` has a bit for each token of the vocabulary. Those past the end of the mask are forbidden.
inline void expand_mask(TokenMask mask, std::span<uint32_t> row) {
  const auto rest = std::copy_n(mask.begin(), std::min(mask.size(), row.size()), row.begin());
  std::fill(rest, row.end(), mask.empty() ? ~0U : 0);
}

// Reads what the kernels wrote for each output. `top_of(sampled, rank)` gives a TokenLogprob.
template <class Sampled, class TopOf>
void collect_samples(const Step& step, int vocabulary, const Sampled* sampled, const TopOf& top_of,
                     std::vector<OutputResult>& results) {
  results.resize(result_count(step));
  for (size_t i = 0; i < results.size(); ++i) {
    OutputResult& result = results[i];
    result.token = static_cast<Token>(sampled[i].token);
    result.logprob = sampled[i].logprob;
    const int wanted =
        result.token == kNoToken ? 0 : step.outputs[i % step.outputs.size()].top_logprobs;
    result.top.resize(std::clamp(wanted, 0, vocabulary));
    for (size_t rank = 0; rank < result.top.size(); ++rank) {
      result.top[rank] = top_of(sampled[i], rank);
    }
  }
}

}  // namespace lanner
