// Makes a model say given texts while its draft head guesses, and prints the logits of each guess.
// The steps check drafts of which none, some or all are right, whatever the head guessed. Two
// drafts in three are started while the step before is in flight, and so follow what the device
// accepts.
//
// Standard input: {"model", "draft", "device", "frequent", "guesses", "waves": [[{"tokens",
// "prompt"}]]}. With "offload", the model is split in that one of its ways, both parts on one
// device.

#include <deque>
#include <iostream>
#include <iterator>

#include "base/json.h"
#include "engine/load/model_plan.h"
#include "scheduler/scheduler.h"
#include "speculation/head_drafter.h"

namespace lanner {
namespace {

struct Text {
  std::vector<Token> tokens;
  int number;
};

const Text& text_of(const Sequence& sequence) { return *static_cast<const Text*>(sequence.owner); }

SchedulerOptions scheduler_options(const ModelPlan& plan) {
  const MemoryPlan& memory = plan.memory;
  CacheShape cache{.page_tokens = memory.page_tokens, .state_slots = memory.limits.state_slots};
  for (size_t group = 0; group < memory.pages.size(); ++group) {
    cache.groups.push_back({plan.model.program.groups[group].window, memory.pages[group]});
  }
  return {.limits = memory.limits, .cache = cache, .chunk_rows = memory.chunk_rows};
}

class Rehearsal {
 public:
  Json rounds = Json::array();

  Rehearsal(const ModelPlan& plan, Executor& executor, const Json& order)
      : vocabulary_(plan.model.vocabulary_size),
        guesses_(order["guesses"]),
        executor_(executor),
        scheduler_(scheduler_options(plan)),
        drafter_(make_head_drafter(*plan.model.head, {order["frequent"] ? 9.0 : 1.0, 1})) {}

  void run(const Json& wave) {
    std::vector<Sequence*> sequences;
    for (const Json& one : wave) {
      Text& text = texts_.emplace_back(one["tokens"], static_cast<int>(texts_.size()));
      const auto prompt_end = text.tokens.begin() + one["prompt"].get<int>();
      sequences.push_back(&scheduler_.add({.prompt = {text.tokens.begin(), prompt_end},
                                           .max_tokens = int(text.tokens.end() - prompt_end),
                                           .resume_from = one["prompt"]},
                                          &text));
    }
    while (start_step()) {
      const bool is_ahead = ++turn_ % 3 != 0;
      if (!is_ahead) scheduler_.complete(executor_.wait());
      const bool is_guessing = turn_ % 5 != 0 && start_guesses();  // some steps are plain ones
      if (is_ahead) scheduler_.complete(executor_.wait());
      if (is_guessing) draft();
    }
    for (Sequence* sequence : sequences) {
      drafter_->forget(*sequence);
      scheduler_.remove(*sequence);
    }
  }

 private:
  std::vector<DraftOrder> order_drafts() {
    std::vector<DraftOrder> orders;
    for (const auto& sequence : scheduler_.batch()) {
      if (sequence->draft_room() == 0) continue;
      drafter_->forecast(*sequence, {});
      orders.push_back({sequence.get(), std::min(guesses_, sequence->draft_room())});
    }
    return orders;
  }

  bool start_guesses() {
    const std::vector<DraftOrder> orders = order_drafts();
    const Step* step = orders.empty() ? nullptr : drafter_->plan_guesses(scheduler_, orders);
    if (!step) return false;
    guessing_ = *step;
    guessing_.return_logits = true;
    executor_.submit(guessing_);
    executor_.sample({});
    return true;
  }

  Json logits_of(const Sequence& sequence, const StepResult& result) const {
    Json rows = Json::array();
    for (size_t i = 0; i < result.outputs.size() && rows.size() < sequence.draft.size(); ++i) {
      const StepOutput& output = guessing_.outputs[i % guessing_.outputs.size()];
      if (guessing_.sequences[output.sequence].slot != sequence.slot) continue;
      const auto row = std::span(result.logits).subspan(i * vocabulary_, vocabulary_);
      rows.push_back(std::vector(row.begin(), row.end()));
    }
    return rows;
  }

  void draft() {
    const StepResult& result = executor_.wait();
    drafter_->collect_guesses(result);
    const std::vector<DraftOrder> orders = order_drafts();
    drafter_->draft(orders);
    for (const DraftOrder& order : orders) {
      Sequence& sequence = *order.sequence;
      if (sequence.draft.empty()) continue;
      const Text& text = text_of(sequence);
      rounds.push_back({{"text", text.number},
                        {"known", sequence.known()},
                        {"cached", sequence.cached_tokens},
                        {"guesses", sequence.draft},
                        {"logits", logits_of(sequence, result)}});
      const int right = (turn_ + text.number) % (guesses_ + 1);
      for (int i = 0; i < std::ssize(sequence.draft); ++i) {
        sequence.draft[i] = (text.tokens[sequence.known() + i] + (i >= right)) % vocabulary_;
      }
    }
  }

  bool start_step() {
    const Step* step = scheduler_.plan();
    if (!step) return false;
    std::vector<std::vector<uint32_t>> masks;
    for (const StepOutput& output : step->outputs) {
      const StepSequence& part = step->sequences[output.sequence];
      const int position = part.position + output.row - part.first_row;
      const Token next = text_of(scheduler_.sequence_of(output)).tokens[position + 1];
      masks.emplace_back(vocabulary_ / 32 + 1)[next / 32] = 1U << next % 32;
    }
    executor_.submit(*step);
    executor_.sample(std::vector<TokenMask>(masks.begin(), masks.end()));
    return true;
  }

  int vocabulary_, guesses_, turn_ = 0;
  Executor& executor_;
  Step guessing_;
  Scheduler scheduler_;
  std::unique_ptr<Drafter> drafter_;
  std::deque<Text> texts_;
};

Json rehearse(const Json& order) {
  const ModelPlan plan = plan_model({.model = order["model"],
                                     .device = order["device"],
                                     .threads = 1,
                                     .max_batch = 4,
                                     .prefill_chunk = 40,
                                     .draft = order["draft"]});
  const MemoryPlan& memory = plan.memory;
  ModelMemory held;
  Device& device = *plan.placement.device;
  std::optional<OffloadedProgram> split;
  if (order.contains("offload")) {
    const Program& whole = plan.model.program;
    split.emplace(whole, list_offloads(whole).at(order["offload"].get<size_t>()), device, device);
  }
  ScratchSpace& scratch = held.add_scratch(
      device, (split ? split->gpu_footprint(memory.limits) : memory.footprint).scratch);
  const auto executor =
      split ? split->load(memory.limits, memory.pages, held, scratch)
            : plan.placement.load(plan.model.program, memory.limits, memory.pages, held, scratch);
  Rehearsal rehearsal(plan, *executor, order);
  for (const Json& wave : order["waves"]) rehearsal.run(wave);
  return rehearsal.rounds;
}

}  // namespace
}  // namespace lanner

int main() try {
  const std::string order(std::istreambuf_iterator<char>(std::cin), {});
  std::cout << lanner::rehearse(lanner::Json::parse(order)) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
