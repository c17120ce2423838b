#version 460
// The first half of sampling, over the whole device: a subgroup applies the biases, penalties and
// mask to one run of the vocabulary, and sums it up for pick_token.

#include "common.glsl"
#include "sample.glsl"

shared float biases[kSubgroups * kRunTokens];

float penalize(float logit, uint token) {
  uint count = own_counts().at[token];
  for (uint i = 0; i < INFO.uncounted; ++i) count += uint(uncounted_token(i) == token);
  if (count == 0) return logit;
  logit = logit > 0 ? logit / INFO.repetition_penalty : logit * INFO.repetition_penalty;
  const uint uses = count & ~kInPrompt;
  return uses == 0 ? logit : logit - (INFO.presence_penalty + INFO.frequency_penalty * float(uses));
}

void main() {
  const uint first = gl_WorkGroupID.x * kSubgroups * kRunTokens;
  const uint run = gl_WorkGroupID.x * kSubgroups + gl_SubgroupID;
  const bool biased = INFO.bias_count != 0, penalized = INFO.penalized != 0, noisy = is_noisy();
  if (biased) {
    for (uint i = THREAD; i < kSubgroups * kRunTokens; i += kThreads) biases[i] = 0;
    barrier();
    for (uint i = THREAD; i < INFO.bias_count; i += kThreads) {
      const uvec2 pair = WordPairs(INFO.biases).at[i];
      const uint at = pair.x - first;
      if (at < kSubgroups * kRunTokens) biases[at] = uintBitsToFloat(pair.y);
    }
    barrier();
  }
  Words mask = Words(row_at(p.masks, OUTPUT, ceil_div(p.vocabulary, 32)));

  float raw_largest = -INFINITY, largest = -INFINITY;
  Best best = no_best();
  const uint end = min((run + 1) * kRunTokens, p.vocabulary);
  uint token = run * kRunTokens + gl_SubgroupInvocationID;
  // Each logit is asked for a turn ahead.
  for (float next = token < end ? raw_logits().at[token] : 0; token < end; token += kLanes) {
    float logit = next;
    if (token + kLanes < end) next = raw_logits().at[token + kLanes];
    // A NaN counts as +infinity, which pick_token refuses. Drivers may drop a test with isnan.
    if ((floatBitsToUint(logit) & 0x7fffffffu) > 0x7f800000u) logit = INFINITY;
    raw_largest = max(raw_largest, logit);
    if (biased) logit += biases[token - first];
    if (penalized) logit = penalize(logit, token);
    if (p.masks != 0 && (mask.at[token / 32] >> token % 32 & 1) == 0) logit = -INFINITY;
    if (noisy) adjusted_logits().at[token] = logit;
    largest = max(largest, logit);
    offer(best, noisy ? noisy_score(logit, token) : logit, token);
  }
  raw_largest = subgroupMax(raw_largest);
  largest = subgroupMax(largest);
  const float score = subgroupMax(best.score);
  const uint winner = subgroupMin(best.score == score ? best.token : p.vocabulary - 1);
  if (gl_SubgroupInvocationID != 0 || run >= run_count()) return;
  own_runs().at[run].raw_largest = raw_largest;
  own_runs().at[run].largest = largest;
  own_runs().at[run].best_score = score;
  own_runs().at[run].best = winner;
}
