#pragma once

#include "backends/suite/cases.h"

// Small models with the structure of real ones, in which backends and fusion meet whole blocks.

namespace lanner::suite {

inline constexpr int kToyVocabulary = 1003;

// With `head_norms`, as Qwen3. `tied` is the format of the embedding, V and down.
Program toy_llama(Format format, Format tied, int layers, bool head_norms);
Program toy_gpt2(Format format, int layers);
// A windowed layer, then a full one.
Program toy_gpt_oss();
// A windowed layer, a full one whose keys are its values, and one that reads the first's cache on
// picked rows. With `experts`, they run beside the first layer's MLP.
Program toy_gemma(Format format, bool experts);

// The op suite's cases of these models, which only the tests run.
void add_model_cases(Cases& cases);

}  // namespace lanner::suite
