#version 460
// Adds to a product's result what the ranks give. A thread has one output of one row.

#include "common.glsl"
#include "low_rank.glsl"

void main() {
  const uvec4 place = own_place();
  const uint index = gl_WorkGroupID.y * kThreads + THREAD;
  if (place.x == 0 || index >= PART.outputs) return;
  Quads weights = Quads(PART.places + 16 * Address(place.z));
  Vectors ranks = Vectors(own_ranks());
  float sum = 0;
  for (uint i = 0; i < 2 * place.x; ++i) {
    const uvec4 eight = weights.at[(i / 2 * padded(PART.outputs) + index) * 2 + i % 2];
    sum = add_dot(sum, from_bf16(eight), Piece(ranks.at[2 * i], ranks.at[2 * i + 1]));
  }
  Floats(row_at(p.values, gl_WorkGroupID.x, p.stride)).at[PART.first_column + index] += sum;
}
