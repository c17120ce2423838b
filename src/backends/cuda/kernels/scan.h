#pragma once

#include "backends/cuda/kernels/recurrent.h"

namespace lanner::cuda {

// A SelectiveScan op. The state is [head][column][key], both padded with zeros.
struct Scan {
  const RowInfo* rows;
  const DeltaRun* runs;  // one for each sequence
  Floats queries, keys, values, steps, out;
  int groups, heads, key_size, value_size;
  const float *rates, *step_biases, *skips;
  StatePool states;

  constexpr int padded_key_size() const { return key_size <= 128 ? 128 : kMaxDeltaHeadSize; }
  constexpr int column_blocks() const {
    return (value_size + kDeltaBlockColumns - 1) / kDeltaBlockColumns;
  }
  constexpr int64_t state_floats() const {
    return int64_t{heads} * column_blocks() * kDeltaBlockColumns * padded_key_size();
  }
};
void launch_scan(Queue& queue, const Scan& scan, int runs, int rows);

}  // namespace lanner::cuda
