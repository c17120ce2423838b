#version 460
// Ends a product whose columns were cut in `parts`. The source has their sums: [part][row][output].

#include "common.glsl"
#include "product.glsl"

void main() {
  const uint row = gl_WorkGroupID.x, first = 8 * (gl_WorkGroupID.y * kThreads + THREAD);
  if (first >= p.outputs) return;
  Piece total = kZeros;
  for (uint part = 0; part < p.parts; ++part) {
    Vectors sums = Vectors(row_at(p.source, part * p.rows + row, p.source_stride) + 4 * first);
    total += Piece(sums.at[0], sums.at[1]);
  }
  finish(row, 0, first, total);
}
