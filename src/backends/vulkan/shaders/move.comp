#version 460
// Keep, Recall and PickColumns: a thread moves one float.

#include "common.glsl"

layout(push_constant) uniform Arguments { MoveArguments p; };

float source_at(uint row, uint column) {
  return Floats(row_at(p.source, row, p.source_stride)).at[column];
}

void main() {
  const uint row = gl_WorkGroupID.x, column = gl_WorkGroupID.y * kThreads + THREAD;
  if (column >= p.width) return;
  RowInfos rows = RowInfos(p.rows);
  Address kept = 0;
  if (p.places != 0) kept = Addresses(p.places).at[2 * rows.at[row].row];
  if (p.result == 0) {
    if (kept != 0) Floats(kept).at[column] = source_at(row, column);
    return;
  }
  float x = 0;
  if (p.columns != 0) {
    const float source = Floats(p.columns).at[column];
    x = p.absent;
    if (source >= 0) x = source_at(row, uint(source));
  } else if (p.source != 0 && rows.at[row].position > rows.at[row].sequence_start) {
    x = source_at(row - 1, column);
  } else if (kept != 0) {
    x = Floats(kept).at[column];
  }
  Floats(row_at(p.result, row, p.width)).at[column] = x;
}
