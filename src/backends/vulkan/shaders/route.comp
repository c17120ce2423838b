#version 460
// A workgroup routes one row. An expert's rank is the number that beat it, so nothing is sorted.
// A row of routes is the experts' indices among those held, best first, and then their weights.

#include "common.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Arguments { RouteArguments p; };

shared float logits[kMaxExperts];
shared uint chosen[kMaxExperts];

void main() {
  const uint row = gl_WorkGroupID.x;
  for (uint e = THREAD; e < p.experts; e += kThreads) {
    const float logit = Floats(row_at(p.logits, row, p.logits_stride)).at[e];
    logits[e] = (floatBitsToUint(logit) & 0x7fffffffu) > 0x7f800000u ? -INFINITY : logit;
  }
  barrier();
  for (uint e = THREAD; e < p.experts; e += kThreads) {
    const float own = logits[e];
    uint rank = 0;
    for (uint rival = 0; rival < p.experts; ++rival) {
      rank += uint(rival < e ? logits[rival] >= own : logits[rival] > own);
    }
    chosen[rank] = e;
  }
  barrier();
  const float best = logits[chosen[0]];
  float total = 0;
  for (uint rank = THREAD; rank < (p.renormalize != 0 ? p.count : p.experts); rank += kThreads) {
    total += exp(logits[chosen[rank]] - best);
  }
  total = workgroup_sum(total);
  const Address routes = row_at(p.routes, row, 2 * p.count);
  for (uint rank = THREAD; rank < p.count; rank += kThreads) {
    const uint e = chosen[rank];
    const float scale = p.expert_scales != 0 ? Floats(p.expert_scales).at[e] : 1;
    Words(routes).at[rank] = e - p.first_held < p.held ? e - p.first_held : kAbsentExpert;
    Floats(routes).at[p.count + rank] = exp(logits[e] - best) / total * scale;
  }
}
