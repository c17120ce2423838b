#version 460
// Activate, Combine and PickRows.

#include "common.glsl"
#include "activation.glsl"

layout(push_constant) uniform Arguments { PointwiseArguments p; };

void main() {
  const uint row = gl_WorkGroupID.x, first = 8 * (gl_WorkGroupID.y * kThreads + THREAD);
  if (first >= p.width) return;
  const uint a_row = p.picks != 0 ? RowInfos(p.rows).at[row].row : row;
  Piece y = load_piece(row_at(p.a, a_row, p.a_stride), first, p.width);
  Piece factor = kZeros + 1;
  if (p.one_factor != 0) {
    factor *= Floats(row_at(p.factor, row, p.b_stride)).at[0];
  } else if (p.factor != 0) {
    factor = load_piece(row_at(p.factor, row, p.b_stride), first, p.width);
  }
  y = Piece(activate(p.activation, y[0], factor[0]), activate(p.activation, y[1], factor[1]));
  if (p.addend != 0) y += load_piece(row_at(p.addend, row, p.b_stride), first, p.width);
  store_piece(row_at(p.result, row, p.width), first, p.width, y * p.scale);
}
