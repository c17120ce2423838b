// What the two sampling shaders share. program/step.h defines sampling, and program/noise.h its
// noise.

#include "reduce.glsl"
#include "slots.glsl"

layout(push_constant) uniform Arguments { SampleArguments p; };

POINTER(OutputInfos, OutputInfo, 8);
POINTER(RunSummaries, RunSummary, 16);

#define OUTPUT gl_WorkGroupID.y
#define INFO OutputInfos(p.outputs).at[OUTPUT]

uint run_count() { return ceil_div(p.vocabulary, kRunTokens); }
RunSummaries own_runs() { return RunSummaries(row_at(p.runs, OUTPUT, 4 * run_count())); }
Floats raw_logits() { return Floats(row_at(p.logits, OUTPUT, p.vocabulary)); }
Floats adjusted_logits() { return Floats(row_at(p.adjusted, OUTPUT, p.vocabulary)); }
Words own_counts() { return Words(row_at(p.counts, INFO.slot, p.vocabulary)); }
// In range even past the last; see last_before.
uint uncounted_token(uint i) {
  const int token = int(WordPairs(INFO.biases).at[INFO.bias_count + i].x);
  return min(known_token(p.slot_words, INFO.slot, token), p.vocabulary - 1);
}

float gumbel_noise(uint64_t key, uint token) {
  const float u = min((float(uint(mix_bits(key + token) >> 32)) + 0.5) / 4294967296.0, 0.99999994);
  // -log(1 - u), by its series where the logarithm would lose the small values that decide.
  float series = 1.0 / 8;
  UNROLLED for (int n = 7; n > 0; --n) series = fma(series, u, 1.0 / n);
  return -log(u < 0.125 ? series * u : -log(1 - u));
}

// Under the lowest temperature that is not greedy, a logit's quotient could overflow.
bool is_noisy() { return INFO.temperature > 1e-20; }

float noisy_score(float logit, uint token) {
  return logit / INFO.temperature + gumbel_noise(INFO.noise_key, token);
}

// The highest score, and the lowest token on a tie.
struct Best {
  float score;
  uint token;
};

Best no_best() { return Best(-INFINITY, p.vocabulary - 1); }

void offer(inout Best best, float score, uint token) {
  if (score > best.score || (score == best.score && token < best.token)) best = Best(score, token);
}

Best workgroup_best(Best own) {
  const float score = workgroup_max(own.score);
  return Best(score,
              uint(-workgroup_max(-float(own.score == score ? own.token : p.vocabulary - 1))));
}
