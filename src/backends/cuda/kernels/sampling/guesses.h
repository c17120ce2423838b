#pragma once

#include "backends/common/kept_rows.h"
#include "backends/common/slot_words.h"
#include "backends/cuda/kernels/sampling/sample.h"

// What lets a draft be checked, and the next one be made, before the host has seen either.

namespace lanner::cuda {

// Sets the accepted guesses and the last sample of each slot whose draft has just been sampled.
struct Acceptance {
  const RowInfo* picked;
  const OutputInfo* outputs;
  const SampledOutput* results;
  int32_t* slot_words;
};
void launch_acceptance(Queue& queue, const Acceptance& acceptance, int outputs);

// Brings a step's tables from the round before to this one; see Step::rounds.
struct RoundStart {
  RowInfo *all, *picked;
  OutputInfo* outputs;
  RowPlaces* places;  // it may be null
  const MovingRow* moving;
  const int32_t* slot_words;
  int rows, picked_rows;
  int round, stride;
};
void launch_round_start(Queue& queue, const RoundStart& start);

}  // namespace lanner::cuda
