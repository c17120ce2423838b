#version 460
// Readies a row for multiply_tiles or multiply_slices: times the norm's gain, scaled into f16's
// range, and laid out as [16 columns][row]. Its factor undoes that scale and applies the norm's.

#include "common.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Arguments { ProductArguments p; };

Piece times_gain(Piece x, uint first) { return matrixCompMult(x, load_gain(p.gain, first)); }

void main() {
  const uint row = gl_WorkGroupID.x, pieces = 4 * ceil_div(p.inputs, kChunkColumns);
  const Address source = row_at(p.source, row, p.source_stride);
  float largest = 1e-30, squares = 0;
  for (uint i = THREAD; i < pieces; i += kThreads) {
    const Piece x = load_piece(source, 8 * i, p.inputs);
    squares = add_dot(squares, x, x);
    largest = max(largest, largest_magnitude(times_gain(x, 8 * i)));
  }
  const float scale = 16384 / workgroup_max(largest);
  float factor = 1 / scale;
  if (p.epsilon != kNoNorm)
    factor *= inversesqrt(workgroup_sum(squares) / float(p.inputs) + p.epsilon);
  if (THREAD == 0) Floats(p.factors).at[row] = factor;
  for (uint i = THREAD; i < pieces; i += kThreads) {
    const Piece x = times_gain(load_piece(source, 8 * i, p.inputs), 8 * i);
    Quads(p.result + Address(i / 2) * (32 * p.rows)).at[2 * row + i % 2] = to_f16(x * scale);
  }
}
