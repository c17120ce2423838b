#pragma once

#include "backends/cuda/kernels/queue.h"
#include "backends/cuda/kernels/values.h"
#include "program/step.h"

namespace lanner::cuda {

struct LogitBias {
  Token token;
  float bias;
};

// A StepOutput, for the device.
struct OutputInfo {
  Sampling sampling;
  int slot, position;
  Token score;
  int top_logprobs;
  const LogitBias* bias_list;
  int biases;
  int uncounted;  // these tokens follow its biases
  bool provisional;
  int guesses, guess_word;  // see guesses_after and guess_word in backends/common/step_tables.h
};

struct SampledOutput {
  Token token;
  float logprob;
  TokenLogprob top[kMaxTopLogprobs];
};

// The vocabulary is summarized in runs, so that later passes can skip most of it.
inline constexpr int kRunTokens = 256;
inline constexpr int kMaxRuns = 4096;
struct RunSummary {
  float raw_largest, raw_mass;  // of the model's own logits
  float largest, mass;          // after bias, penalties and mask; the mass at the temperature
  float best_score;             // with noise; not kept by a run that cannot have the winner
  Token best;
};

// A token's uses in the output, and a flag for its being in the prompt.
using TokenCount = uint32_t;
inline constexpr TokenCount kInPrompt = 1U << 31;

struct Sample {
  Floats logits;
  float* adjusted;  // [output][vocabulary], written where anything changes a logit
  int vocabulary;
  const OutputInfo* outputs;
  // Null, or host memory with a row of 1 + vocabulary / 32 words for each output: whether it has a
  // mask, then the mask.
  const uint32_t* masks;
  TokenCount* counts;  // [slot][vocabulary]
  int32_t* slot_words;
  RunSummary* runs;
  SampledOutput* results;  // host memory
};

constexpr int mask_row_words(int vocabulary) { return 1 + (vocabulary + 31) / 32; }

void launch_sample(Queue& queue, const Sample& sample, int outputs);

}  // namespace lanner::cuda
