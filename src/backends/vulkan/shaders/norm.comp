#version 460
// Norm, NormResidual and GatedNorm: a workgroup for each row, or each head of one.

#include "common.glsl"
#include "activation.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Arguments { NormArguments p; };

void main() {
  const uint row = gl_WorkGroupID.x, offset = 4 * gl_WorkGroupID.y * p.width;
  Floats x = Floats(row_at(p.source, row, p.source_stride) + offset);
  float mean = 0, squares = 0;
  if (p.centered != 0) {
    for (uint i = THREAD; i < p.width; i += kThreads) mean += x.at[i];
    mean = workgroup_sum(mean) / float(p.width);
  }
  for (uint i = THREAD; i < p.width; i += kThreads) {
    squares = fma(x.at[i] - mean, x.at[i] - mean, squares);
  }
  const float factor = inversesqrt(workgroup_sum(squares) / float(p.width) + p.epsilon);
  for (uint i = THREAD; i < p.width; i += kThreads) {
    float y = (x.at[i] - mean) * factor;
    if (p.gain != 0) y *= Floats(p.gain).at[gl_WorkGroupID.y * p.gain_step + i];
    if (p.bias != 0) y += Floats(p.bias).at[i];
    if (p.gate != 0) {
      const float gate = Floats(row_at(p.gate, row, p.gate_stride) + offset).at[i];
      y = activate(p.activation, vec4(gate), vec4(y)).x;
    }
    if (p.residual != 0) y += Floats(row_at(p.residual, row, p.residual_stride)).at[i];
    Floats(row_at(p.result, row, p.result_stride) + offset).at[i] = y * p.scale;
  }
}
