#include "engine/load/speculation.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/log.h"
#include "base/option_name.h"
#include "engine/engine_parts.h"
#include "engine/load/work.h"
#include "hub/hub.h"
#include "models/drafters/drafters.h"
#include "program/op_description.h"
#include "speculation/head_drafter.h"
#include "speculation/ngram_drafter.h"

namespace lanner {
namespace {

static_assert(kMaxDraftTokens <= kMaxGuesses && kMaxDraftTokens < kKeptPositions &&
              2 * kMaxDraftTokens <= kMaxUncounted);

// Models of one family differ in their control tokens, and in how far the list is padded.
constexpr int kMaxExtraTokens = 1024;
constexpr int kTypicalPosition = 512, kTypicalRows = 8;
// A draft model that takes more of a step than this loses time, however well it guesses.
constexpr double kHopelessDraftCost = 0.7;
// A desktop's card reads its memory about eight times as fast as its processor does.
constexpr double kGpuTimeForCpuTime = 0.125;

// Costs are estimated, not timed, so that a request runs the same steps each time.
struct StepCost {
  double first_row, further_row;
};

bool is_split(const ModelPlan& plan) {
  return plan.memory.host && plan.memory.host->footprint.weight_bytes > 0;
}

// The CPU's part of a split model sets its pace.
DeviceSpeeds speeds_of(const ModelPlan& plan) {
  return (is_split(plan) ? plan.placement.cpu : plan.placement.device)->info().speeds;
}

StepCost cost_on_one_device(const ModelPlan& plan, const Program& program, int pass) {
  const DeviceSpeeds speeds = speeds_of(plan);
  const KvType kv_type = plan.memory.limits.kv_type;
  double each = prefill_operations(program, kTypicalPosition, 1, pass) / speeds.operations_per_byte;
  for (const State& state : program.states) each += pass == 0 ? sizeof(float) * state.floats : 0;
  const double one = decode_bytes(program, kv_type, 1, kTypicalPosition, pass);
  const double several = decode_bytes(program, kv_type, kTypicalRows, kTypicalPosition, pass);
  return {.first_row = one + each + speeds.bytes_per_op * std::ssize(ops_of_pass(program, pass)),
          .further_row = each + (several - one) / (kTypicalRows - 1)};
}

StepCost cost_of(const ModelPlan& plan, const Program& program, int pass = 0) {
  const StepCost whole = cost_on_one_device(plan, program, pass);
  if (!is_split(plan)) return whole;
  StepCost cost{whole.first_row * kGpuTimeForCpuTime, whole.further_row * kGpuTimeForCpuTime};
  if (&program != &plan.model.program) return cost;  // a draft model is all on the GPU
  for (const Program* part : plan.placement.offloaded->cpu_programs()) {
    if (pass >= part->passes()) continue;
    const StepCost own = cost_on_one_device(plan, *part, pass);
    cost.first_row += own.first_row * (1 - kGpuTimeForCpuTime);
    cost.further_row += own.further_row * (1 - kGpuTimeForCpuTime);
  }
  return cost;
}

// A head's costs are those of its cheapest pass, which is its last.
DraftCosts draft_costs(const ModelPlan& plan) {
  const Model& model = plan.model;
  const StepCost target = cost_of(plan, model.program);
  const StepCost draft = plan.draft   ? cost_of(plan, plan.draft->program)
                         : model.head ? cost_of(plan, model.program, model.program.passes() - 1)
                                      : StepCost{};
  DraftCosts costs{.row = target.further_row / target.first_row,
                   .slowdown = speeds_of(plan).slowdown,
                   .draft_step = (draft.first_row - draft.further_row) / target.first_row,
                   .draft_row = draft.further_row / target.first_row,
                   .surcharge = speeds_of(plan).surcharge,
                   .even_drafts = model.head.has_value()};
  if (model.head && model.head->steps == DraftHead::Steps::Block) {
    costs.block_step = std::exchange(costs.draft_step, 0);
    costs.block_rows = std::exchange(costs.draft_row, 0) * model.head->block_rows;
  }
  return costs;
}

PassCosts pass_costs(const ModelPlan& plan) {
  const Program& program = plan.model.program;
  const double step = cost_of(plan, program).first_row;
  return {.whole = cost_of(plan, program, kWholeDraftPass).first_row / step,
          .frequent = cost_of(plan, program, program.passes() - 1).first_row / step};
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
    fail("{} takes auto, none, ngram, mtp or a model: {}", option_name("draft"), error.what());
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

// `head` is null for the model's own.
void add_head(ModelPlan& plan, const ModelFiles* head, const EngineOptions& options) {
  const HeadOptions how{.build = build_options(options), .keeps_bits = options.deterministic};
  Model model = head ? with_head(plan.model, *head, how) : with_own_head(plan.model, how);
  plan.headless = std::exchange(plan.model, std::move(model)).program;
}

// A head that nobody asked for never keeps a model from loading.
void add_any_head(ModelPlan& plan, const ModelFiles& files, const EngineOptions& options) try {
  if (plan.model.predictor) return add_head(plan, nullptr, options);
  if (const auto beside = find_side_head(files)) {
    const ModelFiles head(*beside);
    if (is_draft_head(head)) add_head(plan, &head, options);
  }
} catch (const Error& error) {
  log_warning(str("the draft head is left out: {}", error.what()));
}

}  // namespace

void read_drafter(ModelPlan& plan, const ModelFiles& files, const EngineOptions& options) {
  const std::string& name = options.draft;
  if (name == kNoDraft || name == kNgramDraft) return;
  if (options.has_auto_draft()) return add_any_head(plan, files, options);
  if (name == kMtpDraft) {
    if (plan.model.predictor) return add_head(plan, nullptr, options);
    const auto beside = find_side_head(files, "mtp-");
    if (!beside) fail("{} has no MTP head that lanner can run", plan.model.source);
    const ModelFiles head(*beside);
    return add_head(plan, &head, options);
  }
  const ModelFiles text = draft_files(name, Fetch::TextOnly);
  if (is_draft_head(text)) {
    const ModelFiles head = draft_files(name, Fetch::Everything);
    return add_head(plan, &head, options);
  }
  check_vocabulary(Tokenizer::load(files), Tokenizer::load(text));
  plan.draft = read_draft(draft_files(name, Fetch::Everything), options);
  if (plan.draft->task != Task::Generate) fail("the draft model {} does not generate text", name);
}

std::unique_ptr<Speculator> make_speculator(const ModelPlan& plan, const EngineOptions& options,
                                            std::unique_ptr<Drafter> model_drafter) {
  const int most_tokens = plan.memory.draft_tokens;
  if (most_tokens == 0) return nullptr;
  const DraftCosts costs = draft_costs(plan);
  if (plan.model.head) {
    return std::make_unique<Speculator>(make_head_drafter(*plan.model.head, pass_costs(plan)),
                                        costs, most_tokens,
                                        options.has_auto_draft() ? make_ngram_drafter() : nullptr);
  }
  if (!plan.draft) return std::make_unique<Speculator>(make_ngram_drafter(), costs, most_tokens);
  if (costs.draft_step + costs.draft_row + costs.row > kHopelessDraftCost) {
    log_warning("the draft model is too near the model's size to save time, and will rarely run");
  }
  return std::make_unique<Speculator>(std::move(model_drafter), costs, most_tokens);
}

}  // namespace lanner
