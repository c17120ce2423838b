#include "base/json.h"
#include "base/log.h"
#include "cli/answer.h"
#include "cli/chat/terminal_chat.h"
#include "cli/input.h"
#include "cli/options.h"
#include "cli/output.h"
#include "engine/load/tensor_parallel.h"
#include "engine/run/task_check.h"
#include "text/chat/effort.h"

namespace lanner {
namespace {

// Unfiltered sampling soon derails a small model, and many models recommend nothing better.
void set_default_sampling(SamplingOptions& sampling, const GenerationDefaults& model) {
  if (sampling.temperature || model.temperature) return;
  sampling.temperature = 0.6F;
  if (!sampling.top_p && !model.top_p) sampling.top_p = 0.9F;
}

Json describe_answer(Stream& stream, bool with_logprobs) {
  const Choice answer = stream.collect().choices.at(0);
  std::vector<Token> tokens;
  std::vector<float> logprobs;
  for (const ScoredToken& scored : answer.tokens) {
    tokens.push_back(scored.token);
    logprobs.push_back(scored.logprob);
  }
  Json result = {{"text", answer.text},
                 {"tokens", tokens},
                 {"prompt_tokens", std::vector(stream.prompt().begin(), stream.prompt().end())},
                 {"finish_reason", finish_reason_name(answer.reason)},
                 {"drafted_tokens", stream.usage().drafted_tokens},
                 {"accepted_tokens", stream.usage().accepted_tokens}};
  if (!answer.reasoning.empty()) result["reasoning"] = answer.reasoning;
  if (with_logprobs) result["logprobs"] = logprobs;
  return result;
}

class Run final : public Command {
 public:
  Run()
      : Command("run", "Answer a prompt, or chat on the terminal",
                {"lanner run HuggingFaceTB/SmolLM2-135M-Instruct",
                 "lanner run model.gguf \"Summarize this:\" < notes.txt",
                 "lanner run model.gguf \"What is this?\" --image photo.jpg",
                 "lanner run model.gguf \"Name a city.\" --json-schema city.json",
                 "lanner run openai-community/gpt2 --raw \"Once upon a time\" --max-tokens 50"}) {
    add({
        model_argument(engine_options_.model),
        {"[PROMPT]", "", "Piped input follows it. With neither, a chat begins", any_text(prompt_)},
        {"--raw", "", "Continue the prompt as it is, with no chat template", flag(raw_)},
        {"--system", "TEXT", "The system message", any_text(system_)},
        {"--image", "FILE", "Show a JPEG, PNG or WebP before the text; may be repeated",
         each_text(image_files_)},
        field_option("max_tokens", request_),
        field_option("min_tokens", request_),
        field_option("stop", request_),
        field_option("ignore_eos", request_),
        {"--json-schema", "FILE", "Answer with JSON that fits this schema", text(schema_file_)},
        field_option("regex", request_),
        choice_option("--reasoning-effort", "LEVEL",
                      std::string(request_field("reasoning_effort").help),
                      {kEffortLevels.begin(), kEffortLevels.end()}, text(reasoning_effort_)),
        field_option("reasoning_budget", request_),
        json_flag(json_),
        {"--logprobs", "", "With --json, add each token's log-probability", flag(logprobs_)},
    });
    add(sampling_options(request_));
    add(loading_options(engine_options_));
  }

  void run() override {
    if (prompt_ && image_files_.empty()) skip_unnamed_tower(engine_options_);
    if (follow_rank_0(engine_options_)) return;
    if (raw_ && system_) fail<UsageError>("--raw has no system message; leave out one of the two");
    if (!schema_file_.empty() && request_.constraint) {
      fail<UsageError>("give --json-schema or --regex, not both");
    }
    require_utf8_text(prompt_.value_or(""), "PROMPT");
    require_utf8_text(system_.value_or(""), "--system");
    if (!schema_file_.empty()) {
      const Json schema = read_json(schema_file_);
      request_field("json_schema").read(RequestField(schema, "--json-schema").required(), request_);
    }
    if (logprobs_) request_.logprobs = 0;
    for (const std::string& file : image_files_) images_.push_back(read_image(file));

    if (!prompt_ && input_is_terminal()) {
      chat();
    } else {
      answer(whole_prompt());
    }
  }

 private:
  void chat() {
    if (json_) fail<UsageError>("--json needs a PROMPT or piped input");
    LineEditor editor;
    Engine engine(engine_options_);
    require_task(engine.model(), Task::Generate);
    chat_on_terminal(engine, editor, opening(engine));
  }

  void answer(const std::string& prompt) {
    Engine engine(engine_options_);
    require_task(engine.model(), Task::Generate);
    Stream stream = engine.submit(single_turn(engine, opening(engine), prompt));
    if (json_) {
      print_json(describe_answer(stream, logprobs_));
    } else {
      print_answer(stream);
    }
    print_speed(stream.usage());
  }

  std::string whole_prompt() const {
    const std::string given = prompt_.value_or("");
    const std::string piped = input_is_terminal() ? "" : read_text("-");
    if (!prompt_ && piped.empty()) {
      fail<UsageError>("there is no prompt: give one, pipe one in, or run on a terminal to chat");
    }
    return given.empty() || piped.empty() ? given + piped : given + "\n\n" + piped;
  }

  ChatOpening opening(const Engine& engine) const {
    ChatOpening opening{request_, raw_, system_, reasoning_effort_, images_};
    set_default_sampling(opening.request.sampling, engine.text().defaults);
    if (!raw_ && !system_ && engine.text().chat_template.source().empty()) {
      log_info("this model has no chat template, so it continues the prompt, as with --raw");
      opening.raw = true;
    }
    return opening;
  }

  EngineOptions engine_options_{.workload = Workload::Single};
  Request request_;
  std::optional<std::string> prompt_, system_;
  std::string schema_file_, reasoning_effort_;
  std::vector<std::string> image_files_;
  std::vector<ImageFile> images_;
  bool raw_ = false, json_ = false, logprobs_ = false;
};

}  // namespace

std::unique_ptr<Command> run_command() { return std::make_unique<Run>(); }

}  // namespace lanner
