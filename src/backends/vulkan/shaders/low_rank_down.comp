#version 460
// A row, normalized if asked, times a few ranks of its adapter. In float32.

#include "common.glsl"
#include "reduce.glsl"
#include "low_rank.glsl"

void main() {
  const uvec4 place = own_place();
  const uint first_rank = gl_WorkGroupID.y * kRanksInGroup, pieces = padded(p.inputs) / 8;
  // A workgroup with nothing to do still meets the barriers, and may load from the first rank.
  const bool is_busy = first_rank < place.x * 16;
  Quads weights = Quads(PART.places + 16 * Address(place.y + (is_busy ? first_rank * pieces : 0)));
  const Address row = row_at(p.values, gl_WorkGroupID.x, p.stride);
  float sums[kRanksInGroup], squares = 0;
  UNROLLED for (uint r = 0; r < kRanksInGroup; ++r) sums[r] = 0;
  for (uint i = THREAD; is_busy && 8 * i < p.inputs; i += kThreads) {
    Piece x = load_piece(row, 8 * i, p.inputs);
    squares = add_dot(squares, x, x);
    x = matrixCompMult(x, load_gain(p.gain, 8 * i));
    UNROLLED for (uint r = 0; r < kRanksInGroup; ++r) {
      sums[r] = add_dot(sums[r], from_bf16(weights.at[r * pieces + i]), x);
    }
  }
  const float factor =
      p.epsilon == kNoNorm ? 1 : inversesqrt(workgroup_sum(squares) / p.inputs + p.epsilon);
  UNROLLED for (uint r = 0; r < kRanksInGroup; ++r) {
    const float sum = workgroup_sum(sums[r]);
    if (is_busy && THREAD == 0) Floats(own_ranks()).at[first_rank + r] = sum * factor;
  }
}
