#version 460
// Adds a row's experts' answers by their weights, best first, and then the residual.

#include "common.glsl"

layout(push_constant) uniform Arguments { MixArguments p; };

void main() {
  const uint row = gl_WorkGroupID.x, first = 8 * (gl_WorkGroupID.y * kThreads + THREAD);
  if (first >= p.width) return;
  Floats routes = Floats(row_at(p.routes, row, 2 * p.count));
  Piece sum = kZeros;
  for (uint rank = 0; rank < p.count; ++rank) {
    if (Words(routes).at[rank] == kAbsentExpert) continue;
    const Address answer = row_at(p.answers, row * p.count + rank, p.width);
    sum = add_scaled(sum, load_piece(answer, first, p.width), routes.at[p.count + rank]);
  }
  if (p.residual != 0)
    sum += load_piece(row_at(p.residual, row, p.residual_stride), first, p.width);
  store_piece(row_at(p.result, row, p.width), first, p.width, sum);
}
