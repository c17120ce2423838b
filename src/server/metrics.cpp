#include "server/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <limits>

namespace lanner {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;
using prometheus::MetricType;

class Report {
 public:
  explicit Report(const std::string& model) : labels_{{"model_name", model}} {}

  void gauge(const char* name, const char* help, double value) {
    add(name, help, MetricType::Gauge).gauge.value = value;
  }

  void counter(const char* name, const char* help, int64_t value) {
    add(name, help, MetricType::Counter).counter.value = static_cast<double>(value);
  }

  void histogram(const char* name, const char* help, const LatencyHistogram& latencies) {
    ClientMetric::Histogram& histogram = add(name, help, MetricType::Histogram).histogram;
    histogram.sample_sum = latencies.sum_seconds;
    const auto& bounds = LatencyHistogram::kBoundsSeconds;
    for (size_t i = 0; i < latencies.counts.size(); ++i) {
      histogram.sample_count += latencies.counts[i];
      histogram.bucket.push_back(
          {histogram.sample_count,
           i < bounds.size() ? bounds[i] : std::numeric_limits<double>::infinity()});
    }
  }

  std::vector<MetricFamily> families;

 private:
  ClientMetric& add(const char* name, const char* help, MetricType type) {
    families.push_back({name, help, type, {{.label = labels_}}});
    return families.back().metric[0];
  }

  std::vector<ClientMetric::Label> labels_;
};

}  // namespace

void Metrics::count_request(std::string_view route, int status) {
  const std::lock_guard lock(mutex_);
  ++requests_[{std::string(route), status}];
}

std::string Metrics::report(const Statistics& statistics, const std::string& model) const {
  Report report(model);
  report.gauge("vllm:num_requests_running", "Sequences in the batch.", statistics.running);
  report.gauge("vllm:num_requests_waiting", "Sequences in the queue.", statistics.waiting);
  report.gauge("vllm:kv_cache_usage_perc", "KV pages in use, from 0 to 1.", statistics.kv_usage);
  report.counter("vllm:prompt_tokens_total", "Tokens of prompts.", statistics.prompt_tokens);
  report.counter("vllm:generation_tokens_total", "Tokens generated.", statistics.output_tokens);
  report.counter("vllm:prefix_cache_queries_total", "Prompt tokens looked up in the cache.",
                 statistics.prompt_tokens);
  report.counter("vllm:prefix_cache_hits_total", "Prompt tokens found in the cache.",
                 statistics.cached_tokens);
  report.counter("vllm:num_preemptions_total", "Sequences put back in the queue for lack of pages.",
                 statistics.preemptions);
  report.histogram("vllm:time_to_first_token_seconds", "From a request to its first token.",
                   statistics.first_token);
  report.histogram("vllm:inter_token_latency_seconds", "From one token to the next.",
                   statistics.between_tokens);
  report.counter("lanner:steps_total", "Forward passes.", statistics.steps);

  MetricFamily requests = {"lanner:http_requests_total", "Finished HTTP requests.",
                           MetricType::Counter};
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [key, count] : requests_) {
      requests.metric.push_back(
          {.label = {{"route", key.first}, {"status", std::to_string(key.second)}},
           .counter = {static_cast<double>(count)}});
    }
  }
  report.families.push_back(std::move(requests));
  return prometheus::TextSerializer().Serialize(report.families);
}

}  // namespace lanner
