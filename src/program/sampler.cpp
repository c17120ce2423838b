#include "program/sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <new>
#include <numbers>

#include "base/rounded_math.h"
#include "program/noise.h"

namespace lanner {
namespace {

using Logits = std::span<const float>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// A token this far under the best cannot win, whatever the noise of the two.
constexpr float kBeyondNoise = kMaxNoise + 3;
// A million tokens this far under the best have less mass than float32 can add to it.
constexpr float kMassless = 32;
constexpr size_t kLanes = 64, kBlock = 2048;

Logits block_at(Logits logits, size_t first) {
  return logits.subspan(first, std::min(kBlock, logits.size() - first));
}

// Folds logit i into lane i % kLanes. Independent lanes are what lets the compiler vectorize.
template <class Fold>
std::array<float, kLanes> fold_lanes(Logits logits, float initial, const Fold& fold) {
  std::array<float, kLanes> lanes;
  lanes.fill(initial);
  size_t i = 0;
  for (; i + kLanes <= logits.size(); i += kLanes) {
#pragma GCC unroll 1  // unrolled first, it would be left scalar
    for (size_t j = 0; j < kLanes; ++j) lanes[j] = fold(lanes[j], logits[i + j]);
  }
  for (size_t j = 0; i + j < logits.size(); ++j) lanes[j] = fold(lanes[j], logits[i + j]);
  return lanes;
}

float largest(Logits logits) {
  return std::ranges::max(
      fold_lanes(logits, -kInfinity, [](float top, float x) { return x > top ? x : top; }));
}

// False if a logit is NaN or +infinity, or if all are -infinity.
bool is_distribution(Logits logits) {
  const auto fold = [](float top, float x) {
    x = x < kInfinity ? x : kInfinity;  // a NaN fails every comparison
    return x > top ? x : top;
  };
  return std::isfinite(std::ranges::max(fold_lanes(logits, -kInfinity, fold)));
}

// For x from -kMassless to 0, within 3e-7. Calls to std::exp would not vectorize.
float exp_of_negative(float x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves an integer in the low bits
  const float shifted = x * std::numbers::log2e_v<float> + kRounder, power = shifted - kRounder;
  const float rest = x - power * 0x1.63p-1F + power * 2.1219444e-4F;  // ln 2, in two parts
  float series = 1.0F / 720;
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = series * rest + term;
  }
  return series * std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127) << 23);
}

Token best_token(Logits logits) {
  size_t best_block = 0;
  float best = -kInfinity;
  for (size_t first = 0; first < logits.size(); first += kBlock) {
    const float value = largest(block_at(logits, first));
    if (value > best) {
      best = value;
      best_block = first;
    }
  }
  const auto found = std::find(logits.begin() + best_block, logits.end(), best);
  return found == logits.end() ? 0 : static_cast<Token>(found - logits.begin());
}

// Keeps a shortlist, and cuts it to k whenever it fills, so most logits cost one comparison.
float kth_largest(Logits logits, size_t k) {
  thread_local std::vector<float> shortlist;
  shortlist.clear();
  float floor = -kInfinity;
  const auto cut = [&] {
    if (shortlist.size() < k) return;
    std::ranges::nth_element(shortlist, shortlist.begin() + (k - 1), std::greater{});
    shortlist.resize(k);
    floor = shortlist.back();
  };
  for (const float logit : logits) {
    if (!(logit > floor)) continue;
    shortlist.push_back(logit);
    if (shortlist.size() == 2 * k + 64) cut();
  }
  cut();
  return floor;
}

// The sum of exp(logit - best) over the logits from `floor` up.
double mass_from(Logits logits, float floor, float best) {
  floor = std::max(floor, best - kMassless);
  double mass = 0;
  const auto add = [=](float sum, float logit) {
    const float term = exp_of_negative(logit - best);
    return sum + (logit >= floor ? term : 0);
  };
  for (size_t first = 0; first < logits.size(); first += kBlock) {
    const Logits block = block_at(logits, first);
    if (largest(block) < floor) continue;
    for (const float lane : fold_lanes(block, 0, add)) mass += lane;
  }
  return mass;
}

// The token with the largest logit + noise, among those from `floor` up, which include `best`.
Token noisy_best(Logits logits, float floor, Token best, uint64_t key) {
  floor = std::max(floor, logits[best] - kBeyondNoise);
  float best_score = logits[best] + gumbel_noise(key, best);
  for (Token token = 0; token < std::ssize(logits); ++token) {
    if (!(logits[token] >= floor)) continue;
    // Noise is under -log(uniform), which leading zeros bound without a logarithm.
    const auto halvings = static_cast<float>(std::countl_zero(noise_bits(key, token)) + 1);
    if (logits[token] + 0.7F * halvings < best_score) continue;
    const float score = logits[token] + gumbel_noise(key, token);
    if (score > best_score || (score == best_score && token < best)) {
      best_score = score;
      best = token;
    }
  }
  return best;
}

// `logits` are divided by the temperature. Top-p needs no sort: a winner that proves to be outside
// the nucleus raises the floor past itself, and one inside it would have won among fewer rivals
// too.
Token draw(Logits logits, Token best, const Sampling& sampling, uint64_t key) {
  const float top = logits[best];
  const bool has_top_k = sampling.top_k > 0 && sampling.top_k < std::ssize(logits);
  const float top_k_floor = has_top_k ? kth_largest(logits, sampling.top_k) : -kInfinity;
  float floor = top_k_floor;
  if (sampling.min_p > 0) floor = std::max(floor, top + rounded_log(sampling.min_p));

  double total = 0;
  while (true) {
    const Token winner = noisy_best(logits, floor, best, key);
    if (sampling.top_p >= 1 || logits[winner] == top) return winner;
    if (total == 0) total = mass_from(logits, top_k_floor, top);
    floor = std::nextafter(logits[winner], kInfinity);
    if (mass_from(logits, floor, top) < sampling.top_p * total) return winner;
  }
}

void apply_mask(TokenMask mask, std::span<float> logits) {
  for (size_t first = 0; first < logits.size(); first += 32) {
    const uint32_t allowed = first / 32 < mask.size() ? mask[first / 32] : 0;
    const auto word = logits.subspan(first, std::min<size_t>(32, logits.size() - first));
    if (allowed == 0) {
      std::ranges::fill(word, -kInfinity);
      continue;
    }
    for (uint32_t banned = ~allowed; banned != 0; banned &= banned - 1) {
      const size_t bit = std::countr_zero(banned);
      if (bit < word.size()) word[bit] = -kInfinity;
    }
  }
}

void report_logprobs(Logits logits, int top_count, OutputResult& result) {
  const float top = largest(logits);
  const auto log_mass = static_cast<float>(std::log(mass_from(logits, -kInfinity, top)));
  const auto logprob = [&](float logit) { return logit - top - log_mass; };
  result.logprob = logprob(logits[result.token]);
  if (top_count <= 0) return;

  const size_t count = std::min<size_t>(top_count, logits.size());
  const float floor = kth_largest(logits, count);
  size_t ties = 0;
  for (Token token = 0; token < std::ssize(logits); ++token) {
    const float logit = logits[token];
    if (logit > floor || (logit == floor && ties++ < count)) result.top.push_back({token, logit});
  }
  std::ranges::stable_sort(result.top, std::greater{}, &TokenLogprob::logprob);
  result.top.resize(std::min(count, result.top.size()));
  for (TokenLogprob& entry : result.top) entry.logprob = logprob(entry.logprob);
}

}  // namespace

Sampler::Sampler(int vocabulary, int slots) : vocabulary_(vocabulary), slots_(slots) {}

void Sampler::run(const StepOutput& output, int slot, int position, TokenMask mask,
                  std::span<const float> logits, OutputResult& result) {
  result.logprob = 0;
  result.top.clear();
  result.token = kNoToken;
  try {
    Slot& state = slots_[slot];
    const bool penalized = output.score == kNoToken && output.sampling.has_penalties();
    if (penalized && !output.provisional && (!output.history.empty() || state.counts.empty())) {
      state.reset(output, vocabulary_);
    }
    if (is_distribution(logits)) sample_or_score(output, state, position, mask, logits, result);
  } catch (const std::bad_alloc&) {
    result.token = kNoMemoryToSample;
  }
}

void Sampler::sample_or_score(const StepOutput& output, Slot& state, int position, TokenMask mask,
                              std::span<const float> logits, OutputResult& result) const {
  if (output.score != kNoToken) {
    result.token = output.score;
  } else {
    result.token = choose(output, state, position, mask, logits);
    if (output.sampling.has_penalties() && !output.provisional) {
      for (const Token token : output.uncounted) state.count(token, 1);
      state.count(result.token, 1);
    }
  }
  if (output.score != kNoToken || output.top_logprobs >= 0) {
    report_logprobs(logits, output.top_logprobs, result);
  }
}

Token Sampler::choose(const StepOutput& output, const Slot& slot, int position, TokenMask mask,
                      std::span<const float> logits) {
  const Sampling& sampling = output.sampling;
  thread_local std::vector<float> scratch;
  scratch.resize(logits.size());
  const std::span<float> adjusted = scratch;
  if (!output.logit_bias.empty() || sampling.has_penalties() || !mask.empty()) {
    std::ranges::copy(logits, adjusted.begin());
    for (const auto& [token, bias] : output.logit_bias) adjusted[token] += bias;
    if (sampling.has_penalties()) slot.penalize(output, adjusted);
    if (!mask.empty()) apply_mask(mask, adjusted);
    logits = adjusted;
  }
  const Token best = best_token(logits);
  const float temperature = sampling.temperature;
  // A temperature so low that the quotient overflows is greedy too.
  if (temperature <= 0 || !std::isfinite(logits[best] / temperature)) return best;
  for (size_t i = 0; i < logits.size(); ++i) adjusted[i] = logits[i] / temperature;
  return draw(adjusted, best, sampling, noise_key(sampling.seed, position));
}

void Sampler::Slot::reset(const StepOutput& output, int vocabulary) {
  seen.clear();
  counts.assign(vocabulary, -1);
  for (int i = 0; i < std::ssize(output.history); ++i) {
    count(output.history[i], i < output.prompt_tokens ? 0 : 1);
  }
}

void Sampler::Slot::count(Token token, int uses) {
  if (counts[token] < 0) {
    seen.push_back(token);
    counts[token] = 0;
  }
  counts[token] += uses;
}

void Sampler::Slot::penalize(const StepOutput& output, std::span<float> logits) const {
  const Sampling& sampling = output.sampling;
  const auto penalized = [&](Token token, int uses) {
    const float logit = logits[token] > 0 ? logits[token] / sampling.repetition_penalty
                                          : logits[token] * sampling.repetition_penalty;
    if (uses == 0) return logit;
    return logit -
           (sampling.presence_penalty + sampling.frequency_penalty * static_cast<float>(uses));
  };
  const std::vector<Token>& uncounted = output.uncounted;
  std::array<float, kMaxUncounted> of_uncounted;
  for (size_t i = 0; i < uncounted.size(); ++i) {
    const Token token = uncounted[i];
    const int counted = counts.empty() ? 0 : std::max(counts[token], 0);
    of_uncounted[i] = penalized(token, counted + int(std::ranges::count(uncounted, token)));
  }
  for (const Token token : seen) logits[token] = penalized(token, counts[token]);
  for (size_t i = 0; i < uncounted.size(); ++i) logits[uncounted[i]] = of_uncounted[i];
}

}  // namespace lanner
