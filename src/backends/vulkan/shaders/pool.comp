#version 460
// A thread sums one column of a sequence's rows, in order, so no batch changes the result.

#include "common.glsl"

layout(push_constant) uniform Arguments { PoolArguments p; };

void main() {
  const uint picked = gl_WorkGroupID.x, column = gl_WorkGroupID.y * kThreads + THREAD;
  if (column >= p.width) return;
  RowInfos rows = RowInfos(p.rows);
  const int start = rows.at[picked].sequence_start, count = rows.at[picked].sequence_end - start;
  const int first = rows.at[picked].row - (rows.at[picked].position - start);
  precise float sum = 0;
  for (int i = 0; i < count; ++i) {
    sum += Floats(row_at(p.source, first + i, p.source_stride)).at[column];
  }
  Floats(row_at(p.result, picked, p.width)).at[column] = sum / count;
}
