// Sampling. The first kernel reads the logits once, over the whole card, and summarizes each run.
// The second, a block for each output, needs only the summaries unless a filter is on.
//
// Nothing is sorted. Top-k finds its threshold by radix selection among the few runs that can hold
// it. Top-p takes the winner of the noise, and if too much mass lies above it, tries again among
// those above: the first to pass is the one that would have won among the survivors.

#include <algorithm>

#include "backends/common/slot_words.h"
#include "backends/cuda/kernels/sampling/sample.h"
#include "backends/cuda/kernels/values.cuh"
#include "program/noise.h"

namespace lanner::cuda {
namespace {

constexpr int kScanWarps = 4, kPickThreads = 1024;
constexpr int kPerLane = kRunTokens / 32;
constexpr Token kNone = 0x7fffffff;

struct Best {
  float score = -kInfinity;
  Token token = kNone;

  LANNER_DEVICE void offer(float other, Token other_token) {
    if (other > score || (other == score && other_token < token))
      score = other, token = other_token;
  }
  LANNER_DEVICE Best over_warp() const {
    const uint32_t key = __reduce_max_sync(kAllLanes, sortable(score));
    return {from_sortable(key),
            __reduce_min_sync(kAllLanes, sortable(score) == key ? token : kNone)};
  }
};

// One output's view of the arguments.
struct Output {
  OutputInfo info;
  const float* raw;
  float* adjusted;  // null if nothing changes the logits
  const uint32_t* mask = nullptr;
  RunSummary* runs;
  int run_count, vocabulary;
  bool penalized, noisy, top_k;
  uint64_t key;

  LANNER_DEVICE Output(const Sample& p, int index)
      : info(p.outputs[index]),
        raw(row_of(p.logits, index)),
        run_count(ceil_div(p.vocabulary, kRunTokens)),
        vocabulary(p.vocabulary) {
    const Sampling& s = info.sampling;
    runs = p.runs + index * run_count;
    const uint32_t* mask_row = p.masks + int64_t{index} * mask_row_words(vocabulary);
    if (p.masks && *mask_row) mask = mask_row + 1;
    penalized = s.repetition_penalty != 1 || s.presence_penalty != 0 || s.frequency_penalty != 0;
    adjusted =
        mask || penalized || info.biases ? p.adjusted + int64_t{index} * vocabulary : nullptr;
    noisy = s.temperature > 0 && info.score == kNoToken;
    top_k = s.top_k > 0 && s.top_k < vocabulary;
    key = noise_key(s.seed, info.position);
  }

  LANNER_DEVICE void load_run(const float* logits, int run, float (&x)[kPerLane]) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      x[i] = token_at(run, i) < vocabulary ? logits[token_at(run, i)] : -kInfinity;
    }
  }
  static LANNER_DEVICE Token token_at(int run, int i) {
    return run * kRunTokens + i * 32 + lane_id();
  }
  LANNER_DEVICE Token uncounted(const Sample& p, int i) const {
    return known_token(p.slot_words, info.slot, info.bias_list[info.biases + i].token);
  }
  LANNER_DEVICE float score(float logit, Token token) const {
    return logit / info.sampling.temperature + gumbel_noise(key, token);
  }
};

LANNER_DEVICE float mass_of(float logit, float largest, float temperature) {
  return logit == -kInfinity ? 0 : __expf(__fdividef(logit - largest, temperature));
}

// The largest logit of a run, and the run's mass relative to it if the temperature is not zero.
LANNER_DEVICE float2 summarize(const float (&x)[kPerLane], float temperature) {
  float largest = -kInfinity, mass = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) largest = fmaxf(largest, x[i]);
  largest = warp_max(largest);
  if (temperature == 0) return {largest, 0};
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) mass += mass_of(x[i], largest, temperature);
  return {largest, warp_sum(mass)};
}

LANNER_DEVICE void adjust(const Sample& p, const Output& out, int run, float (&x)[kPerLane]) {
  const auto store = [&] {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (out.token_at(run, i) < p.vocabulary) out.adjusted[out.token_at(run, i)] = x[i];
    }
  };
  if (out.info.biases) {
    store();
    __syncwarp();
#pragma unroll 1
    for (int i = lane_id(); i < out.info.biases; i += 32) {
      const LogitBias bias = out.info.bias_list[i];
      if (bias.token / kRunTokens == run) out.adjusted[bias.token] += bias.bias;
    }
    __syncwarp();
    out.load_run(out.adjusted, run, x);
  }
  const Sampling& s = out.info.sampling;
  const int word = run * kPerLane + lane_id();
  const uint32_t allowed =
      out.mask && lane_id() < kPerLane && word * 32 < p.vocabulary ? out.mask[word] : ~0U;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const Token token = out.token_at(run, i);
    TokenCount count = out.penalized && token < p.vocabulary
                           ? p.counts[int64_t{out.info.slot} * p.vocabulary + token]
                           : 0;
#pragma unroll 1
    for (int j = 0; j < out.info.uncounted; ++j) count += out.uncounted(p, j) == token;
    if (count) x[i] = x[i] > 0 ? x[i] / s.repetition_penalty : x[i] * s.repetition_penalty;
    if (const TokenCount uses = count & ~kInPrompt) {
      x[i] -= s.presence_penalty + s.frequency_penalty * static_cast<float>(uses);
    }
    if (!(__shfl_sync(kAllLanes, allowed, i) >> lane_id() & 1)) x[i] = -kInfinity;
  }
  store();
}

// The noise's logarithms are dear, and -log(uniform) bounds it from above. So a lane scores its
// likeliest token, and then any others, only if they could beat the `leader`: the best score in any
// of the warp's runs so far.
LANNER_DEVICE void offer_with_noise(const Output& out, int run, const float (&x)[kPerLane],
                                    float& leader, Best& best) {
  const float inverse = 1 / out.info.sampling.temperature;
  const auto least = [&] { return leader - fmaf(fabsf(leader), 1e-5F, 1e-3F); };  // for rounding
  float bounds[kPerLane], logit = x[0];
  Best top{-kInfinity, out.token_at(run, 0)};
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const auto bits = static_cast<float>(noise_bits(out.key, out.token_at(run, i)));
    bounds[i] = fmaf(x[i], inverse, -__logf(fmaf(bits, 0x1p-32F, 0x1p-33F)));
    if (bounds[i] > top.score) top = {bounds[i], out.token_at(run, i)}, logit = x[i];
  }
  if (__all_sync(kAllLanes, top.score < least())) return;
  if (top.token < out.vocabulary) best.offer(out.score(logit, top.token), top.token);
  leader = fmaxf(leader, from_sortable(__reduce_max_sync(kAllLanes, sortable(best.score))));
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const Token token = out.token_at(run, i);
    if (bounds[i] < least() || token == top.token || token >= out.vocabulary) continue;
    if (x[i] != -kInfinity) best.offer(out.score(x[i], token), token);
  }
}

LANNER_DEVICE void scan_run(const Sample& p, const Output& out, int run, float& leader) {
  float x[kPerLane];
  out.load_run(out.raw, run, x);
  // A run with a NaN or +infinity offers kNoToken, with a score that beats every other run's.
  Best best;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (!(x[i] < kInfinity)) best = {kInfinity, kNoToken};
  }
  const float2 raw =
      out.info.top_logprobs >= 0 || out.info.score != kNoToken ? summarize(x, 1) : float2{};
  if (out.adjusted) adjust(p, out, run, x);
  const Sampling& s = out.info.sampling;
  const float2 own = summarize(x, out.noisy && s.top_p < 1 ? s.temperature : 0);
  if (out.noisy && !out.top_k) {
    offer_with_noise(out, run, x, leader, best);
  } else {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (out.token_at(run, i) < p.vocabulary) best.offer(x[i], out.token_at(run, i));
    }
  }
  best = best.over_warp();
  if (lane_id() == 0) out.runs[run] = {raw.x, raw.y, own.x, own.y, best.score, best.token};
}

__global__ void __launch_bounds__(kScanWarps * 32, 8) scan_kernel(const Sample p, Stamp stamp) {
  let_next_kernel_start();
  const Output out(p, blockIdx.y);
  wait_for_inputs(stamp);
  const int stride = gridDim.x * kScanWarps;
  float leader = -kInfinity;
#pragma unroll 1
  for (int run = blockIdx.x * kScanWarps + warp_id(); run < out.run_count; run += stride) {
    if (const Token ahead = (run + stride) * kRunTokens + lane_id() * kPerLane;
        ahead < p.vocabulary) {
      prefetch_to_l2(out.raw + ahead);
    }
    scan_run(p, out, run, leader);
  }
}

class Picker {
 public:
  struct Shared {
    float largest[kMaxRuns];
    int histogram[256];
    float partial[32];
    Token tokens[32];
  };

  LANNER_DEVICE Picker(const Output& out, Shared& shared) : out_(out), shared_(shared) {}

  // The token to report: the one sampled or scored, or kNoToken if the logits are not numbers.
  LANNER_DEVICE Token pick() {
    const Sampling& s = out_.info.sampling;
    Best best, top;
    for (int run = threadIdx.x; run < out_.run_count; run += kPickThreads) {
      const RunSummary summary = out_.runs[run];
      best.offer(summary.best_score, summary.best);
      top.offer(shared_.largest[run] = summary.largest, run);
    }
    Token token = over_block(best).token;
    if (token == kNoToken) return token;
    if (out_.info.score != kNoToken) return out_.info.score;
    if (!out_.noisy || (!out_.top_k && s.top_p >= 1 && s.min_p <= 0)) return token;
    const float largest = over_block(top).score;
    if (largest == -kInfinity) return token;

    const auto mass_from = [&](float floor) {
      float mass = 0;
      for_each_logit(floor, [&](float x, Token) { mass += mass_of(x, largest, s.temperature); });
      return sum(mass);
    };
    float floor = out_.top_k ? top_k_floor(s.top_k) : -kInfinity, total = 0;
    if (s.top_p < 1 && out_.top_k) {
      total = mass_from(floor);
    } else if (s.top_p < 1) {
      for (int run = threadIdx.x; run < out_.run_count; run += kPickThreads) {
        total += out_.runs[run].mass * mass_of(shared_.largest[run], largest, s.temperature);
      }
      total = sum(total);
    }
    if (s.min_p > 0) floor = fmaxf(floor, largest + s.temperature * logf(s.min_p));

    if (out_.top_k || logits()[token] < floor) token = winner_from(floor);
    while (s.top_p < 1 && logits()[token] < largest) {
      floor = nextafterf(logits()[token], kInfinity);
      if (mass_from(floor) < s.top_p * total) break;
      token = winner_from(floor);
    }
    return token;
  }

  LANNER_DEVICE void report_logprobs(Token token, SampledOutput& result) {
    __syncthreads();
    Best top;
    for (int run = threadIdx.x; run < out_.run_count; run += kPickThreads) {
      top.offer(shared_.largest[run] = out_.runs[run].raw_largest, run);
    }
    top = over_block(top);
    const float largest = top.score;
    float mass = 0;
    for (int run = threadIdx.x; run < out_.run_count; run += kPickThreads) {
      mass += out_.runs[run].raw_mass * mass_of(shared_.largest[run], largest, 1);
    }
    const float log_mass = logf(sum(mass));
    if (threadIdx.x == 0) result.logprob = out_.raw[token] - largest - log_mass;
    if (threadIdx.x >= 32) return;

    // One warp takes the best token of the best run, again and again.
    Best last = {kInfinity, -1};
    for (int rank = 0; rank < min(out_.info.top_logprobs, out_.vocabulary); ++rank) {
      float x[kPerLane];
      out_.load_run(out_.raw, top.token, x);
      const auto best_after = [&](Best before) {
        Best best;
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          const Token at = out_.token_at(top.token, i);
          if (x[i] < before.score || (x[i] == before.score && at > before.token))
            best.offer(x[i], at);
        }
        return best.over_warp();
      };
      last = best_after(last);
      const float next = best_after(last).score;
      if (threadIdx.x == 0) {
        result.top[rank] = {min(last.token, out_.vocabulary - 1), last.score - largest - log_mass};
        shared_.largest[top.token] = next;
      }
      __syncwarp();
      top = {};
      for (int run = threadIdx.x; run < out_.run_count; run += 32)
        top.offer(shared_.largest[run], run);
      top = top.over_warp();
      __syncwarp();
    }
  }

 private:
  LANNER_DEVICE const float* logits() const { return out_.adjusted ? out_.adjusted : out_.raw; }

  LANNER_DEVICE float sum(float x) {
    x = block_sum(x, shared_.partial);
    __syncthreads();
    return x;
  }

  LANNER_DEVICE Best over_block(Best best) {
    best = best.over_warp();
    if (lane_id() == 0) {
      shared_.partial[threadIdx.x / 32] = best.score, shared_.tokens[threadIdx.x / 32] = best.token;
    }
    __syncthreads();
    best = Best{shared_.partial[lane_id()], shared_.tokens[lane_id()]}.over_warp();
    __syncthreads();
    return best;
  }

  // Visits the logits of at least `floor`, -infinity aside.
  template <class Visit>
  LANNER_DEVICE void for_each_logit(float floor, Visit visit) const {
    floor = fmaxf(floor, -3.4e38F);
    if (narrowed_) {
      if (own_.score >= floor) visit(own_.score, own_.token);
      return;
    }
    for_each_run(floor, [&](int run, const float (&x)[kPerLane]) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (x[i] >= floor) visit(x[i], out_.token_at(run, i));
      }
    });
  }

  // If no warp finds more than 32 logits of at least `floor`, each thread keeps one, and later
  // passes read nothing.
  LANNER_DEVICE void try_to_narrow(float floor) {
    floor = fmaxf(floor, -3.4e38F);
    int count = 0;
    for_each_run(floor, [&](int run, const float (&x)[kPerLane]) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        for (uint32_t found = __ballot_sync(kAllLanes, x[i] >= floor); found && count <= 32;
             found &= found - 1) {
          const int from = __ffs(found) - 1;
          const float logit = __shfl_sync(kAllLanes, x[i], from);
          if (lane_id() == count++) own_ = {logit, out_.token_at(run, i) - lane_id() + from};
        }
      }
    });
    narrowed_ = __syncthreads_and(count <= 32);
  }

  // Each warp visits its share of the runs that have a logit of at least `floor`.
  template <class Visit>
  LANNER_DEVICE void for_each_run(float floor, Visit visit) const {
    for (int first = threadIdx.x / 32; first < out_.run_count; first += kPickThreads) {
      const int own = first + lane_id() * 32;
      uint32_t live =
          __ballot_sync(kAllLanes, own < out_.run_count && shared_.largest[own] >= floor);
      for (; live; live &= live - 1) {
        const int run = first + (__ffs(live) - 1) * 32;
        float x[kPerLane];
        out_.load_run(logits(), run, x);
        visit(run, x);
      }
    }
  }

  LANNER_DEVICE Token winner_from(float floor) {
    Best best;
    for_each_logit(floor, [&](float x, Token token) { best.offer(out_.score(x, token), token); });
    return min(over_block(best).token, out_.vocabulary - 1);
  }

  // The k-th largest of what for_each(visit) visits, rounded down to `bytes` bytes of its key;
  // -infinity if there are fewer.
  template <class ForEach>
  LANNER_DEVICE float kth_largest(int k, int bytes, ForEach for_each) {
    uint32_t prefix = 0;
#pragma unroll 1
    for (int shift = 24; shift > 24 - 8 * bytes; shift -= 8) {
      if (threadIdx.x < 256) shared_.histogram[threadIdx.x] = 0;
      __syncthreads();
      for_each([&](float x, Token) {
        const uint32_t key = sortable(x) >> shift;
        if (key >> 8 == prefix >> shift >> 8) atomicAdd(&shared_.histogram[key & 255], 1);
      });
      __syncthreads();
      // Each warp finds the bin: lane l has the 8 bins down from 255 - 8l.
      int bins[8], own = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) own += bins[i] = shared_.histogram[255 - lane_id() * 8 - i];
      __syncthreads();
      int above = inclusive_warp_scan(own) - own, bin = -1, rest = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (above < k && above + bins[i] >= k) bin = 255 - lane_id() * 8 - i, rest = k - above;
        above += bins[i];
      }
      bin = __reduce_max_sync(kAllLanes, bin);
      if (bin < 0) return -kInfinity;
      k = __reduce_max_sync(kAllLanes, rest);
      prefix |= static_cast<uint32_t>(bin) << shift;
    }
    return fmaxf(from_sortable(prefix), -kInfinity);
  }

  LANNER_DEVICE float top_k_floor(int k) {
    // Each run has a logit as large as its largest, so the k-th best run gives a bound.
    const float bound = kth_largest(k, 2, [&](auto visit) {
      for (int run = threadIdx.x; run < out_.run_count; run += kPickThreads) {
        visit(shared_.largest[run], run);
      }
    });
    try_to_narrow(bound);
    return kth_largest(k, 4, [&](auto visit) { for_each_logit(bound, visit); });
  }

  const Output& out_;
  Shared& shared_;
  bool narrowed_ = false;
  Best own_;
};

__global__ void __launch_bounds__(kPickThreads) pick_kernel(const Sample p, Stamp stamp) {
  __shared__ Picker::Shared shared;
  const Output out(p, blockIdx.x);
  wait_for_inputs(stamp);
  Picker picker(out, shared);
  const bool samples = out.info.score == kNoToken;
  const Token token = picker.pick();
  if (threadIdx.x == 0) {
    p.results[blockIdx.x].token = token;
    p.results[blockIdx.x].logprob = 0;
    // The next step may be under way before the host learns of a failure, and needs some token.
    int32_t* own = p.slot_words + out.info.slot * kSlotWords;
    if (samples) own[kLastSampledWord] = own[out.info.guess_word] = max(token, 0);
  }
  if (token == kNoToken) return;
  if (threadIdx.x == 0 && samples && out.penalized && !out.info.provisional) {
    TokenCount* counts = p.counts + int64_t{out.info.slot} * p.vocabulary;
    for (int i = 0; i < out.info.uncounted; ++i) ++counts[out.uncounted(p, i)];
    ++counts[token];
  }
  if (!samples || out.info.top_logprobs >= 0) picker.report_logprobs(token, p.results[blockIdx.x]);
}

}  // namespace

void launch_sample(Queue& queue, const Sample& p, int outputs) {
  // In a batch a warp takes several runs, which share its start.
  const int runs_each = std::clamp(outputs / 8, 1, 32);
  queue.launch(
      scan_kernel,
      {dim3(ceil_div(p.vocabulary, kRunTokens * kScanWarps * runs_each), outputs), kScanWarps * 32},
      p, {"scan logits", 4.0 * outputs * p.vocabulary});
  queue.launch(pick_kernel, {dim3(outputs), kPickThreads}, p, {"pick token"});
}

}  // namespace lanner::cuda
