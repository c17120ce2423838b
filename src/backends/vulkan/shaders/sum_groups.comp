#version 460
// SumGroups: a thread for each column of a sum across groups, and a workgroup for a sum within one.

#include "common.glsl"
#include "reduce.glsl"

layout(constant_id = 3) const bool kAcross = true;
layout(push_constant) uniform Arguments { SumArguments p; };

void main() {
  const uint row = gl_WorkGroupID.x;
  Floats x = Floats(row_at(p.source, row, p.source_stride));
  precise float sum = 0;
  if (kAcross) {
    const uint column = gl_WorkGroupID.y * kThreads + THREAD;
    if (column >= p.group) return;
    for (uint i = 0; i < p.groups; ++i) sum += x.at[i * p.group + column];
    Floats(row_at(p.result, row, p.group)).at[column] = sum;
  } else {
    for (uint i = THREAD; i < p.group; i += kThreads) sum += x.at[gl_WorkGroupID.y * p.group + i];
    sum = workgroup_sum(sum);
    if (THREAD == 0) Floats(row_at(p.result, row, p.groups)).at[gl_WorkGroupID.y] = sum;
  }
}
