#include "engine/load/speculation.h"

#include <algorithm>
#include <cstdlib>

#include "base/log.h"
#include "base/option_name.h"
#include "engine/engine_parts.h"
#include "engine/load/work.h"
#include "hub/hub.h"
#include "speculation/ngram_drafter.h"

namespace lanner {
namespace {

// Models of one family differ in their control tokens, and in how far the list is padded.
constexpr int kMaxExtraTokens = 1024;
constexpr int kTypicalPosition = 512, kTypicalRows = 8;
// A draft model that takes more of a step than this loses time, however well it guesses.
constexpr double kHopelessDraftCost = 0.7;

// Costs are estimated, not timed, so that a request runs the same steps each time.
struct StepCost {
  double first_row, further_row;
};

StepCost cost_of(const Program& program, KvType kv_type, const DeviceSpeeds& speeds) {
  double each = prefill_operations(program, kTypicalPosition, 1) / speeds.operations_per_byte;
  for (const State& state : program.states) each += sizeof(float) * state.floats;
  const double one = decode_bytes(program, kv_type, 1, kTypicalPosition);
  const double several = decode_bytes(program, kv_type, kTypicalRows, kTypicalPosition);
  return {.first_row = one + each + speeds.bytes_per_op * std::ssize(program.ops),
          .further_row = each + (several - one) / (kTypicalRows - 1)};
}

DraftCosts draft_costs(const ModelPlan& plan) {
  // The CPU's part of a split model sets its pace.
  const bool split = plan.memory.host && plan.memory.host->footprint.weight_bytes > 0;
  const DeviceSpeeds speeds = (split ? plan.placement.cpu : plan.placement.device)->info().speeds;
  const KvType kv_type = plan.memory.limits.kv_type;
  const StepCost target = cost_of(plan.model.program, kv_type, speeds);
  const StepCost draft = plan.draft ? cost_of(plan.draft->program, kv_type, speeds) : StepCost{};
  return {.row = target.further_row / target.first_row,
          .slowdown = speeds.slowdown,
          .draft_step = (draft.first_row - draft.further_row) / target.first_row,
          .draft_row = draft.further_row / target.first_row,
          .surcharge = speeds.surcharge};
}

void check_vocabulary(const Tokenizer& target, const Tokenizer& draft) {
  const auto refuse = [](const std::string& difference) {
    fail(
        "the draft model has another vocabulary: {}; use a smaller model of the same family, or "
        "{}",
        difference, option_setting("draft", kNgramDraft));
  };
  if (std::abs(draft.size() - target.size()) > kMaxExtraTokens) {
    refuse(str("{} tokens, and the model has {}", draft.size(), target.size()));
  }
  for (Token token = 0; token < std::min(target.size(), draft.size()); ++token) {
    const auto is_text = [&](const Tokenizer& tokenizer) {
      return !tokenizer.is_special(token) && !tokenizer.bytes(token).empty();
    };
    if (is_text(target) && is_text(draft) && target.bytes(token) != draft.bytes(token)) {
      refuse(str("its token {} is {:?}, and the model's is {:?}", token, draft.bytes(token),
                 target.bytes(token)));
    }
  }
}

ModelFiles draft_files(const std::string& name, Fetch fetch) {
  try {
    return ModelFiles(locate_model(name, fetch));
  } catch (const Error& error) {
    fail("{} takes ngram or a model: {}", option_name("draft"), error.what());
  }
}

// --quantize is refused for a model that is quantized already, as a draft well may be.
Model read_draft(const ModelFiles& files, EngineOptions options) {
  options.vision = false;  // it guesses from the text alone
  try {
    return read_model(files, options);
  } catch (const Error&) {
    if (options.quantize.empty()) throw;
    return read_model(files, {.vision = false});
  }
}

}  // namespace

std::optional<Model> read_draft_model(const ModelFiles& target, const EngineOptions& options) {
  if (options.draft.empty() || options.draft == kNgramDraft) return std::nullopt;
  check_vocabulary(Tokenizer::load(target),
                   Tokenizer::load(draft_files(options.draft, Fetch::TextOnly)));
  Model model = read_draft(draft_files(options.draft, Fetch::Everything), options);
  if (model.task != Task::Generate)
    fail("the draft model {} does not generate text", options.draft);
  return model;
}

std::unique_ptr<Speculator> make_speculator(const ModelPlan& plan, const ModelText& text,
                                            std::unique_ptr<Drafter> model_drafter) {
  const MemoryPlan& memory = plan.memory;
  if (memory.draft_tokens == 0) return nullptr;
  if (text.defaults.repetition_penalty.value_or(1) != 1) {
    log_warning(
        "this model asks for a repetition penalty, and a request with one drafts nothing; "
        "set the penalty to 1 to speculate");
  }
  const DraftCosts costs = draft_costs(plan);
  if (!plan.draft) {
    return std::make_unique<Speculator>(make_ngram_drafter(), costs, memory.draft_tokens);
  }
  if (costs.draft_step + costs.draft_row + costs.row > kHopelessDraftCost) {
    log_warning("the draft model is too near the model's size to save time, and will rarely run");
  }
  return std::make_unique<Speculator>(std::move(model_drafter), costs, memory.draft_tokens);
}

}  // namespace lanner
