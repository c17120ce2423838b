#pragma once

#include "backends/cuda/kernels/values.cuh"

namespace lanner::cuda {

struct Choice {
  int expert = 0;
  float logit = 0;
};

template <int PerLane>
LANNER_DEVICE Choice choose_among(const float* logits, const float* biases, int experts,
                                  int count) {
  uint32_t keys[PerLane];
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    const int expert = i * 32 + lane_id();
    // 0 marks an expert as absent or taken, so even a NaN has to rank above it.
    const float bias = biases && expert < experts ? biases[expert] : 0;
    keys[i] = expert < experts ? max(sortable(__ldcg(logits + expert) + bias), 1U) : 0;
  }
  Choice mine;
#pragma unroll 1
  for (int rank = 0; rank < count; ++rank) {
    uint32_t best = 0;
#pragma unroll
    for (int i = 0; i < PerLane; ++i) best = max(best, keys[i]);
    best = __reduce_max_sync(kAllLanes, best);
    int expert = kMaxExperts;
#pragma unroll
    for (int i = PerLane - 1; i >= 0; --i) expert = keys[i] == best ? i * 32 + lane_id() : expert;
    expert = __reduce_min_sync(kAllLanes, expert);
#pragma unroll
    for (int i = 0; i < PerLane; ++i) keys[i] = expert == i * 32 + lane_id() ? 0 : keys[i];
    if (lane_id() == rank) mine = {expert, from_sortable(best)};
  }
  return mine;
}

// A whole warp calls this; lane r gets the expert of rank r, for r < count.
LANNER_DEVICE Choice choose_experts(const Routing& routing, int row, int count) {
  const float *logits = row_of(routing.ranks, row), *biases = routing.biases;
  if (routing.experts <= 128) return choose_among<4>(logits, biases, routing.experts, count);
  if (routing.experts <= 256) return choose_among<8>(logits, biases, routing.experts, count);
  return choose_among<kMaxExperts / 32>(logits, biases, routing.experts, count);
}

// The place of that expert, or of the shared one in the lane after the chosen; see Routing.
LANNER_DEVICE int expert_place(const Routing& routing, const Choice& choice) {
  return lane_id() < routing.chosen ? routing.place_of(choice.expert) : routing.held;
}

// Likewise its weight, or 0 if another rank holds it. All of the row's experts have been chosen.
LANNER_DEVICE float expert_weight(const Routing& routing, int row, const Choice& choice) {
  const float largest = __shfl_sync(kAllLanes, choice.logit, 0);
  float mass = routing.softmax ? expf(choice.logit - largest)
                               : __ldcg(row_of(routing.logits, row) + choice.expert);
  if (lane_id() >= routing.chosen) mass = 0;
  float total = mass;
  if (!routing.renormalize && !routing.softmax) {
    total = 1.0F / 32;
  } else if (!routing.renormalize) {
    total = 0;
    for (int expert = lane_id(); expert < routing.experts; expert += 32) {
      total += expf(__ldcg(row_of(routing.logits, row) + expert) - largest);
    }
  }
  const float weight =
      mass / (warp_sum(total) + 1e-20F) * (routing.scales ? routing.scales[choice.expert] : 1);
  if (lane_id() == routing.chosen && routing.shared) {
    return routing.shared_logit.data ? logistic(__ldcg(row_of(routing.shared_logit, row))) : 1;
  }
  return routing.place_of(choice.expert) < 0 ? 0 : weight;
}

}  // namespace lanner::cuda
