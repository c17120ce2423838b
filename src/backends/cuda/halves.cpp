#include "backends/cuda/halves.h"

#include <algorithm>

#include "backends/cuda/costs.h"
#include "base/sizes.h"
#include "program/op_description.h"

namespace lanner::cuda {
namespace {

void copy_sequences(const Step& step, int first, int end, Step& part) {
  const StepSequence& last = step.sequences[end - 1];
  const int first_row = step.sequences[first].first_row, end_row = last.first_row + last.rows;
  const auto copy_rows = [&](const auto& from, auto& to) {
    to.clear();
    if (!from.empty()) to.assign(from.begin() + first_row, from.begin() + end_row);
  };
  copy_rows(step.tokens, part.tokens);
  copy_rows(step.types, part.types);
  copy_rows(step.saves, part.saves);
  part.pages = step.pages;
  part.sequences.assign(step.sequences.begin() + first, step.sequences.begin() + end);
  for (StepSequence& sequence : part.sequences) sequence.first_row -= first_row;
  part.outputs.clear();
  for (const StepOutput& output : step.outputs) {
    if (output.sequence < first || output.sequence >= end) continue;
    part.outputs.push_back(output);
    part.outputs.back().row -= first_row, part.outputs.back().sequence -= first;
  }
}

void wait_for(const Event& event, Queue& queue) {
  check(cudaStreamWaitEvent(queue.stream(), event.get()), "overlapping a step");
  queue.fence();
}

void record(const Event& event, const Queue& queue) {
  check(cudaEventRecord(event.get(), queue.stream()), "overlapping a step");
}

Limits halved(Limits limits) {
  limits.rows /= 2, limits.outputs /= 2;
  return limits;
}

BufferPlan place_half(const Program& program, const Limits& limits, const Card& card) {
  BufferPlan values = Plan(program, halved(limits), Plan::nowhere(card)).place_scratch();
  values.bytes = round_up(values.bytes, 1024);
  return values;
}

}  // namespace

// A part on the host would hold up both halves. The only models found to gain were dense and in
// FP8.
bool Halves::suit(const Program& program, const Limits& limits, const Card& card) {
  const auto is_hosted = [](const Op& op) {
    const auto* experts = std::get_if<Experts>(&op);
    return std::holds_alternative<Handoff>(op) || (experts && experts->hosted);
  };
  if (!program.logits || !program.inputs.empty() || !program.outputs.empty() ||
      std::ranges::any_of(program.ops, is_hosted)) {
    return false;
  }
  if (card.always_halves) return limits.outputs > 1;
  const auto is_e4m3 = [&](const Op& op) {
    const auto* linear = std::get_if<Linear>(&op);
    return linear && has_e4m3_weights(program, *linear);
  };
  const auto is_experts = [](const Op& op) { return std::holds_alternative<Experts>(op); };
  return card.hopper && limits.outputs >= 2 * kCosts.least_half_decodes && program.states.empty() &&
         std::ranges::any_of(program.ops, is_e4m3) && std::ranges::none_of(program.ops, is_experts);
}

int64_t Halves::scratch_bytes(const Program& program, const Limits& limits, const Card& card) {
  return 2 * place_half(program, limits, card).bytes;
}

Halves::Halves(const Program& program, const Limits& limits, Allocations memory, const Queue& queue)
    : limits_(halved(limits)), attention_(stream_.get(), queue.card(), queue.deterministic()) {
  const BufferPlan values = place_half(program, limits, queue.card());
  memory.scratch_offsets = values.offsets;
  for (int half = 0; half < 2; ++half, memory.scratch += values.bytes) {
    Plan plan(program, limits_, memory);
    plan.stages.resize(plan.passes[0].end_stage);
    stages_[half] = std::move(plan.stages);
    logits_[half] = plan.passes[0].logits;
  }
  for (const Op& op : ops_of_pass(program, 0)) {
    if (const auto* attend = std::get_if<Attend>(&op)) {
      if (attend->window > 0 || attend->value_queries || attend->blocks) continue;
      key_bytes_ += 1.0 * page_bytes(program.caches[attend->cache], limits.kv_type) / kPageTokens;
      ++turns_;
    } else if (const auto* linear = std::get_if<Linear>(&op);
               linear && linear->out != program.logits) {
      const double rate = has_e4m3_weights(program, *linear) ? kCosts.shared.e4m3_operations
                                                             : kCosts.shared.operations;
      for (const Projection& part : linear->parts) {
        const Weight& weight = program.weights[part.weight];
        weight_bytes_ += static_cast<double>(weight.rows * weight.row_bytes());
        row_seconds_ += 2 * static_cast<double>(weight.rows * weight.cols) / rate;
      }
    }
  }
}

double Halves::cache_bytes(const Step& step) const {
  double keys = 0;
  for (const StepSequence& sequence : step.sequences) {
    if (!goes_in_tiles(sequence, false)) keys += sequence.position + sequence.rows;
  }
  return keys * key_bytes_;
}

int Halves::share_for(const Step& attending, const Step& multiplying) const {
  return attention_share(attention_.card(), cache_bytes(attending),
                         row_seconds_ * static_cast<double>(multiplying.tokens.size()),
                         kCosts.shared.step);
}

bool Halves::cut(const Step& step, Cut& cut) const {
  const int sequences = static_cast<int>(step.sequences.size());
  if (sequences < 2 || step.pass != 0 || step.rounds != 0 || !step.details.empty()) return false;
  int middle = sequences / 2;
  if (!attention_.card().always_halves) {
    // Each half reads the weights, and each turn costs some microseconds.
    const int decodes = first_decodes(step);
    const double least_bytes =
        std::max(kCosts.least_cache_to_weights * weight_bytes_, kCosts.least_turn_bytes * turns_);
    if (attention_.deterministic() || decodes < 2 * kCosts.least_half_decodes ||
        std::ssize(step.tokens) > 2 * decodes || cache_bytes(step) <= least_bytes) {
      return false;
    }
    // Whole tiles of rows for the first half, if the second has room for the rest.
    const int tiled = std::min(round_up(decodes / 2, 128), limits_.outputs / 128 * 128);
    middle = std::max(tiled, std::min(sequences - limits_.outputs, limits_.outputs));
  }
  copy_sequences(step, 0, middle, cut[0].step);
  copy_sequences(step, middle, sequences, cut[1].step);
  for (int half = 0; half < 2; ++half)
    cut[half].attending = share_for(cut[half].step, cut[1 - half].step);
  return std::ranges::all_of(cut, [&](const Half& half) {
    return std::ssize(half.step.tokens) <= limits_.rows &&
           std::ssize(half.step.outputs) <= limits_.outputs;
  });
}

void Halves::launch(Queue& queue, const Cut& cut) {
  const int all = queue.card().multiprocessors;
  const auto run = [&](Queue& on, int half, size_t index) {
    const Stage& stage = stages_[half][index];
    const Frame& frame = cut[half].frame;
    if (const int rows = frame.rows(stage.kind).count) stage.launch(on, frame, rows);
  };
  const std::vector<Stage>& stages = stages_[0];
  queue.fence();
  for (size_t first = 0, end = 0; first <= stages.size(); first = ++end) {
    while (end < stages.size() && !stages[end].reads_caches) ++end;
    const bool is_last = end == stages.size();
    for (int half = 0; half < 2; ++half) {
      const bool is_alone = is_last || (first == 0 && half == 0);
      queue.use_multiprocessors(is_alone ? all : all - cut[1 - half].attending);
      if (first > 0) wait_for(attended_[half], queue);
      for (size_t i = first; i < end; ++i) run(queue, half, i);
      if (is_last) continue;
      record(multiplied_, queue);
      wait_for(multiplied_, attention_);
      attention_.use_multiprocessors(cut[half].attending);
      run(attention_, half, end);
      record(attended_[half], attention_);
    }
  }
}

}  // namespace lanner::cuda
