#include "base/json.h"
#include "cli/input.h"
#include "cli/options.h"
#include "cli/output.h"
#include "engine/load/tensor_parallel.h"
#include "measure/evaluate.h"

namespace lanner {
namespace {

Json describe(const Evaluation& evaluation) {
  Json result = {{"perplexity", evaluation.perplexity},
                 {"tokens", evaluation.tokens},
                 {"logprobs", evaluation.logprobs}};
  if (const auto& comparison = evaluation.comparison) {
    result["against_perplexity"] = comparison->other_perplexity;
    result["kl_divergence"] = comparison->kl_divergence;
    result["top1_agreement"] = comparison->top1_agreement;
  }
  return result;
}

std::string tabulate(const Evaluation& evaluation) {
  std::vector<TableRow> rows = {{"tokens scored", std::to_string(evaluation.logprobs.size())},
                                {"perplexity", str("{:.4f}", evaluation.perplexity)}};
  if (const auto& comparison = evaluation.comparison) {
    rows.push_back({"perplexity of the other", str("{:.4f}", comparison->other_perplexity)});
    rows.push_back({"KL divergence", str("{:.6f}", comparison->kl_divergence)});
    rows.push_back({"top-1 agreement", str("{:.2f}%", 100 * comparison->top1_agreement)});
  }
  return format_table(rows, 2);
}

class Eval final : public Command {
 public:
  Eval()
      : Command("eval", "Measure perplexity on a text, or compare two models on it",
                {"lanner eval openai-community/gpt2 book.txt",
                 "lanner eval q4.gguf book.txt --against original/",
                 "lanner eval model/ book.txt --against model/ --against-device reference"}) {
    add({
        model_argument(engine_options_.model),
        {"FILE", "", "The text, or - for piped input", text(file_)},
        {"--against", "MODEL2",
         "Add KL divergence and top-1 agreement with this model, which --quantize, --kv-type "
         "and --tensor-parallel leave alone",
         text(other_model_)},
        {"--against-device", "NAME", "Where MODEL2 runs, if not on --device", text(other_device_)},
        json_flag(json_),
    });
    add(loading_options(engine_options_));
  }

  void run() override {
    skip_unnamed_tower(engine_options_);
    if (follow_rank_0(engine_options_)) return;
    const std::string text = read_text(file_);
    if (text.empty()) fail("{} is empty, so there is nothing to score", input_name(file_));
    Engine engine(engine_options_);
    std::optional<Engine> other;
    if (!other_model_.empty() || !other_device_.empty()) other.emplace(other_options());
    const Evaluation evaluation = evaluate(engine, text, other ? &*other : nullptr);
    json_ ? print_json(describe(evaluation)) : print(tabulate(evaluation));
  }

 private:
  EngineOptions other_options() const {
    EngineOptions other = engine_options_;
    if (!other_model_.empty()) other.model = other_model_;
    if (!other_device_.empty()) other.device = other_device_;
    other.quantize.clear();
    other.draft = kNoDraft;
    other.draft_tokens = 0;
    other.kv_type.reset();
    other.tensor_parallel = 0;
    return other;
  }

  EngineOptions engine_options_{.draft = std::string(kNoDraft), .workload = Workload::Single};
  std::string file_, other_model_, other_device_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> eval_command() { return std::make_unique<Eval>(); }

}  // namespace lanner
