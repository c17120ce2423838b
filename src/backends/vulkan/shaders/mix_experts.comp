#version 460
// Adds a row's experts' answers by their weights, best first, then the shared expert's, and then the
// residual. A thread has one column, and no load waits for another.

#include "common.glsl"
#include "activation.glsl"

layout(constant_id = 3) const uint kCount = 1;
layout(push_constant) uniform Arguments { MixArguments p; };

void main() {
  const uint row = gl_WorkGroupID.x, column = gl_WorkGroupID.y * kThreads + THREAD;
  if (column >= p.width) return;
  const Address routes = row_at(p.routes, row, 2 * kCount);
  float residual = 0, shared_answer = 0, shared_logit = 80;  // whose sigmoid is 1
  if (p.residual != 0) residual = Floats(row_at(p.residual, row, p.residual_stride)).at[column];
  if (p.shared_answer != 0) {
    shared_answer = Floats(row_at(p.shared_answer, row, p.width)).at[column];
    if (p.shared_logit != 0) shared_logit = Floats(row_at(p.shared_logit, row, p.logit_stride)).at[0];
  }
  precise float sum = 0;
  for (uint rank = 0; rank < kCount; ++rank) {
    const float answer = Floats(row_at(p.answers, row * kCount + rank, p.width)).at[column];
    const float added = fma(answer, Floats(routes).at[kCount + rank], sum);
    sum = mix(added, sum, Words(routes).at[rank] == kAbsentExpert);
  }
  sum += times_sigmoid(vec4(shared_answer), vec4(shared_logit)).x;
  Floats(row_at(p.result, row, p.width)).at[column] = sum + residual;
}
