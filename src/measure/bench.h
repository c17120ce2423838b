#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/engine.h"

namespace lanner {

struct BenchCase {
  int prompt = 512;    // at least 1
  int generate = 128;  // decode steps, after the one token that the prompt itself gives
  int depth = 0;       // tokens that each sequence has cached before its prompt; not timed
  int batch = 1;
  int repeat = 3;
  // Each decode step checks this many draft tokens, and counts as one token whatever it accepts.
  std::optional<int> check;
  SamplingOptions sampling;  // greedy unless it has a temperature; the model's defaults are unused
  bool profile = false;      // one more run, which times each kernel
};

// Medians over the repeats, summed over the batch.
struct BenchResult {
  double prefill_tokens_per_s = 0, decode_tokens_per_s = 0;
  double acceptance = 0;       // the share of draft tokens that were right
  double bandwidth_share = 0;  // the bytes that decoding must read, over the device's ceiling
  double compute_share = 0;    // the operations that prefill must do, over the device's ceiling
  std::vector<KernelProfile> prefill_profile, decode_profile;
};

// From an image's tiles to its rows of the prompt, both in host memory.
struct TowerResult {
  int rows;
  double seconds;  // the median
  std::vector<KernelProfile> profile;
};

// `options`, with the context, batch and cache sized for these cases unless they were given.
EngineOptions options_for_bench(EngineOptions options, std::span<const BenchCase> cases);

// The engine must be idle for these.
Ceilings measure_ceilings(Engine& engine);
BenchResult run_bench(Engine& engine, const BenchCase& bench, const Ceilings& ceilings);
TowerResult time_tower(Engine& engine, ImageSize size, int repeat, bool profile);

}  // namespace lanner
