#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/models/pool.h"

namespace lanner {

// A request that was submitted to a model that generates, once it has ended.
struct EndedGeneration {
  Usage usage;
  std::span<const FinishReason> reasons;
  int status;
  double seconds, load_seconds;
};

// Any thread may call any method. `route` and `model` are never a client's own text.
class Metrics {
 public:
  void count_request(std::string_view route, int status);
  void count_generation(const std::string& model, const EndedGeneration& ended);
  void count_retrieval(const std::string& model, int64_t tokens, double seconds);

  // Prometheus text, with vLLM's names for what vLLM also reports.
  std::string report(std::vector<ModelStatus> models) const;

 private:
  struct TokenHistogram {
    static constexpr std::array<double, 19> kBounds = {
        1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6};
    std::array<int64_t, kBounds.size() + 1> counts{};
    double sum = 0;

    void add(int64_t tokens);
  };

  struct OfModel {
    LatencyHistogram whole, queue, inference, prefill, decode, per_token;
    TokenHistogram prompt_tokens, output_tokens;
    std::map<std::string_view, int64_t> reasons = {
        {"stop", 0}, {"length", 0}, {"abort", 0}, {"error", 0}};
  };

  mutable std::mutex mutex_;
  std::map<std::pair<std::string, int>, int64_t> requests_;
  std::map<std::string, OfModel> models_;
};

}  // namespace lanner
