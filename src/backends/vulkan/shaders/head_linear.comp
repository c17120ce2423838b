#version 460
// HeadLinear, in float32. A thread has one output of a head, for a few rows.

#include "common.glsl"
#include "weights.glsl"

layout(push_constant) uniform Arguments { HeadLinearArguments p; };

void main() {
  share_grid(p.grid);
  const uint head = gl_WorkGroupID.z, first_row = gl_WorkGroupID.x * kHeadLinearRows;
  const uint index = gl_WorkGroupID.y * kThreads + THREAD, chunks = ceil_div(p.inputs, kChunkColumns);
  if (index >= p.outputs) return;
  const WeightRow weights =
      weight_row(p.weights, chunks, head * ceil_div(p.outputs, kBandRows) * kBandRows + index);
  float sums[kHeadLinearRows];
  UNROLLED for (uint r = 0; r < kHeadLinearRows; ++r) sums[r] = 0;
  for (uint c = 0; c < chunks; ++c) {
    Chunk chunk;
    load_chunk(weights, c, chunk);
    const Scales scales = scales_of(chunk);
    UNROLLED for (uint i = 0; i < 4; ++i) {
      const Piece w = floats_of(chunk, scales, i);
      UNROLLED for (uint r = 0; r < kHeadLinearRows; ++r) {
        const Address row = row_at(p.source, min(first_row + r, p.rows - 1), p.source_stride);
        const Piece x = load_piece(row + 4 * head * p.inputs, c * kChunkColumns + 8 * i, p.inputs);
        sums[r] = add_dot(sums[r], w, x);
      }
    }
  }
  UNROLLED for (uint r = 0; r < kHeadLinearRows; ++r) {
    if (first_row + r >= p.rows) break;
    const Address row = row_at(p.result, first_row + r, gl_NumWorkGroups.z * p.outputs);
    Floats(row).at[head * p.outputs + index] = sums[r];
  }
}
