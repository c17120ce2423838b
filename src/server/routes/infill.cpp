// llama.cpp's /infill, as its editor plug-ins call it.

#include <algorithm>
#include <chrono>

#include "api/request/fields.h"
#include "base/json.h"
#include "server/dialects.h"
#include "server/http_fields.h"
#include "server/routes/fill_in.h"

namespace lanner {
namespace {

class InfillReply final : public Reply {
 public:
  InfillReply(const RequestField& body, const ServedModel& model)
      : Reply(body["stream"].flag(false)),
        model_(model.name),
        least_indent_(body["n_indent"].limit(0).value_or(0)),
        time_limit_(std::max(body["t_max_predict_ms"].limit(-1).value_or(0), 0)) {
    for (const RequestField& path : body["response_fields"].items())
      fields_.push_back(path.string());
  }

  void begin(std::span<const Stream>) override {}

  void add(Event event) override {
    if (is_complete_) return;
    if (event.kind == Event::Kind::Text) return add_text(event.text);
    if (event.kind != Event::Kind::Finish) return;
    stop_type_ = event.reason == FinishReason::Length ? "limit"
                 : event.text.empty()                 ? "eos"
                                                      : "word";
    stopping_word_ = event.text;
    if (indent_) text_ += *indent_;
  }

  bool is_complete() const override { return is_complete_; }

  void end(const Usage& usage) override {
    const double first = usage.seconds_to_first_token;
    const double rest = std::max(usage.seconds_to_last_token - first, 0.0);
    const int computed = usage.prompt_tokens - usage.cached_tokens;
    const Json all = {{"content", text_},
                      {"stop", true},
                      {"model", model_},
                      {"stop_type", stop_type_},
                      {"stopping_word", stopping_word_},
                      {"truncated", false},
                      {"tokens_predicted", usage.output_tokens},
                      {"tokens_evaluated", usage.prompt_tokens},
                      {"tokens_cached", usage.cached_tokens},
                      {"timings",
                       {{"cache_n", usage.cached_tokens},
                        {"prompt_n", computed},
                        {"prompt_ms", 1000 * first},
                        {"prompt_per_second", first > 0 ? computed / first : 0},
                        {"predicted_n", usage.output_tokens},
                        {"predicted_ms", 1000 * rest},
                        {"predicted_per_second", rest > 0 ? usage.output_tokens / rest : 0}}}};
    const std::string json = dump_json(fields_.empty() ? all : chosen_fields(all));
    streamed() ? send(json) : set_body(json);
  }

 private:
  // It ends before a line that is indented too little, or at the end of a line once time is up.
  void add_text(const std::string& text) {
    const auto now = std::chrono::steady_clock::now();
    if (!began_) began_ = now;
    const bool is_late = time_limit_.count() > 0 && now - *began_ > time_limit_;
    for (const char c : text) {
      if (indent_ && (c == ' ' || c == '\t')) {
        *indent_ += c;
        continue;
      }
      const bool is_outdented =
          indent_ && c != '\n' && c != '\r' && std::ssize(*indent_) < least_indent_;
      is_complete_ = is_outdented || (c == '\n' && is_late);
      if (is_complete_) break;
      text_ += std::exchange(indent_, std::nullopt).value_or("") + c;
      if (c == '\n' && least_indent_ > 0) indent_.emplace();
    }
    if (streamed() && !text_.empty()) {
      send(dump_json({{"content", std::exchange(text_, {})}, {"stop", false}}));
    }
  }

  // A path such as "timings/prompt_n" is its own key.
  Json chosen_fields(const Json& all) const {
    const Json flat = all.flatten();
    Json chosen = Json::object();
    for (const std::string& path : fields_) {
      if (all.contains(path)) chosen[path] = all[path];
      if (flat.contains('/' + path)) chosen[path] = flat['/' + path];
    }
    return chosen;
  }

  const std::string model_;
  const int least_indent_;
  const std::chrono::milliseconds time_limit_;
  std::vector<std::string> fields_;
  std::optional<std::chrono::steady_clock::time_point> began_;
  std::string text_;                   // not sent yet
  std::optional<std::string> indent_;  // of a new line, held back until more of it comes
  std::string stop_type_ = "limit", stopping_word_;
  bool is_complete_ = false;
};

// The samplers that lanner has always run, in its own order. The plug-ins also name "infill".
void check_samplers(const RequestField& samplers) {
  constexpr std::string_view kKnown[] = {"top_k",       "top_p",     "min_p",
                                         "temperature", "penalties", "infill"};
  for (const RequestField& sampler : samplers.items()) {
    if (std::ranges::count(kKnown, sampler.string()) == 0) sampler.reject("is not supported");
  }
}

}  // namespace

Translation translate_infill(const RequestField& body, const ServedModel& model) {
  check_samplers(body["samplers"]);
  refuse_fields(body, {"logprobs", "top_logprobs"});
  Json common = body.object();
  for (const char* own : {"samplers", "n_indent", "t_max_predict_ms"}) common.erase(own);
  Request request = read_http_fields(RequestField(common));
  refuse_unless(request_field("n").find_in(body), 1);

  std::vector<OtherFile> files;
  for (const RequestField& file : body["input_extra"].items()) {
    files.push_back({file["filename"].string_or_empty(), file["text"].required().string()});
  }
  const RequestField suffix = body["input_suffix"].required();
  const std::string prefix =
      body["input_prefix"].required().string() + body["prompt"].string_or_empty();
  request.prompt = fill_in_prompt({prefix, suffix.string(), files}, suffix, model, request);
  return {std::move(request), std::make_unique<InfillReply>(body, model)};
}

}  // namespace lanner
