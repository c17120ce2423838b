#version 460
// The second half of sampling: a workgroup for each output. With no filter and no logprobs it reads
// only the runs' summaries, and otherwise only the runs that reach some floor.
//
// Nothing is sorted. Top-k finds its floor a byte at a time. Top-p takes the noise's winner, and
// while too much mass lies above that, the winner among those above: the first to pass is the one
// that would have won among the survivors.

#include "common.glsl"
#include "sample.glsl"

POINTER(SampledOutputs, SampledOutput, 4);

const float kLowest = -3.4e38;
const uint kNoToken = uint(-2);  // as in program/step.h
shared uint histogram[256], found[2];

// Whether the passes below are over the model's own logits, or the adjusted ones.
bool raw = false;

float largest_in(uint run) {
  return raw ? own_runs().at[run].raw_largest : own_runs().at[run].largest;
}
float logit_of(uint token) { return raw ? raw_logits().at[token] : adjusted_logits().at[token]; }

// Runs a statement with each `logit` of at least `floor`, and its `token`. 32 threads share a run.
#define FOR_EACH_LOGIT(floor, statement)                                               \
  for (uint run = THREAD / 32; run < run_count(); run += kThreads / 32) {              \
    if (largest_in(run) < floor) continue;                                             \
    const uint end = min((run + 1) * kRunTokens, p.vocabulary);                        \
    for (uint token = run * kRunTokens + THREAD % 32; token < end; token += 32) {      \
      const float logit = logit_of(token);                                             \
      if (logit >= floor) statement;                                                   \
    }                                                                                  \
  }

// Unsigned integers in the order of the floats, with one zero.
uint to_key(float x) { return x < 0 ? ~floatBitsToUint(x) : floatBitsToUint(x) | 0x80000000u; }
float from_key(uint key) { return uintBitsToFloat(key >= 0x80000000u ? key ^ 0x80000000u : ~key); }

float largest_logit() {
  float largest = kLowest;
  for (uint run = THREAD; run < run_count(); run += kThreads)
    largest = max(largest, largest_in(run));
  return workgroup_max(largest);
}

float mass_from(float floor, float largest, float temperature) {
  floor = max(floor, largest - 32 * temperature);
  float mass = 0;
  FOR_EACH_LOGIT(floor, mass += exp((logit - largest) / temperature))
  return workgroup_sum(mass);
}

uint winner_from(float floor) {
  Best best = no_best();
  FOR_EACH_LOGIT(floor, offer(best, noisy_score(logit, token), token))
  return workgroup_best(best).token;
}

void tally(float x, uint prefix, uint shift) {
  const uint key = to_key(x) >> shift;
  if (key >> 8 == prefix) atomicAdd(histogram[key & 255], 1);
}

// The k-th largest logit, or kLowest if there are fewer. The k-th largest of the runs' largest is
// found first: it is a floor that few runs reach.
float kth_largest(uint k) {
  float floor = kLowest;
  ROLLED for (uint pass = run_count() < k ? 1 : 0; pass < 2; ++pass) {
    uint prefix = 0, wanted = k;
    ROLLED for (int shift = 24; shift >= 0 && wanted != 0; shift -= 8) {
      if (THREAD < 256) histogram[THREAD] = 0;
      barrier();
      if (THREAD == 0) found[1] = 0;
      if (pass == 0) {
        for (uint run = THREAD; run < run_count(); run += kThreads)
          tally(largest_in(run), prefix, shift);
      } else {
        FOR_EACH_LOGIT(floor, tally(logit, prefix, shift))
      }
      barrier();
      if (THREAD < 256 && histogram[THREAD] != 0) {
        uint above = 0;
        for (uint bin = THREAD + 1; bin < 256; ++bin) above += histogram[bin];
        if (above < wanted && above + histogram[THREAD] >= wanted) {
          found[0] = THREAD;
          found[1] = wanted - above;
        }
      }
      barrier();
      prefix = prefix << 8 | found[0];
      wanted = found[1];
    }
    if (wanted != 0) floor = max(floor, from_key(prefix));
  }
  return floor;
}

uint pick() {
  Best best = no_best();
  for (uint run = THREAD; run < run_count(); run += kThreads) {
    offer(best, own_runs().at[run].best_score, own_runs().at[run].best);
  }
  uint winner = workgroup_best(best).token;
  const bool has_top_k = INFO.top_k > 0 && INFO.top_k < p.vocabulary, has_top_p = INFO.top_p < 1;
  if (!is_noisy() || !(has_top_k || has_top_p || INFO.min_p > 0)) return winner;
  const float largest = largest_logit(), temperature = INFO.temperature;
  if (largest == kLowest || logit_of(winner) == largest) return winner;

  float floor = has_top_k ? kth_largest(INFO.top_k) : kLowest;
  const float nucleus = has_top_p ? INFO.top_p * mass_from(floor, largest, temperature) : 0;
  if (INFO.min_p > 0) floor = max(floor, min(largest, largest + temperature * log(INFO.min_p)));
  while (true) {
    if (logit_of(winner) < floor) winner = winner_from(floor);
    const float logit = logit_of(winner);
    if (!has_top_p || !(logit < largest)) break;
    // The next float up; devices take those between 0 and the least normal one for 0.
    floor = logit == 0 ? 1.2e-38 : from_key(to_key(logit) + 1);
    if (!(logit < floor) || mass_from(floor, largest, temperature) < nucleus) break;
  }
  return winner;
}

void report_logprobs(uint chosen) {
  raw = true;
  SampledOutputs results = SampledOutputs(p.results);
  const float largest = largest_logit(), log_mass = log(mass_from(kLowest, largest, 1));
  const uint count = clamp(INFO.top_logprobs, 0, int(p.vocabulary));
  float floor = count == 0 ? kLowest : kth_largest(count);
  if (floor == kLowest) floor = -INFINITY;
  // The chosen token comes last, through the same arithmetic, so that its two logprobs are equal.
  Best last = Best(INFINITY, 0);
  for (uint rank = 0; rank <= count; ++rank) {
    Best best = no_best();
    if (rank < count) {
      FOR_EACH_LOGIT(floor, if (logit < last.score || (logit == last.score && token > last.token))
                                offer(best, logit, token))
      last = workgroup_best(best);
    }
    const float logprob = logit_of(rank < count ? last.token : chosen) - largest - log_mass;
    if (THREAD == 0 && rank == count) results.at[OUTPUT].logprob = logprob;
    if (THREAD == 0 && rank < count) {
      results.at[OUTPUT].top_tokens[rank] = last.token;
      results.at[OUTPUT].top_logprobs[rank] = logprob;
    }
  }
}

void main() {
  raw = true;
  const bool samples = INFO.score < 0, failed = largest_logit() == INFINITY;
  raw = false;
  // The next step may be under way before the host learns of a failure, and needs some token.
  const uint token = failed ? 0 : samples ? pick() : INFO.score;
  if (THREAD == 0) {
    SampledOutputs(p.results).at[OUTPUT].token = failed ? kNoToken : token;
    SampledOutputs(p.results).at[OUTPUT].logprob = 0;
    Words own = Words(row_at(p.slot_words, INFO.slot, kSlotWordCount));
    if (samples) own.at[kSlotLastSampled] = own.at[INFO.guess_word] = token;
  }
  if (THREAD == 0 && samples && !failed && INFO.penalized != 0 && INFO.provisional == 0) {
    own_counts().at[token] += 1;
    ROLLED for (uint i = 0; i < INFO.uncounted; ++i) own_counts().at[uncounted_token(i)] += 1;
  }
  if (!failed && (!samples || INFO.top_logprobs >= 0)) report_logprobs(token);
}
