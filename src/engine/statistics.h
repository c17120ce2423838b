#pragma once

#include <array>
#include <cstdint>

namespace lanner {

struct LatencyHistogram {
  static constexpr std::array<double, 18> kBoundsSeconds = {
      0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500};

  // Not cumulative: counts[i] is above bound i - 1 and up to bound i. The last is above them all.
  std::array<int64_t, kBoundsSeconds.size() + 1> counts{};
  double sum_seconds = 0;

  void add(double seconds);
};

struct Statistics {
  // Now. Each choice of a request counts as one.
  int running = 0, waiting = 0;
  double kv_usage = 0;  // 0 to 1, in the fullest group; pages kept only for reuse count as free

  // Since the engine started.
  int64_t requests = 0, steps = 0, preemptions = 0;
  int64_t prompt_tokens = 0, cached_tokens = 0, output_tokens = 0;
  int64_t drafts = 0, drafted_tokens = 0, accepted_tokens = 0;  // that steps have checked
  int64_t encoded_images = 0;                                   // that the vision tower has run on
  LatencyHistogram first_token, between_tokens;
};

}  // namespace lanner
