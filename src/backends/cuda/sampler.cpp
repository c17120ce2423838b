#include "backends/cuda/sampler.h"

#include <algorithm>

#include "base/sizes.h"

namespace lanner::cuda {

// Every part is a whole number of 4-byte words.
int64_t Sampler::device_bytes(const Limits& limits, int vocabulary) {
  const int64_t runs = int64_t{limits.outputs} * ceil_div(vocabulary, kRunTokens);
  return runs * int64_t{sizeof(RunSummary)} +
         4 * (int64_t{limits.outputs + limits.sequences} * vocabulary + limits.sequences);
}

Sampler::Sampler(const Limits& limits, int vocabulary)
    : outputs_(limits.outputs),
      device_(allocate_device(device_bytes(limits, vocabulary), "sampling state")),
      results_(allocate_pinned(2 * int64_t{sizeof(SampledOutput)} * limits.outputs)),
      masks_(allocate_pinned(int64_t{8} * limits.outputs * mask_row_words(vocabulary))) {
  if (vocabulary > kMaxRuns * kRunTokens) {
    fail("the CUDA backend samples from at most {} tokens, not {}", kMaxRuns * kRunTokens,
         vocabulary);
  }
  planned_.vocabulary = vocabulary;
  planned_.adjusted = reinterpret_cast<float*>(device_.get());
  planned_.counts =
      reinterpret_cast<TokenCount*>(planned_.adjusted + int64_t{limits.outputs} * vocabulary);
  planned_.last_sampled =
      reinterpret_cast<Token*>(planned_.counts + int64_t{limits.sequences} * vocabulary);
  planned_.runs = reinterpret_cast<RunSummary*>(planned_.last_sampled + limits.sequences);
}

SampledOutput* Sampler::results_of(int set) const {
  return reinterpret_cast<SampledOutput*>(results_.get()) + int64_t{set} * outputs_;
}

void Sampler::reset_counts(cudaStream_t stream, int slot, const StepOutput& output) {
  std::vector<TokenCount> counts(planned_.vocabulary);
  for (int i = 0; i < std::ssize(output.history); ++i) {
    TokenCount& count = counts[output.history[i]];
    count = i < output.prompt_tokens ? count | kInPrompt : count + 1;
  }
  // A copy from pageable memory has read its source when it returns.
  check(cudaMemcpyAsync(planned_.counts + int64_t{slot} * planned_.vocabulary, counts.data(),
                        counts.size() * sizeof(TokenCount), cudaMemcpyHostToDevice, stream),
        "copying penalty counts");
}

const uint32_t* Sampler::copy_masks(std::span<const TokenMask> masks, int set) {
  if (std::ranges::all_of(masks, &TokenMask::empty)) return nullptr;
  const size_t words = mask_row_words(planned_.vocabulary);
  uint32_t* first = reinterpret_cast<uint32_t*>(masks_.get()) + words * set * outputs_;
  uint32_t* row = first;
  for (const TokenMask& mask : masks) {
    row[0] = !mask.empty();
    std::copy_n(mask.begin(), std::min(mask.size(), words - 1), row + 1);
    row += words;
  }
  return first;
}

void Sampler::launch(Queue& queue, cudaStream_t stream, const Frame& frame, Floats logits,
                     std::span<const TokenMask> masks, int set) {
  for (const StepOutput& output : frame.step->outputs) {
    if (output.history.empty()) continue;
    reset_counts(stream, frame.step->sequences[output.sequence].slot, output);
    queue.fence();
  }
  Sample sample = planned_;
  sample.logits = logits;
  sample.outputs = frame.outputs;
  sample.biases = frame.biases;
  sample.masks = copy_masks(masks, set);
  sample.results = results_of(set);
  launch_sample(queue, sample, frame.picked.count);
}

void Sampler::collect(const Step& step, int set, std::vector<OutputResult>& results) const {
  results.resize(step.outputs.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const SampledOutput& sampled = results_of(set)[i];
    results[i].token = sampled.token;
    results[i].logprob = sampled.logprob;
    results[i].top.assign(sampled.top, sampled.top + std::clamp(step.outputs[i].top_logprobs, 0,
                                                                planned_.vocabulary));
  }
}

}  // namespace lanner::cuda
