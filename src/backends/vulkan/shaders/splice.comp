#version 460
// A thread takes eight columns of a row, from the source or from the row's own floats.

#include "common.glsl"

layout(push_constant) uniform Arguments { SpliceArguments p; };

void main() {
  const uint row = gl_WorkGroupID.x, first = 8 * (gl_WorkGroupID.y * kThreads + THREAD);
  if (first >= p.width) return;
  Piece y = load_piece(row_at(p.source, row, p.source_stride), first, p.width);
  const Address own = RowInfos(p.rows).at[row].spliced;
  if (own != 0) y = load_piece(own + 4 * p.first, first, p.width) + (p.adds != 0 ? y : kZeros);
  store_piece(row_at(p.result, row, p.width), first, p.width, y);
}
