#include "scheduler/scheduler.h"

#include <algorithm>
#include <bit>
#include <cassert>
#include <utility>

#include "base/sizes.h"

namespace lanner {
namespace {

static_assert(kAbsentPage == kNoPage && kAbsentPage == kNoState);

// While others decode, a prompt gets a quarter of a chunk, so that their streams keep flowing. Much
// under this many rows, a step would spend its time reading weights.
constexpr int kMixedChunkDivisor = 4;
constexpr int kMinMixedRows = 64;
// A prompt may run beside an older one that has this many times as much left to do. Prompts of like
// size take turns instead: each then ends sooner, and can reuse the prefix of the one before.
constexpr int kOvertakingRatio = 4;
// A long prompt has up to three snapshots at round positions, for others that part from it
// anywhere. Chunks mostly end there too, and a GPU pays for each snapshot inside a chunk.
constexpr int kSnapshotParts = 4, kMinSnapshotStride = 1024;

// The rows that could run now. Past its known tokens, a sequence runs the sample in flight.
int ready_rows(const Sequence& sequence) {
  const int drafted = static_cast<int>(sequence.draft.size());
  if (sequence.removed || (drafted > 0 && sequence.steps_in_flight > 0)) return 0;
  const int end = std::max(sequence.known() + drafted, sequence.scheduled + 1);
  return std::max(0, std::min(end, sequence.row_limit()) - sequence.scheduled);
}

// The first position that it may yet be cut back to.
int undo_from(const Sequence& sequence) {
  if (sequence.spec.provisional) return sequence.prompt_tokens;
  return sequence.draft.empty() ? kNoPosition : sequence.known();
}

bool is_scoring(const Sequence& sequence) {
  return sequence.spec.prompt_top_logprobs >= 0 && sequence.scored < sequence.prompt_tokens - 1;
}

}  // namespace

Scheduler::Scheduler(const SchedulerOptions& options) : options_(options), cache_(options.cache) {
  for (int slot = options.limits.sequences - 1; slot >= 0; --slot) free_slots_.push_back(slot);
  for (Flight& flight : flights_) flight.step.pages.resize(cache_.groups());
}

Sequence& Scheduler::add(SequenceSpec spec, void* owner) {
  assert(!spec.prompt.empty() &&
         std::ssize(spec.prompt) + spec.max_tokens <= options_.limits.context);
  Sequence& sequence = *waiting_.emplace_back(std::make_unique<Sequence>());
  sequence.tokens = std::move(spec.prompt);
  sequence.prompt_tokens = sequence.known();
  sequence.table.scope = options_.prefix_cache ? 0 : spec.family;
  if (options_.prefix_cache || spec.family != 0) sequence.table.resume_from = spec.resume_from;
  sequence.spec = std::move(spec);
  sequence.owner = owner;
  ++waiting_count_;
  return sequence;
}

void Scheduler::remove(Sequence& sequence) {
  assert(!sequence.removed);
  sequence.removed = true;
  if (sequence.slot < 0) {
    --waiting_count_;
    return;
  }
  --running_count_;
  if (sequence.steps_in_flight == 0) vacate(sequence);
}

void Scheduler::revise(Sequence& sequence, std::span<const Token> tokens, int max_tokens) {
  assert(sequence.spec.provisional && sequence.steps_in_flight == 0 && !tokens.empty());
  const auto guesses = std::span(sequence.tokens).subspan(sequence.prompt_tokens);
  // The last token must run, for its logits.
  const auto right = std::ranges::mismatch(guesses, tokens.first(tokens.size() - 1)).in1;
  const int kept = sequence.prompt_tokens + static_cast<int>(right - guesses.begin());
  sequence.tokens.resize(sequence.prompt_tokens);
  sequence.tokens.insert(sequence.tokens.end(), tokens.begin(), tokens.end());
  sequence.prompt_tokens = sequence.known();
  sequence.spec.max_tokens = max_tokens;
  if (sequence.slot < 0) return;
  cut_back(sequence, std::min(sequence.scheduled, kept));
  cache_.slide(sequence.table, sequence.scheduled);
}

// What lies beyond stays in the sequence's pages until it is overwritten, and is never read.
void Scheduler::cut_back(Sequence& sequence, int position) {
  sequence.scheduled = position;
  sequence.draft.clear();
  publish(sequence);
  cache_.settle_states(sequence.table, position, kNoPosition);
}

void Scheduler::vacate(Sequence& sequence) {
  cache_.close(sequence.table);
  free_slots_.push_back(std::exchange(sequence.slot, -1));
}

void Scheduler::delete_removed() {
  const auto is_gone = [](const auto& sequence) { return sequence->removed && sequence->slot < 0; };
  if (std::ssize(running_) > running_count_) std::erase_if(running_, is_gone);
  if (std::ssize(waiting_) > waiting_count_) std::erase_if(waiting_, is_gone);
}

const Step* Scheduler::plan() {
  assert(planned_ - completed_ < 2);
  delete_removed();
  // Pages can be taken from a sequence only when no step names them.
  if (short_of_pages_ && planned_ > completed_) return nullptr;
  short_of_pages_ = false;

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

  trim_drafts();
  const int overtaking_rows = admit_overtakers();
  Budget budget = prompt_budget();
  budget.set_aside = std::min(overtaking_rows, budget.rows / 2);
  const int64_t earlier_preemptions = preemptions_;
  for (size_t i = 0; i < running_.size(); ++i) {
    if (running_[i]->is_decoding()) {
      schedule(i, ready_rows(*running_[i]));
    } else {
      schedule_prompt(i, budget);
    }
  }
  if (!short_of_pages_ && preemptions_ == earlier_preemptions) {
    while (budget.rows > 0 && budget.outputs > 0) {
      const bool must_fit = options_.whole_prompts && !step.sequences.empty();
      if (!admit(must_fit ? budget.rows : options_.limits.context)) break;
      schedule_prompt(running_.size() - 1, budget);
    }
  }
  if (step.sequences.empty()) return nullptr;

  // Only now, so that no sequence reads pages or states that another writes in the same step.
  for (size_t i = 0; i < step.sequences.size(); ++i) {
    Sequence& sequence = *flight.sequences[i];
    sequence.scheduled += step.sequences[i].rows;
    ++sequence.steps_in_flight;
    publish(sequence);
    cache_.settle_states(sequence.table, sequence.scheduled, undo_from(sequence));
  }
  ++planned_;
  return &step;
}

int Scheduler::draft_budget() const {
  const int spare = std::min(options_.limits.rows, options_.limits.outputs) - running_count_;
  const bool prompts_wait =
      (waiting_count_ > 0 && !free_slots_.empty()) ||
      !std::ranges::all_of(running_, [](const auto& sequence) { return sequence->is_decoding(); });
  const int rows = prompts_wait ? spare / 2 : spare;
  if (!cache_.is_recurrent()) return rows;
  // Each row takes a state slot. It is not worth a chat's snapshot, nor the two that a prompt
  // needs.
  return std::min(rows, std::max(cache_.state_pool().spare() - (prompts_wait ? 2 : 0), 0));
}

void Scheduler::trim_drafts() {
  int budget = draft_budget();
  for (const auto& sequence : running_) {
    if (sequence->draft.empty() || sequence->steps_in_flight > 0) continue;
    const int most = std::min(budget, sequence->draft_room());
    if (std::ssize(sequence->draft) > most) sequence->draft.resize(most);
    budget -= static_cast<int>(sequence->draft.size());
  }
}

// Returns the rows that short prompts want, which would otherwise wait for a long one to end.
int Scheduler::admit_overtakers() {
  int long_rows = 0, short_rows = 0;
  for (const auto& sequence : running_) {
    if (sequence->is_decoding()) continue;
    (long_rows == 0 ? long_rows : short_rows) += ready_rows(*sequence);
  }
  if (long_rows <= options_.chunk_rows) return 0;
  while (short_rows < options_.chunk_rows / 2 && admit(long_rows / kOvertakingRatio)) {
    short_rows += ready_rows(*running_.back());
  }
  return short_rows;
}

Scheduler::Budget Scheduler::prompt_budget() const {
  int decoding = 0;
  for (const auto& sequence : running_) {
    if (sequence->is_decoding()) decoding += ready_rows(*sequence);
  }
  int rows = std::min(options_.chunk_rows, options_.limits.rows - decoding);
  if (decoding > 0) {
    rows = std::min(rows, std::max(options_.chunk_rows / kMixedChunkDivisor, kMinMixedRows));
  }
  return {.rows = rows, .outputs = options_.limits.outputs - decoding};
}

void Scheduler::schedule_prompt(size_t index, Budget& budget) {
  const Sequence& sequence = *running_[index];
  if (budget.outputs == 0 || ready_rows(sequence) == 0) return;
  int rows = std::min(ready_rows(sequence), budget.rows - std::exchange(budget.set_aside, 0));
  if (options_.whole_prompts) rows = ready_rows(sequence);
  if (is_scoring(sequence)) {
    rows = std::min(rows, sequence.scored - sequence.scheduled + budget.outputs);
  }
  const std::vector<StepOutput>& outputs = next_flight().step.outputs;
  const size_t earlier_outputs = outputs.size();
  schedule(index, rows);
  budget.rows -= rows;
  budget.outputs -= static_cast<int>(outputs.size() - earlier_outputs);
}

void Scheduler::schedule(size_t index, int rows) {
  if (rows == 0) return;
  Sequence& sequence = *running_[index];
  const int reach = cache_.state_reach(sequence.table, sequence.scheduled, undo_from(sequence));
  rows = std::min(rows, reach - sequence.scheduled);
  if (rows == 0) return;
  if (!sequence.draft.empty()) {
    // A draft is not worth a preemption.
    if (!cache_.grow(sequence.table, sequence.scheduled + rows)) rows = 1;
    sequence.draft.resize(rows - 1);
  }
  while (!cache_.grow(sequence.table, sequence.scheduled + rows)) {
    if (planned_ > completed_) {
      short_of_pages_ = true;
      return;
    }
    preempt_newest();
    if (index == running_.size()) return;
  }
  append_rows(sequence, rows);
  append_outputs(sequence, rows);
}

// Starts the sequence at the head of the queue, if it has no more than `most_rows` to prefill.
bool Scheduler::admit(int most_rows) {
  if (waiting_.empty() || free_slots_.empty() || awaits_leader(*waiting_.front())) return false;
  Sequence& sequence = *waiting_.front();
  // Logits are not cached, so a row that wants them must run.
  const int first_output = is_scoring(sequence) ? sequence.scored : sequence.known() - 1;
  const auto reusable = std::span(sequence.tokens).first(std::min(first_output, sequence.horizon));
  std::vector<PrefixId> match = cache_.match(sequence.table.scope, reusable);
  if (sequence.known() - std::ssize(match) * cache_.page_tokens() > most_rows) return false;
  // A spare page for each running sequence, or the newcomer would soon be preempted.
  if (!cache_.has_room(match, sequence.known(), options_.chunk_rows, running_count_)) return false;

  sequence.scheduled = cache_.open(sequence.table, std::move(match));
  if (cache_.is_recurrent() && options_.prefix_cache) mark_landmarks(sequence, reusable);
  if (sequence.cached_tokens < 0) sequence.cached_tokens = sequence.scheduled;
  sequence.slot = free_slots_.back();
  sequence.slot_has_history = false;
  free_slots_.pop_back();
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  ++running_count_;
  --waiting_count_;
  return true;
}

bool Scheduler::awaits_leader(const Sequence& sequence) const {
  return sequence.spec.family != 0 && std::ranges::any_of(running_, [&](const auto& other) {
           return other->spec.family == sequence.spec.family && other->spec.leads_family &&
                  !other->removed && other->scheduled < other->prompt_tokens;
         });
}

void Scheduler::mark_landmarks(Sequence& sequence, std::span<const Token> reusable) const {
  Landmarks& landmarks = sequence.table.landmarks;
  landmarks = {.system_end = sequence.spec.system_end, .passing_from = sequence.known()};
  // Where it parts from an earlier sequence, a third is likely to part from both.
  const int shared = cache_.shared_tokens(sequence.table.scope, reusable);
  if (shared > sequence.scheduled + cache_.page_tokens()) landmarks.others.push_back(shared);
  const auto whole = static_cast<int>(std::bit_ceil<unsigned>(sequence.known()));
  const int stride = std::max(kMinSnapshotStride, whole / kSnapshotParts);
  for (int position = stride; position + stride / 2 <= sequence.known(); position += stride) {
    landmarks.others.push_back(position);
  }
}

// Its pages stay findable, so it computes again only what others have overwritten by then.
void Scheduler::preempt_newest() {
  Sequence& sequence = *running_.back();
  vacate(sequence);
  sequence.draft.clear();
  if (sequence.spec.provisional) sequence.tokens.resize(sequence.prompt_tokens);
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
  --running_count_;
  ++waiting_count_;
  ++preemptions_;
}

void Scheduler::publish(Sequence& sequence) {
  int tokens = std::min({sequence.scheduled, sequence.known(), undo_from(sequence)});
  if (!options_.prefix_cache) {
    if (sequence.spec.family == 0) return;
    tokens = std::min(tokens, sequence.prompt_tokens);
  }
  cache_.publish(sequence.table, std::span(sequence.tokens).first(tokens));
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
                            .first_page = flight.table_entries});
  if (position == sequence.known()) {
    step.tokens.push_back(kLastSampled);
  } else {
    const auto first = sequence.tokens.begin() + position;
    step.tokens.insert(step.tokens.end(), first, first + (rows - std::ssize(sequence.draft)));
    step.tokens.insert(step.tokens.end(), sequence.draft.begin(), sequence.draft.end());
    flight.checks_drafts |= !sequence.draft.empty();
  }
  if (cache_.is_recurrent()) {
    if (position > 0) step.sequences.back().state = sequence.table.states.back().slot;
    cache_.save_states(sequence.table, position, position + rows, undo_from(sequence), step.saves);
  }
  const std::vector<int32_t>& types = sequence.spec.types;
  if (!types.empty() || !step.types.empty()) step.types.resize(step.tokens.size());
  if (!types.empty()) std::copy_n(types.begin() + position, rows, step.types.end() - rows);

  const int pages = ceil_div(position + rows, cache_.page_tokens());
  for (size_t g = 0; g < step.pages.size(); ++g) {
    // The sequence may still hold pages behind the window, but will release them under this step.
    const int first = cache_.first_visible(g, position);
    const auto held = sequence.table.groups[g].pages.begin();
    step.pages[g].insert(step.pages[g].end(), first, kNoPage);
    step.pages[g].insert(step.pages[g].end(), held + first, held + pages);
  }
  flight.table_entries += pages;
}

void Scheduler::append_outputs(Sequence& sequence, int rows) {
  Step& step = next_flight().step;
  const SequenceSpec& spec = sequence.spec;
  const int index = static_cast<int>(step.sequences.size()) - 1;
  const int end = sequence.scheduled + rows;
  const int row_of_position_zero = step.sequences.back().first_row - sequence.scheduled;

  for (; is_scoring(sequence) && sequence.scored < end; ++sequence.scored) {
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

  for (int next = end - static_cast<int>(sequence.draft.size()); next <= end; ++next) {
    const bool early = next - sequence.prompt_tokens < spec.min_tokens;
    step.outputs.push_back({.row = row_of_position_zero + next - 1,
                            .sequence = index,
                            .sampling = spec.sampling,
                            .top_logprobs = spec.top_logprobs,
                            .logit_bias = early ? spec.early_logit_bias : spec.logit_bias});
  }
  if (spec.sampling.has_penalties() && !std::exchange(sequence.slot_has_history, true)) {
    step.outputs.back().history = sequence.tokens;
    step.outputs.back().prompt_tokens = sequence.prompt_tokens;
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
    } else if (step.outputs[output].score != kNoToken) {
      outcomes_.push_back({Outcome::Kind::Scored, &sequence, output});
    } else {
      sequence.tokens.push_back(result.outputs[output].token);
      const bool accepted = output > first && !sequence.draft.empty();
      outcomes_.push_back({Outcome::Kind::Sampled, &sequence, output,
                           accepted ? 0 : static_cast<int>(sequence.draft.size()), accepted});
      if (output + 1 < end && sequence.tokens.back() != sequence.draft[output - first]) return;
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
    if (!sequence.removed) collect_outputs(sequence, step, result, first_output, output);
    int computed = part.position + part.rows;
    if (!sequence.draft.empty()) {
      computed = std::max(known, sequence.known() - 1);
      cut_back(sequence, computed);
    }
    const bool only_prefills = sequence.spec.max_tokens == 0 && sequence.spec.pooled_row < 0;
    if (!sequence.removed && only_prefills && computed == sequence.prompt_tokens) {
      outcomes_.push_back({Outcome::Kind::Prefilled, &sequence, -1});
    }
    publish(sequence);
    cache_.slide(sequence.table, std::min(computed, undo_from(sequence)));
    if (--sequence.steps_in_flight == 0 && sequence.removed) vacate(sequence);
  }
  return outcomes_;
}

}  // namespace lanner
