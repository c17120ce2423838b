#version 460
// Repeat: a thread for each column of each copy.

#include "common.glsl"
#include "activation.glsl"

layout(push_constant) uniform Arguments { RepeatArguments p; };

void main() {
  const uint row = gl_WorkGroupID.x, copy = gl_WorkGroupID.z;
  const uint column = gl_WorkGroupID.y * kThreads + THREAD, at = copy * p.width + column;
  if (column >= p.width) return;
  precise float y = Floats(row_at(p.source, row, p.source_stride)).at[column] * p.scale;
  if (p.gates != 0) {
    const float gate = Floats(row_at(p.gates, row, p.gate_stride)).at[copy];
    y = activate(p.activation, vec4(gate), vec4(y)).x;
  }
  if (p.residual != 0) y += Floats(row_at(p.residual, row, p.residual_stride)).at[at];
  Floats(row_at(p.result, row, gl_NumWorkGroups.z * p.width)).at[at] = y;
}
