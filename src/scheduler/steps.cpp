// How the Scheduler writes a Step, and reads its result.

#include <algorithm>
#include <cassert>
#include <utility>

#include "base/sizes.h"
#include "scheduler/scheduler.h"

namespace lanner {

static_assert(kAbsentPage == kNoPage && kAbsentPage == kNoState);

void Scheduler::clear_step() {
  Flight& flight = next_flight();
  Step& step = flight.step;
  step.tokens.clear();
  step.sequences.clear();
  step.outputs.clear();
  step.types.clear();
  step.saves.clear();
  step.return_logits = false;
  for (std::vector<int32_t>& pages : step.pages) pages.clear();
  flight.sequences.clear();
  flight.table_entries = 0;
  flight.checks_drafts = false;
}

// The sequence has pages for all its rows, but perhaps not for those of its draft.
void Scheduler::append(Turn turn) {
  Sequence& sequence = *turn.sequence;
  if (turn.rows == 0 || sequence.slot < 0) return;
  const int reach = cache_.state_reach(sequence.table, sequence.scheduled, sequence.undo_from());
  int rows = std::min(turn.rows, reach - sequence.scheduled);
  if (rows == 0) return;
  if (!sequence.draft.empty()) {
    if (!cache_.grow(sequence.table, sequence.scheduled + rows)) rows = 1;
    sequence.draft.resize(rows - 1);
  }
  append_rows(sequence, rows);
  append_outputs(sequence, rows);
}

void Scheduler::append_rows(Sequence& sequence, int rows) {
  Flight& flight = next_flight();
  Step& step = flight.step;
  const int position = sequence.scheduled;
  flight.sequences.push_back(&sequence);
  step.sequences.push_back({.slot = sequence.slot,
                            .first_row = static_cast<int>(step.tokens.size()),
                            .rows = rows,
                            .position = position,
                            .first_page = flight.table_entries,
                            .adapter = sequence.spec.adapter});
  if (position == sequence.known()) {
    step.tokens.push_back(kLastSampled);
  } else {
    const auto first = sequence.tokens.begin() + position;
    step.tokens.insert(step.tokens.end(), first, first + (rows - std::ssize(sequence.draft)));
    step.tokens.insert(step.tokens.end(), sequence.draft.begin(), sequence.draft.end());
    step.sequences.back().guesses = sequence.checked = static_cast<int>(sequence.draft.size());
    flight.checks_drafts |= sequence.checked > 0;
  }
  if (cache_.is_recurrent()) {
    if (position > 0) step.sequences.back().state = sequence.table.states.back().slot;
    cache_.save_states(sequence.table, position, position + rows, sequence.undo_from(), step.saves);
  }
  const std::vector<int32_t>& types = sequence.spec.types;
  if (!types.empty() || !step.types.empty()) step.types.resize(step.tokens.size());
  if (!types.empty()) std::copy_n(types.begin() + position, rows, step.types.end() - rows);
  flight.table_entries += append_pages(step, sequence, position, rows);
}

// Returns the entries that each group's table gains.
int Scheduler::append_pages(Step& step, const Sequence& sequence, int position, int rows) const {
  const int pages = ceil_div(position + rows, cache_.page_tokens());
  for (size_t g = 0; g < step.pages.size(); ++g) {
    // The sequence may still hold pages behind the window, but will release them under this step.
    const int first = cache_.first_visible(g, position);
    const auto held = sequence.table.groups[g].pages.begin();
    step.pages[g].insert(step.pages[g].end(), first, kNoPage);
    step.pages[g].insert(step.pages[g].end(), held + first, held + pages);
  }
  return pages;
}

void Scheduler::start_guesses(Step& step, int pass) const {
  step.pass = pass;
  step.rounds = 0;
  step.tokens.clear();
  step.sequences.clear();
  step.outputs.clear();
  step.pages.resize(cache_.groups());
  for (std::vector<int32_t>& pages : step.pages) pages.clear();
}

// Each running sequence is left a page, so that a guess never causes a preemption.
int Scheduler::room_for_guesses(Sequence& sequence, int position, int rows) {
  const int page_tokens = cache_.page_tokens();
  const int wanted = std::min(position + sequence.checked + rows, options_.limits.context);
  int end = wanted;
  for (size_t g = 0; g < cache_.groups(); ++g) {
    const PageTable::Group& held = sequence.table.groups[g];
    if (position < 0 || held.first_held > cache_.first_visible(g, position)) return 0;
    const int spare = std::max(cache_.pool(g).available() - (running() - 1), 0);
    const int pages = std::min<int>(held.pages.size() + spare, ceil_div(wanted, page_tokens));
    end = std::min(end, pages * page_tokens);
  }
  const int room = end - position - sequence.checked;
  return room > 0 && cache_.grow(sequence.table, end) ? room : 0;
}

void Scheduler::add_guess_rows(Step& step, const Sequence& sequence, int position, int rows) const {
  step.sequences.push_back(
      {.slot = sequence.slot,
       .first_row = static_cast<int>(step.tokens.size()),
       .rows = rows,
       .position = position,
       .first_page = step.pages.empty() ? 0 : static_cast<int>(step.pages[0].size()),
       .rope_shift = rope_shift_at(sequence.spec.spans, sequence.known()),
       .unsettled = sequence.checked});
  append_pages(step, sequence, position, rows + step.furthest_move(step.sequences.back()));
}

void Scheduler::append_outputs(Sequence& sequence, int rows) {
  Step& step = next_flight().step;
  const SequenceSpec& spec = sequence.spec;
  const int index = static_cast<int>(step.sequences.size()) - 1;
  const int end = sequence.scheduled + rows;
  const int row_of_position_zero = step.sequences.back().first_row - sequence.scheduled;

  for (; sequence.is_scoring() && sequence.scored < end; ++sequence.scored) {
    step.outputs.push_back({.row = row_of_position_zero + sequence.scored,
                            .sequence = index,
                            .score = sequence.tokens[sequence.scored + 1],
                            .top_logprobs = spec.prompt_top_logprobs});
    step.return_logits |= spec.prompt_logits;
  }
  if (spec.pooled_row >= sequence.scheduled && spec.pooled_row < end) {
    step.outputs.push_back({.row = row_of_position_zero + spec.pooled_row, .sequence = index});
  }
  if (end < sequence.known() || spec.max_tokens == 0) return;

  const std::vector<Token>& draft = sequence.draft;
  const bool is_penalized = spec.sampling.has_penalties();
  const bool gives_history = is_penalized && !std::exchange(sequence.slot_has_history, true);
  // The slot counts the first row's sample, and the accepted guesses only in the next step.
  const int uncounted = std::exchange(sequence.uncounted, 0);
  for (int guesses = 0; guesses <= std::ssize(draft); ++guesses) {
    const int next = end - static_cast<int>(draft.size()) + guesses;
    StepOutput& output =
        step.outputs.emplace_back(StepOutput{.row = row_of_position_zero + next - 1,
                                             .sequence = index,
                                             .sampling = spec.sampling,
                                             .top_logprobs = spec.top_logprobs,
                                             .logit_bias = sequence.bias_at(next)});
    if (gives_history) {
      output.history = sequence.tokens;
      output.prompt_tokens = sequence.prompt_tokens;
    } else if (is_penalized) {
      output.uncounted.assign(sequence.tokens.end() - uncounted, sequence.tokens.end());
      output.uncounted.insert(output.uncounted.end(), draft.begin(), draft.begin() + guesses);
      output.provisional = guesses > 0;
    }
  }
}

const Sequence& Scheduler::sequence_of(const StepOutput& output) const {
  return *flights_[(planned_ - 1) % 2].sequences[output.sequence];
}

// A row of a draft counts only if each row before it sampled the token that the draft had.
void Scheduler::collect_outputs(Sequence& sequence, const Step& step, const StepResult& result,
                                int first, int end) {
  for (int output = first; output < end; ++output) {
    if (sequence.spec.pooled_row >= 0) {
      outcomes_.push_back({Outcome::Kind::Pooled, &sequence, output});
    } else if (result.outputs[output].token < 0) {
      fail(sequence);
      outcomes_.push_back({Outcome::Kind::Failed, &sequence, output});
      return;
    } else if (step.outputs[output].score != kNoToken) {
      outcomes_.push_back({Outcome::Kind::Scored, &sequence, output});
    } else {
      sequence.tokens.push_back(result.outputs[output].token);
      const bool accepted = output > first && sequence.checked > 0;
      sequence.uncounted += accepted && sequence.spec.sampling.has_penalties();
      outcomes_.push_back(
          {Outcome::Kind::Sampled, &sequence, output, accepted ? 0 : sequence.checked, accepted});
      const auto row = static_cast<size_t>(output - first);
      if (row >= sequence.draft.size() || sequence.tokens.back() != sequence.draft[row]) return;
    }
  }
}

std::span<const Outcome> Scheduler::complete(const StepResult& result) {
  assert(completed_ < planned_);
  const Flight& flight = flights_[completed_++ % 2];
  const Step& step = flight.step;
  outcomes_.clear();
  int output = 0;
  for (int i = 0; i < std::ssize(step.sequences); ++i) {
    Sequence& sequence = *flight.sequences[i];
    const StepSequence& part = step.sequences[i];
    const int known = sequence.known();
    const int first_output = output;
    while (output < std::ssize(step.outputs) && step.outputs[output].sequence == i) ++output;
    if (!sequence.is_stopped()) collect_outputs(sequence, step, result, first_output, output);
    int computed = part.position + part.rows;
    if (part.guesses > 0) {
      computed = std::max(known, sequence.known() - 1);
      cut_back(sequence, computed);
    }
    const bool only_prefills = sequence.spec.max_tokens == 0 && sequence.spec.pooled_row < 0;
    if (!sequence.is_stopped() && only_prefills && computed == sequence.prompt_tokens) {
      outcomes_.push_back({Outcome::Kind::Prefilled, &sequence, -1});
    }
    publish(sequence);
    cache_.slide(sequence.table, std::min(computed, sequence.undo_from()));
    if (--sequence.steps_in_flight == 0 && sequence.removed) vacate(sequence);
  }
  return outcomes_;
}

}  // namespace lanner
