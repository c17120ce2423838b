#pragma once

#include "backends/cuda/kernels/recurrent/recurrent.h"

namespace lanner::cuda {

// A SelectiveScan op. The state is [head][column][key], both padded with zeros.
struct Scan {
  const RowInfo* rows;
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
  constexpr float* state_column(int slot, int head, int column) const {
    return states.data + slot * states.stride +
           (int64_t{head} * column_blocks() * kDeltaBlockColumns + column) * padded_key_size();
  }
};

// Row by row in float32: for decode, and for any row that must not depend on its batch.
struct ScanRows {
  Scan scan;
  const DeltaRun* runs;
};
void launch_scan_rows(Queue& queue, const ScanRows& task, int runs, int rows);

// A chunk at a time on the tensor cores: for prefill.
struct ScanChunks {
  Scan scan;
  const DeltaRun* runs;
  const DeltaChunk* chunks;
  uint8_t* prepared;  // prepared_chunk_bytes() for each chunk
};
bool can_go_in_chunks(const Scan& scan);
int64_t prepared_chunk_bytes(const Scan& scan);
void launch_scan_chunks(Queue& queue, const ScanChunks& task, int runs, int chunks);

}  // namespace lanner::cuda
