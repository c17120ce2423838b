#include "server/calls/metrics.h"

#include <algorithm>
#include <functional>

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

// Prometheus's text format, version 0.0.4. Most methods write one metric for all the models.
class Report {
 public:
  explicit Report(std::span<const ModelStatus> models) : models_(models) {}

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

  // `write` is given each model, and its label.
  template <class Write>
  void for_each_model(const char* name, const char* help, const char* type, const Write& write) {
    begin(name, help, type);
    for (const ModelStatus& model : models_) write(model, Labels{{"model_name", model.card.name}});
  }

  template <class Read>
  void number(const char* name, const char* help, const Read& read) {
    const char* type = std::string_view(name).ends_with("_total") ? "counter" : "gauge";
    for_each_model(name, help, type, [&](const ModelStatus& model, const Labels& labels) {
      sample(name, labels, static_cast<double>(std::invoke(read, model)));
    });
  }

  template <class T>
  void statistic(const char* name, const char* help, T Statistics::* member) {
    number(name, help, [member](const ModelStatus& model) { return model.statistics.*member; });
  }

  // `read` gives a model's counts, which are not cumulative, and their sum.
  template <class Read>
  void histogram(const char* name, const char* help, std::span<const double> bounds,
                 const Read& read) {
    for_each_model(name, help, "histogram", [&](const ModelStatus& model, const Labels& labels) {
      const auto& [counts, sum] = read(model);
      double count = 0;
      for (size_t i = 0; i < counts.size(); ++i) {
        count += static_cast<double>(counts[i]);
        const std::string bound = i < bounds.size() ? str("{}", bounds[i]) : "+Inf";
        sample(str("{}_bucket", name), {labels[0], {"le", bound}}, count);
      }
      sample(str("{}_sum", name), labels, sum);
      sample(str("{}_count", name), labels, count);
    });
  }

  std::string text;

 private:
  std::span<const ModelStatus> models_;
};

void report_engines(Report& report) {
  using Status = const ModelStatus&;
  report.statistic("vllm:num_requests_running", "Sequences in the batch.", &Statistics::running);
  report.statistic("vllm:num_requests_waiting", "Sequences in the queue.", &Statistics::waiting);
  report.statistic("vllm:kv_cache_usage_perc", "KV pages in use, from 0 to 1.",
                   &Statistics::kv_usage);
  report.for_each_model(
      "vllm:cache_config_info", "Tokens in a KV page, and pages in the largest pool.", "gauge",
      [&](Status model, Labels labels) {
        if (!model.is_loaded) return;
        const MemoryPlan& memory = model.memory;
        const int pages = memory.pages.empty() ? 0 : std::ranges::max(memory.pages);
        labels.emplace_back("block_size", std::to_string(memory.page_tokens));
        labels.emplace_back("num_gpu_blocks", std::to_string(pages));
        report.sample("vllm:cache_config_info", labels, 1);
      });
  report.statistic("vllm:prompt_tokens_total", "Tokens of prompts.", &Statistics::prompt_tokens);
  report.statistic("vllm:generation_tokens_total", "Tokens generated.", &Statistics::output_tokens);
  report.statistic("vllm:prefix_cache_queries_total", "Prompt tokens looked up in the cache.",
                   &Statistics::prompt_tokens);
  report.statistic("vllm:prefix_cache_hits_total", "Prompt tokens found in the cache.",
                   &Statistics::cached_tokens);
  report.statistic("vllm:num_preemptions_total",
                   "Sequences put back in the queue for lack of pages.", &Statistics::preemptions);
  report.statistic("lanner:encoded_images_total", "Images that the vision tower ran on.",
                   &Statistics::encoded_images);
  report.statistic("vllm:spec_decode_num_drafts_total", "Drafts checked.", &Statistics::drafts);
  report.statistic("vllm:spec_decode_num_draft_tokens_total", "Tokens in those drafts.",
                   &Statistics::drafted_tokens);
  report.statistic("vllm:spec_decode_num_accepted_tokens_total", "Draft tokens that were right.",
                   &Statistics::accepted_tokens);
  report.histogram("vllm:time_to_first_token_seconds", "From a request to its first token.",
                   LatencyHistogram::kBoundsSeconds,
                   [](Status model) { return model.statistics.first_token; });
  report.histogram("vllm:inter_token_latency_seconds", "From one token to the next.",
                   LatencyHistogram::kBoundsSeconds,
                   [](Status model) { return model.statistics.between_tokens; });
  report.statistic("lanner:steps_total", "Forward passes.", &Statistics::steps);
  report.number("lanner:model_loaded", "1 while the model is loaded.", &ModelStatus::is_loaded);
  report.number("lanner:model_memory_bytes", "What it takes of the device.",
                [](Status model) { return model.is_loaded ? bytes_of_plan(model.memory) : 0; });
  report.number("lanner:model_loads_total", "Times that it was loaded.", &ModelStatus::loads);
  report.number("lanner:model_load_seconds_total", "What those took.", &ModelStatus::load_seconds);
}

}  // namespace

void Metrics::TokenHistogram::add(int64_t tokens) {
  const auto value = static_cast<double>(tokens);
  ++counts[std::ranges::lower_bound(kBounds, value) - kBounds.begin()];
  sum += value;
}

void Metrics::count_request(std::string_view route, int status) {
  const std::lock_guard lock(mutex_);
  ++requests_[{std::string(route), status}];
}

void Metrics::count_generation(const std::string& model, const EndedGeneration& ended) {
  const std::lock_guard lock(mutex_);
  OfModel& counts = models_[model];
  if (ended.status != 200) {
    ++counts.reasons[ended.status < 500 && ended.status != 400 ? "abort" : "error"];
    return;
  }
  // vLLM counts a call of a tool as a stop.
  for (const FinishReason reason : ended.reasons) {
    ++counts.reasons[reason == FinishReason::Length ? "length" : "stop"];
  }
  const Usage& usage = ended.usage;
  const double prefill = std::max(usage.seconds_to_first_token - usage.seconds_queued, 0.0);
  const double decode = std::max(usage.seconds_to_last_token - usage.seconds_to_first_token, 0.0);
  counts.whole.add(ended.seconds);
  counts.queue.add(ended.load_seconds + usage.seconds_queued);
  counts.inference.add(prefill + decode);
  counts.prefill.add(prefill);
  counts.decode.add(decode);
  const int64_t steps = usage.output_tokens / std::max<int64_t>(std::ssize(ended.reasons), 1) - 1;
  if (steps > 0) counts.per_token.add(decode / static_cast<double>(steps));
  counts.prompt_tokens.add(usage.prompt_tokens);
  counts.output_tokens.add(usage.output_tokens);
}

void Metrics::count_retrieval(const std::string& model, int64_t tokens, double seconds) {
  const std::lock_guard lock(mutex_);
  OfModel& counts = models_[model];
  ++counts.reasons["stop"];
  counts.whole.add(seconds);
  counts.prompt_tokens.add(tokens);
}

std::string Metrics::report(std::vector<ModelStatus> models) const {
  std::erase_if(models, [](const ModelStatus& model) {
    return model.loads == 0 && model.statistics.waiting == 0;
  });
  Report report(models);
  report_engines(report);

  const std::lock_guard lock(mutex_);
  const OfModel none;
  const auto counts_of = [&](const ModelStatus& model) -> const OfModel& {
    const auto found = models_.find(model.card.name);
    return found == models_.end() ? none : found->second;
  };
  const auto latency = [&](const char* name, const char* help, LatencyHistogram OfModel::* member) {
    report.histogram(name, help, LatencyHistogram::kBoundsSeconds,
                     [&](const ModelStatus& model) { return counts_of(model).*member; });
  };
  const auto tokens = [&](const char* name, const char* help, TokenHistogram OfModel::* member) {
    report.histogram(name, help, TokenHistogram::kBounds,
                     [&](const ModelStatus& model) { return counts_of(model).*member; });
  };
  latency("vllm:e2e_request_latency_seconds", "From a request to its last byte.", &OfModel::whole);
  latency("vllm:request_queue_time_seconds", "Waiting for the model and the batch.",
          &OfModel::queue);
  latency("vllm:request_inference_time_seconds", "From there to the last token.",
          &OfModel::inference);
  latency("vllm:request_prefill_time_seconds", "From there to the first token.", &OfModel::prefill);
  latency("vllm:request_decode_time_seconds", "From the first token to the last.",
          &OfModel::decode);
  latency("vllm:request_time_per_output_token_seconds", "That, for each token.",
          &OfModel::per_token);
  tokens("vllm:request_prompt_tokens", "Tokens in a request's prompts.", &OfModel::prompt_tokens);
  tokens("vllm:request_generation_tokens", "Tokens in its answers.", &OfModel::output_tokens);
  report.for_each_model("vllm:request_success_total", "Answers, by how they ended.", "counter",
                        [&](const ModelStatus& model, const Labels& labels) {
                          for (const auto& [reason, count] : counts_of(model).reasons) {
                            report.sample("vllm:request_success_total",
                                          {{"finished_reason", std::string(reason)}, labels[0]},
                                          static_cast<double>(count));
                          }
                        });

  report.begin("lanner:http_requests_total", "Finished HTTP requests.", "counter");
  for (const auto& [key, count] : requests_) {
    report.sample("lanner:http_requests_total",
                  {{"route", key.first}, {"status", std::to_string(key.second)}},
                  static_cast<double>(count));
  }
  return std::move(report.text);
}

}  // namespace lanner
