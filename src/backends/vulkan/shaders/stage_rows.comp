#version 460
// Readies a row for the products on f16: times the norm's gain, and scaled into f16's range. Its
// factor undoes that scale and applies the norm's. The layout is [16 columns][row], or for
// multiply_direct [step][piece of a chunk][row][chunk].

#include "common.glsl"
#include "product_interface.h"
#include "reduce.glsl"

layout(constant_id = 3) const bool kForDirect = false;
layout(constant_id = 4) const uint kLargest = 16384;
layout(push_constant) uniform Arguments { ProductArguments p; };

Piece times_gain(Piece x, uint first) {
  return first < p.inputs ? matrixCompMult(x, load_gain(p.gain, first)) : kZeros;
}

void main() {
  const uint row = gl_WorkGroupID.x, pieces = ceil_div(p.inputs, kStepColumns) * kStepColumns / 8;
  const Address source = row_at(p.source, row, p.source_stride);
  float largest = 1e-30, squares = 0;
  for (uint i = THREAD; i < pieces; i += kThreads) {
    const Piece x = load_piece(source, 8 * i, p.inputs);
    squares = add_dot(squares, x, x);
    largest = max(largest, largest_magnitude(times_gain(x, 8 * i)));
  }
  const float scale = float(kLargest) / workgroup_max(largest);
  float factor = 1 / scale;
  if (p.epsilon != kNoNorm)
    factor *= inversesqrt(workgroup_sum(squares) / float(p.inputs) + p.epsilon);
  if (THREAD == 0) Floats(row_at(p.result, p.rows, 4 * pieces)).at[row] = factor;
  for (uint i = THREAD; i < pieces; i += kThreads) {
    const uvec4 x = to_f16(times_gain(load_piece(source, 8 * i, p.inputs), 8 * i) * scale);
    if (kForDirect) {
      Quads(p.result + Address(i / 16 * 4 + i % 4) * (64 * p.rows)).at[4 * row + i / 4 % 4] = x;
    } else {
      Quads(p.result + Address(i / 2) * (32 * p.rows)).at[2 * row + i % 2] = x;
    }
  }
}
