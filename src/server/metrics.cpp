#include "server/metrics.h"

#include <algorithm>
#include <vector>

#include "base/error.h"

namespace lanner {
namespace {

using Labels = std::vector<std::pair<std::string_view, std::string>>;

std::string escaped(std::string_view value) {
  std::string text;
  for (const char c : value) {
    if (c == '\\' || c == '"' || c == '\n') text += '\\';
    text += c == '\n' ? 'n' : c;
  }
  return text;
}

// Prometheus's text format, version 0.0.4.
class Report {
 public:
  explicit Report(const std::string& model) : model_{"model_name", model} {}

  void begin(std::string_view name, std::string_view help, std::string_view type) {
    text += str("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
  }

  void sample(std::string_view name, const Labels& labels, double value) {
    text += name;
    for (char separator = '{'; const auto& [key, content] : labels) {
      text += str("{}{}=\"{}\"", std::exchange(separator, ','), key, escaped(content));
    }
    text += str("}} {}\n", value);
  }

  void gauge(const char* name, const char* help, double value) {
    begin(name, help, "gauge");
    sample(name, {model_}, value);
  }

  // Facts that never change, as the labels of a gauge of 1.
  void info(const char* name, const char* help, Labels facts) {
    begin(name, help, "gauge");
    facts.insert(facts.begin(), model_);
    sample(name, facts, 1);
  }

  void counter(const char* name, const char* help, int64_t value) {
    begin(name, help, "counter");
    sample(name, {model_}, static_cast<double>(value));
  }

  void histogram(const std::string& name, const char* help, const LatencyHistogram& latencies) {
    begin(name, help, "histogram");
    const auto& bounds = LatencyHistogram::kBoundsSeconds;
    double count = 0;
    for (size_t i = 0; i < latencies.counts.size(); ++i) {
      count += static_cast<double>(latencies.counts[i]);
      const std::string bound = i < bounds.size() ? str("{}", bounds[i]) : "+Inf";
      sample(name + "_bucket", {model_, {"le", bound}}, count);
    }
    sample(name + "_sum", {model_}, latencies.sum_seconds);
    sample(name + "_count", {model_}, count);
  }

  std::string text;

 private:
  Labels::value_type model_;
};

}  // namespace

void Metrics::count_request(std::string_view route, int status) {
  const std::lock_guard lock(mutex_);
  ++requests_[{std::string(route), status}];
}

std::string Metrics::report(const Statistics& statistics, const MemoryPlan& memory,
                            const std::string& model) const {
  Report report(model);
  report.gauge("vllm:num_requests_running", "Sequences in the batch.", statistics.running);
  report.gauge("vllm:num_requests_waiting", "Sequences in the queue.", statistics.waiting);
  report.gauge("vllm:kv_cache_usage_perc", "KV pages in use, from 0 to 1.", statistics.kv_usage);
  const int pages = memory.pages.empty() ? 0 : std::ranges::max(memory.pages);
  report.info("vllm:cache_config_info", "Tokens in a KV page, and pages in the largest pool.",
              {{"block_size", std::to_string(memory.page_tokens)},
               {"num_gpu_blocks", std::to_string(pages)}});
  report.counter("vllm:prompt_tokens_total", "Tokens of prompts.", statistics.prompt_tokens);
  report.counter("vllm:generation_tokens_total", "Tokens generated.", statistics.output_tokens);
  report.counter("vllm:prefix_cache_queries_total", "Prompt tokens looked up in the cache.",
                 statistics.prompt_tokens);
  report.counter("vllm:prefix_cache_hits_total", "Prompt tokens found in the cache.",
                 statistics.cached_tokens);
  report.counter("vllm:num_preemptions_total", "Sequences put back in the queue for lack of pages.",
                 statistics.preemptions);
  report.counter("vllm:spec_decode_num_drafts_total", "Drafts checked.", statistics.drafts);
  report.counter("vllm:spec_decode_num_draft_tokens_total", "Tokens in those drafts.",
                 statistics.drafted_tokens);
  report.counter("vllm:spec_decode_num_accepted_tokens_total", "Draft tokens that were right.",
                 statistics.accepted_tokens);
  report.histogram("vllm:time_to_first_token_seconds", "From a request to its first token.",
                   statistics.first_token);
  report.histogram("vllm:inter_token_latency_seconds", "From one token to the next.",
                   statistics.between_tokens);
  report.counter("lanner:steps_total", "Forward passes.", statistics.steps);

  report.begin("lanner:http_requests_total", "Finished HTTP requests.", "counter");
  const std::lock_guard lock(mutex_);
  for (const auto& [key, count] : requests_) {
    report.sample("lanner:http_requests_total",
                  {{"route", key.first}, {"status", std::to_string(key.second)}},
                  static_cast<double>(count));
  }
  return std::move(report.text);
}

}  // namespace lanner
