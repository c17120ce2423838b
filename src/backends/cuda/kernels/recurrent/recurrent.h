#pragma once

#include "backends/cuda/kernels/queue.h"
#include "backends/cuda/kernels/values.h"

// Ops that carry a float32 state along a sequence. An earlier step wrote it, so a kernel may fetch
// it before its other inputs exist.

namespace lanner::cuda {

// One op's state, in every slot.
struct StatePool {
  float* data;
  int64_t stride;
};

// The state is [taps - 1][width], oldest first.
struct Convolution {
  const RowInfo* rows;
  Floats in, out;
  int width;
  const float* weights;  // [taps][width]
  int taps;
  const float* bias;  // may be null
  bool silu;
  StatePool states;
};
// The first `decodes` sequences have a row each.
void launch_convolution(Queue& queue, const Convolution& convolution, int rows, int sequences,
                        int decodes);

// A sequence's rows in a step, and if the chunked kernels take it, its chunks.
struct DeltaRun {
  int first_row, rows;
  int first_chunk, chunks;
};

// Consecutive rows of one sequence, of which only the last may save the state.
inline constexpr int kDeltaChunkRows = 32;
struct DeltaChunk {
  int first_row, rows;
};
// A sequence whose chunks would on average be shorter than this goes row by row.
inline constexpr int kLeastDeltaChunkRows = 24;

// The columns of a head's state do not depend on each other. A block takes this many.
inline constexpr int kDeltaBlockColumns = 32;
inline constexpr int kChunkedKeySize = 128;

// The state is [value head][column][key], both padded with zeros.
struct Delta {
  const RowInfo* rows;
  Floats queries, keys, values, decay, strength, out;
  int key_heads, value_heads, key_size, value_size;
  const float *rates, *decay_biases;
  StatePool states;

  constexpr int padded_key_size() const {
    return key_size <= kChunkedKeySize ? kChunkedKeySize : kMaxDeltaHeadSize;
  }
  constexpr int column_blocks() const {
    return (value_size + kDeltaBlockColumns - 1) / kDeltaBlockColumns;
  }
  constexpr int64_t state_floats() const {
    return int64_t{value_heads} * column_blocks() * kDeltaBlockColumns * padded_key_size();
  }
};

// A GatedNorm op.
struct HeadGate {
  Floats in, gate;
  int head_size, heads;
  RmsNorm norm;
  Curve curve;
  Target out;  // an operand only with no norm and no padding
};
void launch_head_gate(Queue& queue, const HeadGate& gate, int rows);

// Row by row in float32: for decode, and for any row that must not depend on its batch.
struct DeltaRows {
  Delta delta;
  const DeltaRun* runs;
  HeadGate gate = {};  // applied if it has heads; needs Hopper, and several blocks a head
};
void launch_delta_rows(Queue& queue, const DeltaRows& task, int runs, int rows);

// A chunk at a time on the tensor cores: for prefill.
struct DeltaChunks {
  Delta delta;
  const DeltaRun* runs;
  const DeltaChunk* chunks;
  uint8_t* prepared;  // prepared_chunk_bytes() for each chunk and value head
};
bool can_go_in_chunks(const Delta& delta);
int prepared_chunk_bytes();
void launch_delta_chunks(Queue& queue, const DeltaChunks& task, int runs, int chunks);

}  // namespace lanner::cuda
