#version 460
// A subgroup routes one row, with the logits in its registers. A row of routes is the experts'
// indices among those held, best first, and then their weights.

#include "common.glsl"

layout(constant_id = 3) const uint kExperts = 1;
layout(constant_id = 4) const uint kGroups = 1;
layout(constant_id = 5) const uint kKeptGroups = 1;
layout(constant_id = 6) const uint kLeaders = 1;
layout(push_constant) uniform Arguments { RouteArguments p; };

const uint kEach = (kExperts + kLanes - 1) / kLanes;
#define LANE gl_SubgroupInvocationID

shared uint chosen[kExperts];
shared float masses[kExperts];

// Integers in the order of the floats, all above 0. A NaN counts as -infinity.
uint key_of(float logit) {
  uint bits = floatBitsToUint(logit);
  if ((bits & 0x7fffffffu) > 0x7f800000u) bits = 0xff800000u;
  return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

float logit_of(uint key) { return uintBitsToFloat(key >= 0x80000000u ? key ^ 0x80000000u : ~key); }

float logit_at(uint expert) {
  return Floats(row_at(p.logits, gl_WorkGroupID.x, p.logits_stride)).at[expert];
}

uint rank_key(uint expert) {
  return key_of(logit_at(expert) + (p.biases != 0 ? Floats(p.biases).at[expert] : 0));
}

const uint kGroupSize = kExperts / kGroups;
shared uint group_keys[kGroups];

void rank_groups() {
  for (uint group = LANE; group < kGroups; group += kLanes) {
    uint best = 0, second = 0;
    ROLLED for (uint i = 0; i < kGroupSize; ++i) {
      const uint key = rank_key(group * kGroupSize + i);
      second = max(second, min(best, key));
      best = max(best, key);
    }
    group_keys[group] = kLeaders == 1 ? best : key_of(logit_of(best) + logit_of(second));
  }
  barrier();
}

bool is_kept(uint group) {
  uint ahead = 0;
  ROLLED for (uint other = 0; other < kGroups; ++other) {
    const uint a = group_keys[other], b = group_keys[group];
    ahead += uint(a > b || (a == b && other < group));
  }
  return ahead < kKeptGroups;
}

void main() {
  const uint row = gl_WorkGroupID.x;
  if (kKeptGroups < kGroups) rank_groups();
  uint keys[kEach];  // 0 for an expert that is taken, is in no kept group or does not exist
  for (uint i = 0; i < kEach; ++i) {
    const uint e = i * kLanes + LANE, own = min(e, kExperts - 1), key = rank_key(own);
    keys[i] = e < kExperts && (kKeptGroups == kGroups || is_kept(own / kGroupSize)) ? key : 0;
  }

  float largest = 0, total = 1e-20;
  ROLLED for (uint rank = 0; rank < p.count; ++rank) {
    uint best = 0, expert = kExperts;
    for (uint i = 0; i < kEach; ++i) best = max(best, keys[i]);
    best = subgroupMax(best);
    for (uint i = 0; i < kEach; ++i) {
      expert = min(expert, keys[i] == best ? i * kLanes + LANE : kExperts);
    }
    expert = min(subgroupMin(expert), kExperts - 1);  // see last_before
    for (uint i = 0; i < kEach; ++i) keys[i] = expert == i * kLanes + LANE ? 0 : keys[i];
    if (rank == 0) largest = logit_of(best);
    const float mass = p.softmax != 0 ? exp(logit_of(best) - largest) : logit_at(expert);
    total += mass;
    if (LANE == 0) chosen[rank] = expert, masses[rank] = mass;
  }
  if (p.renormalize == 0) {
    float own = 0;
    for (uint e = LANE; e < kExperts; e += kLanes) own += exp(logit_at(e) - largest);
    total = p.softmax != 0 ? subgroupAdd(own) : 1;
  }
  barrier();
  const Address routes = row_at(p.routes, row, 2 * p.count);
  for (uint rank = LANE; rank < p.count; rank += kLanes) {
    const uint e = chosen[rank];
    const float scale = p.expert_scales != 0 ? Floats(p.expert_scales).at[e] : 1;
    Words(routes).at[rank] = e - p.first_held < p.held ? e - p.first_held : kAbsentExpert;
    Floats(routes).at[p.count + rank] = masses[rank] / total * scale;
  }
}
