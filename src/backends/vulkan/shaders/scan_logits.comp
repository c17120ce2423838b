#version 460
// The first half of sampling, over the whole device: a workgroup applies the biases, penalties and
// mask to one run of the vocabulary, and sums it up for pick_token.

#include "common.glsl"
#include "sample.glsl"

shared float biases[kRunTokens];

float penalize(float logit, uint token) {
  uint count = own_counts().at[token];
  for (uint i = 0; i < INFO.uncounted; ++i) count += uint(uncounted_token(i) == token);
  if (count == 0) return logit;
  logit = logit > 0 ? logit / INFO.repetition_penalty : logit * INFO.repetition_penalty;
  const uint uses = count & ~kInPrompt;
  return uses == 0 ? logit : logit - (INFO.presence_penalty + INFO.frequency_penalty * float(uses));
}

void main() {
  const uint run = gl_WorkGroupID.x;
  const bool biased = INFO.bias_count != 0, penalized = INFO.penalized != 0, noisy = is_noisy();
  if (biased) {
    for (uint i = THREAD; i < kRunTokens; i += kThreads) biases[i] = 0;
    barrier();
    for (uint i = THREAD; i < INFO.bias_count; i += kThreads) {
      const uvec2 pair = WordPairs(INFO.biases).at[i];
      if (pair.x / kRunTokens == run) biases[pair.x % kRunTokens] = uintBitsToFloat(pair.y);
    }
    barrier();
  }
  Words mask = Words(row_at(p.masks, OUTPUT, ceil_div(p.vocabulary, 32)));

  float raw_largest = -INFINITY, largest = -INFINITY;
  Best best = no_best();
  const uint end = min((run + 1) * kRunTokens, p.vocabulary);
  for (uint token = run * kRunTokens + THREAD; token < end; token += kThreads) {
    float logit = raw_logits().at[token];
    // A NaN counts as +infinity, which pick_token refuses. Drivers may drop a test with isnan.
    if ((floatBitsToUint(logit) & 0x7fffffffu) > 0x7f800000u) logit = INFINITY;
    raw_largest = max(raw_largest, logit);
    if (biased) logit += biases[token % kRunTokens];
    if (penalized) logit = penalize(logit, token);
    if (p.masks != 0 && (mask.at[token / 32] >> token % 32 & 1) == 0) logit = -INFINITY;
    if (noisy) adjusted_logits().at[token] = logit;
    largest = max(largest, logit);
    offer(best, noisy ? noisy_score(logit, token) : logit, token);
  }
  raw_largest = workgroup_max(raw_largest);
  largest = workgroup_max(largest);
  best = workgroup_best(best);
  if (THREAD != 0) return;
  own_runs().at[run].raw_largest = raw_largest;
  own_runs().at[run].largest = largest;
  own_runs().at[run].best_score = best.score;
  own_runs().at[run].best = best.token;
}
