#version 460
// Readies a row for the products on f16: times the norm's gain, and scaled into f16's range. Its
// factor undoes that scale and applies the norm's.

#include "common.glsl"
#include "product_interface.h"
#include "staging.glsl"

layout(constant_id = 3) const bool kForDirect = false;
layout(constant_id = 4) const uint kLargest = 16384;
layout(push_constant) uniform Arguments { ProductArguments p; };

// A short step waits for this shader, so a thread keeps its first pieces and meets one barrier.
const uint kKept = 2;
shared vec2 of_subgroups[kSubgroups];
float largest = 1e-30, squares = 0;

Piece load(uint i) {
  if (8 * i >= p.inputs) return kZeros;
  const Piece x = load_piece(row_at(p.source, gl_WorkGroupID.x, p.source_stride), 8 * i, p.inputs);
  const Piece y = matrixCompMult(x, load_gain(p.gain, 8 * i));
  squares = add_dot(squares, x, x);
  largest = max(largest, largest_magnitude(y));
  return y;
}

void store(uint i, Piece x) {
  Quads(staged_piece(p.result, p.rows, gl_WorkGroupID.x, i, kForDirect)).at[0] = to_f16(x);
}

void main() {
  const uint pieces = ceil_div(p.inputs, kStepColumns) * kStepColumns / 8;
  Piece kept[kKept];
  UNROLLED for (uint j = 0; j < kKept; ++j) kept[j] = load(j * kThreads + THREAD);
  for (uint i = kKept * kThreads + THREAD; i < pieces; i += kThreads) load(i);

  of_subgroups[gl_SubgroupID] = vec2(subgroupMax(largest), subgroupAdd(squares));
  barrier();
  squares = 0;
  for (uint i = gl_SubgroupInvocationID; i < kSubgroups; i += kLanes) {
    largest = max(largest, of_subgroups[i].x);
    squares += of_subgroups[i].y;
  }
  const float scale = float(kLargest) / subgroupMax(largest);
  float factor = 1 / scale;
  if (p.epsilon != kNoNorm) factor *= inversesqrt(subgroupAdd(squares) / float(p.inputs) + p.epsilon);

  if (THREAD == 0) store_factor(p.result, p.rows, gl_WorkGroupID.x, 8 * pieces, factor);
  UNROLLED for (uint j = 0; j < kKept; ++j) {
    if (j * kThreads + THREAD < pieces) store(j * kThreads + THREAD, kept[j] * scale);
  }
  for (uint i = kKept * kThreads + THREAD; i < pieces; i += kThreads) store(i, load(i) * scale);
}
