#include "scheduler/scheduler.h"

#include <algorithm>
#include <cassert>
#include <utility>

namespace lanner {
namespace {

// While other sequences decode, a prompt gets a quarter of a chunk, so that their streams keep
// flowing. It gets at least kMinMixedRows, since a smaller step mostly waits for the weights.
constexpr int kMixedChunkDivisor = 4;
constexpr int kFewDecodes = 32, kRowsForADecode = 48;
constexpr int kMinMixedRows = 64;
// A step with a large batch gives up to half of its rows to end in this time.
constexpr std::chrono::milliseconds kMixedStepTime{88};

// Without a prefix cache, a cached page is seldom found again, so it is not worth new memory.
CacheShape shape_of(const SchedulerOptions& options) {
  CacheShape shape = options.cache;
  shape.evict_first |= !options.prefix_cache;
  return shape;
}

// The outputs that a prompt has in its next `rows` rows.
int prompt_outputs(const Sequence& sequence, int rows) {
  const int end = sequence.scheduled + rows, pooled_row = sequence.spec.pooled_row;
  if (sequence.is_scoring()) return std::max(0, end - sequence.scored);
  if (pooled_row >= 0) return pooled_row >= sequence.scheduled && pooled_row < end;
  return rows > 0 && end >= sequence.known() && sequence.spec.max_tokens > 0;
}

}  // namespace

Scheduler::Scheduler(const SchedulerOptions& options)
    : options_(options), cache_(shape_of(options)) {
  for (int slot = options.limits.sequences - 1; slot >= 0; --slot) free_slots_.push_back(slot);
  for (Flight& flight : flights_) flight.step.pages.resize(cache_.groups());
}

Sequence& Scheduler::add(SequenceSpec spec, void* owner) {
  assert(!spec.prompt.empty() &&
         std::ssize(spec.prompt) + spec.max_tokens <= options_.limits.context);
  auto sequence = std::make_unique<Sequence>();
  sequence->tokens = std::move(spec.prompt);
  sequence->prompt_tokens = sequence->known();
  // Without a prefix cache, only the choices of one prompt have the same scope.
  const CacheScope own_scope{static_cast<uint64_t>(spec.shared_prompt)};
  sequence->table.scope = options_.prefix_cache ? spec.scope : own_scope;
  if (options_.prefix_cache || spec.shared_prompt != 0) {
    sequence->table.resume_from = spec.resume_from;
  }
  for (const PromptSpan& span : spec.spans) {
    sequence->table.later_scopes.push_back({span.first, span.scope});
  }
  sequence->spec = std::move(spec);
  sequence->owner = owner;
  const int rows = sequence->spec.is_follower() ? 1 : needs_of(*sequence).rows;
  return queue_.add(std::move(sequence), rows);
}

void Scheduler::remove(Sequence& sequence) {
  assert(!sequence.removed);
  sequence.removed = true;
  const bool is_running = sequence.slot >= 0;
  queue_.remove(sequence);
  if (is_running && sequence.steps_in_flight == 0) vacate(sequence);
}

void Scheduler::fail(Sequence& sequence) {
  sequence.failed = true;
  cache_.withdraw(sequence.table);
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

// The keys and values past `position` stay in the pages, unread, until they are overwritten.
void Scheduler::cut_back(Sequence& sequence, int position) {
  sequence.scheduled = position;
  sequence.draft.clear();
  sequence.checked = 0;
  publish(sequence);
  cache_.settle_states(sequence.table, position, kNoPosition);
}

void Scheduler::vacate(Sequence& sequence) {
  cache_.close(sequence.table);
  free_slots_.push_back(std::exchange(sequence.slot, -1));
}

// The sequence's pages stay cached, so it computes again only those that are overwritten meanwhile.
void Scheduler::preempt(Sequence& sequence) {
  assert(sequence.steps_in_flight == 0);
  vacate(sequence);
  sequence.draft.clear();
  sequence.retracted = false;
  for (PromptSpan& span : sequence.spec.spans) span.floats.reset();
  if (sequence.spec.provisional) sequence.tokens.resize(sequence.prompt_tokens);
  const auto place = std::ranges::find(running_, &sequence, &std::unique_ptr<Sequence>::get);
  std::unique_ptr<Sequence> owned = std::move(*place);
  running_.erase(place);
  queue_.requeue(std::move(owned));
  ++preemptions_;
}

void Scheduler::publish(Sequence& sequence) {
  if (sequence.failed) return;
  int tokens = std::min({sequence.scheduled, sequence.known(), sequence.undo_from()});
  if (!options_.prefix_cache) {
    if (sequence.spec.shared_prompt == 0) return;
    tokens = std::min(tokens, sequence.prompt_tokens);
  }
  cache_.publish(sequence.table, std::span(sequence.tokens).first(tokens));
}

// Lets go of the removed and the retracted sequences that no step names any more.
void Scheduler::release_stopped() {
  if (std::ssize(running_) > running()) {
    std::erase_if(running_, [](const auto& sequence) { return sequence->slot < 0; });
  }
  if (!std::exchange(has_retracted_, false)) return;
  for (size_t i = running_.size(); i-- > 0;) {
    Sequence& sequence = *running_[i];
    if (!sequence.retracted || sequence.removed) continue;
    if (sequence.steps_in_flight > 0) {
      has_retracted_ = true;
    } else {
      rewind(sequence);
    }
  }
}

// Takes back a retracted sequence's last row. A recurrent state cannot go back, and a published
// page must not be written again, so in those two cases the sequence resumes from the cache.
void Scheduler::rewind(Sequence& sequence) {
  const int row = sequence.known() - 1;
  const bool is_published = row / cache_.page_tokens() < std::ssize(sequence.table.prefixes);
  if (cache_.is_recurrent() || is_published) return preempt(sequence);
  sequence.scheduled = row;
  sequence.retracted = false;
  sequence.slot_has_history = false;  // the device has counted the dropped sample for penalties
}

const Step* Scheduler::plan() {
  assert(planned_ - completed_ < 2);
  release_stopped();
  if (must_drain_ && planned_ > completed_) return nullptr;
  must_drain_ = false;

  if (!options_.whole_prompts) admit_early();
  if (must_drain_) return nullptr;
  trim_drafts();
  Budget budget = prompt_budget();

  // Every preemption comes before the step is written, since any sequence may be its victim.
  const int64_t earlier_preemptions = preemptions_;
  share_rows(budget);
  for (Turn& turn : turns_) reserve_pages(turn);
  clear_step();
  for (const Turn turn : turns_) append(turn);

  Flight& flight = next_flight();
  const Step& step = flight.step;
  if (!must_drain_ && preemptions_ == earlier_preemptions) {
    while (budget.rows > 0 && budget.outputs > 0) {
      const bool must_fit = options_.whole_prompts && !step.sequences.empty();
      Sequence* sequence = admit_next(must_fit ? budget.rows : options_.limits.context);
      if (!sequence) break;
      const Turn turn = prompt_turn(*sequence, budget);
      if (!cache_.grow(sequence->table, sequence->scheduled + turn.rows)) break;
      append(turn);
    }
  }
  // If every sequence that had rows was preempted, the others now have room.
  if (step.sequences.empty()) return preemptions_ > earlier_preemptions ? plan() : nullptr;

  place_images(flight);
  // Publishing comes last, so that no sequence reads what another writes in the same step.
  for (size_t i = 0; i < step.sequences.size(); ++i) {
    Sequence& sequence = *flight.sequences[i];
    sequence.scheduled += step.sequences[i].rows;
    ++sequence.steps_in_flight;
    publish(sequence);
    cache_.settle_states(sequence.table, sequence.scheduled, sequence.undo_from());
  }
  ++planned_;
  return &step;
}

void Scheduler::pace(std::chrono::microseconds took) {
  const auto rows = std::ssize(flights_[(completed_ + 1) % 2].step.tokens);
  const int least = options_.chunk_rows / 2;
  if (rows < least || took.count() <= 0) return;
  paced_rows_ = static_cast<int>(
      std::clamp<int64_t>(rows * kMixedStepTime / took, least, options_.chunk_rows));
}

int Scheduler::draft_budget() const {
  const int spare = std::min(options_.limits.rows, options_.limits.outputs) - running();
  const bool prompts_wait =
      may_start_another() ||
      !std::ranges::all_of(running_, [](const auto& sequence) { return sequence->is_decoding(); });
  const int rows = prompts_wait ? spare / 2 : spare;
  if (!cache_.is_recurrent()) return rows;
  // Each row takes a state slot. Drafts leave chats their snapshots, and a prompt its two slots.
  // Those of the drafts in flight will be free by then.
  int slots = cache_.state_pool().spare() - (prompts_wait ? 2 : 0);
  for (const auto& sequence : running_) slots += sequence->checked;
  return std::min(rows, std::max(slots, 0));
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

Scheduler::Budget Scheduler::prompt_budget() const {
  int decoding = 0;
  for (const auto& sequence : running_) {
    if (sequence->is_decoding()) decoding += sequence->ready_rows();
  }
  int rows =
      std::min(options_.chunk_rows, options_.limits.rows - options_.whole_span_rows - decoding);
  if (decoding > 0) {
    const int least = std::max(options_.chunk_rows / kMixedChunkDivisor, kMinMixedRows);
    // A large batch stays full only if prompts arrive as fast as answers end.
    const int batch = decoding + std::min(waiting_requests(), static_cast<int>(free_slots_.size()));
    rows = std::min(rows, least + kRowsForADecode * std::max(batch - kFewDecodes, 0));
    if (paced_rows_ < options_.chunk_rows) {
      rows = std::min(rows, std::max(paced_rows_ - decoding, least));
    }
  }
  return {.rows = rows, .outputs = options_.limits.outputs - decoding};
}

// Fills turns_. The prompt that started first gets what it can use of the budget, except that it
// leaves up to half to shorter prompts. The others get the rest, the shortest first.
void Scheduler::share_rows(Budget& budget) {
  turns_.clear();
  prompts_.clear();
  for (const auto& sequence : running_) {
    const int rows = sequence->ready_rows();
    if (rows == 0) continue;
    if (sequence->is_decoding()) {
      turns_.push_back({sequence.get(), rows});
    } else {
      prompts_.push_back(sequence.get());
    }
  }
  if (prompts_.empty()) return;
  Sequence& first = *prompts_.front();
  const auto others = std::span(prompts_).subspan(1);
  std::ranges::stable_sort(others, {}, &Sequence::ready_rows);

  Budget set_aside{0, 0};
  for (const Sequence* other : others) {
    const int rows = other->ready_rows();
    if (rows >= first.ready_rows()) break;
    set_aside.rows = std::min(set_aside.rows + rows, budget.rows / 2);
    set_aside.outputs =
        std::min(set_aside.outputs + prompt_outputs(*other, rows), budget.outputs / 2);
  }
  budget = {budget.rows - set_aside.rows, budget.outputs - set_aside.outputs};
  turns_.push_back(prompt_turn(first, budget));
  budget = {budget.rows + set_aside.rows, budget.outputs + set_aside.outputs};
  for (Sequence* other : others) turns_.push_back(prompt_turn(*other, budget));
}

// Takes from the budget what the prompt can use of it.
Scheduler::Turn Scheduler::prompt_turn(Sequence& sequence, Budget& budget) const {
  if (budget.rows <= 0 || budget.outputs <= 0) return {&sequence, 0};
  int rows = sequence.ready_rows();
  if (!options_.whole_prompts) rows = std::min(rows, budget.rows);
  if (sequence.is_scoring()) {
    rows = std::min(rows, sequence.scored - sequence.scheduled + budget.outputs);
  }
  const int end = sequence.scheduled + rows;
  if (const auto ahead = spans_from(sequence.spec.spans, end);
      rows > 0 && !ahead.empty() && ahead[0].is_whole && ahead[0].first < end) {
    rows = ahead[0].end() - sequence.scheduled;
  }
  budget.rows -= rows;
  budget.outputs -= prompt_outputs(sequence, rows);
  return {&sequence, rows};
}

// When pages run out, the request with the most sequences running gives up its newest. On a tie
// that is the youngest request, so the oldest always finishes. A draft is not worth a preemption.
void Scheduler::reserve_pages(Turn& turn) {
  Sequence& sequence = *turn.sequence;
  const int end = sequence.scheduled + turn.rows - static_cast<int>(sequence.draft.size());
  while (turn.rows > 0 && sequence.slot >= 0 && !cache_.grow(sequence.table, end)) {
    if (planned_ > completed_) {
      must_drain_ = true;
      turn.rows = 0;
    } else {
      preempt(*queue_.by_running().rbegin()->second->running.back());
    }
  }
}

}  // namespace lanner
