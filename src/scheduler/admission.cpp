// How the Scheduler chooses the next sequence to start.

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "base/sizes.h"
#include "scheduler/scheduler.h"

namespace lanner {
namespace {

// A prompt may pass one that has this many times as much left to do. Prompts of like size take
// turns instead: each then ends sooner, and can reuse the prefix of the one before.
constexpr int kOvertakingRatio = 4;
// The requests that one search for a short prompt tries, in each of the queue's orders.
constexpr int kLookahead = 4;
// A long prompt saves up to three snapshots at round positions, for later prompts that share only
// its start. Chunks mostly end at those positions too; a snapshot inside a chunk costs a GPU time.
constexpr int kSnapshotParts = 4, kMinSnapshotStride = 1024;

// The tokens that may come from the cache. Logits are not cached, so a row that wants them must
// run.
std::span<const Token> reusable_tokens(const Sequence& sequence) {
  const int first_output = sequence.is_scoring() ? sequence.scored : sequence.known() - 1;
  return std::span(sequence.tokens).first(std::min(first_output, sequence.horizon));
}

// Whether the request's next sequence shares a prompt that is still being computed.
bool awaits_leader(const RequestQueue& request) {
  const int64_t prompt = request.next().spec.shared_prompt;
  return prompt != 0 && std::ranges::any_of(request.running, [&](const Sequence* other) {
           return other->spec.shared_prompt == prompt && other->spec.is_leader &&
                  other->scheduled < other->prompt_tokens;
         });
}

// Whether the last row that the sequence will ever run is in flight.
bool is_finishing(const Sequence& sequence) {
  return sequence.scheduled >= sequence.prompt_tokens + std::max(sequence.spec.max_tokens - 1, 0);
}

// The requests that have both running and waiting sequences.
auto partly_running(const FairQueue& queue) {
  const FairQueue::Order& order = queue.by_share();
  return std::ranges::subrange(order.lower_bound({1, 0}), order.end()) | std::views::values |
         std::views::take(kLookahead);
}

}  // namespace

// Starts the sequences that should not wait for rows or room to be left over: those that have a
// right to another request's room, and short prompts.
void Scheduler::admit_early() {
  if (!may_start_another()) return;
  trim_drafts();
  // Even if decoding takes every row, a preemption frees one.
  const int step_rows = std::max(prompt_budget().rows, 1);
  int backlog = 0, longest = 0;
  for (const auto& sequence : running_) {
    if (sequence->is_decoding()) continue;
    backlog += sequence->ready_rows();
    longest = std::max(longest, sequence->ready_rows());
  }
  int short_rows = backlog - longest;

  while (backlog < step_rows) {
    RequestQueue* first = first_in_line();
    if (!first || !can_preempt_for(first->share()) || needs_of(first->next()).are_met()) break;
    const Sequence* started = admit(*first, options_.limits.context, /*may_preempt=*/true);
    if (!started) break;
    backlog += started->ready_rows();
  }

  // A long prompt ends in time, so passing it starves nobody. Passing the first in line does not
  // either, as long as that one is left half of each step and the last slot.
  const int beside_long = longest > step_rows ? longest / kOvertakingRatio : 0;
  while (!must_drain_ && short_rows < ceil_div(step_rows, 2)) {
    RequestQueue* first = first_in_line();
    if (!first) break;
    int most_rows = std::min(first->next_rows / kOvertakingRatio, step_rows / 2 - short_rows);
    if (most_rows <= beside_long || free_slots_.size() == 1 || !may_pass(*first)) {
      most_rows = beside_long;
    }
    const Sequence* started = admit_short(most_rows, /*may_preempt=*/true);
    if (!started) break;
    short_rows += started->ready_rows();
  }
}

// Starts the first in line or, while that lacks pages, another that does not keep it waiting.
Sequence* Scheduler::admit_next(int most_rows) {
  RequestQueue* first = free_slots_.empty() ? nullptr : first_in_line();
  if (!first) return nullptr;
  if (Sequence* started = admit(*first, most_rows, /*may_preempt=*/false)) return started;
  if (options_.whole_prompts) return nullptr;
  // An older request has only so much work left, and `first` can preempt it once that is enough.
  for (RequestQueue* older : partly_running(queue_)) {
    if (older->arrival >= first->arrival || awaits_leader(*older)) continue;
    if (Sequence* started = admit(*older, most_rows, /*may_preempt=*/false)) return started;
  }
  if (!may_pass(*first)) return nullptr;
  return admit_short(first->next_rows / kOvertakingRatio, /*may_preempt=*/false);
}

// Starts a sequence from anywhere in the queue, if it has at most `most_rows` to prefill.
Sequence* Scheduler::admit_short(int most_rows, bool may_preempt) {
  std::array<RequestQueue*, 2 * kLookahead> candidates{};
  size_t count = 0;
  const auto consider = [&](RequestQueue* request) {
    if (request->next_rows <= most_rows && !awaits_leader(*request)) candidates[count++] = request;
  };
  std::ranges::for_each(queue_.by_length() | std::views::values | std::views::take(kLookahead),
                        consider);
  std::ranges::for_each(partly_running(queue_), consider);
  for (RequestQueue* request : std::span(candidates).first(count)) {
    if (must_drain_) break;
    if (Sequence* started = admit(*request, most_rows, may_preempt)) return started;
  }
  return nullptr;
}

// Starts the request's next sequence, if it has room and at most `most_rows` to prefill.
Sequence* Scheduler::admit(RequestQueue& request, int most_rows, bool may_preempt) {
  Sequence& sequence = request.next();
  Needs needs = needs_of(sequence);
  while (needs.rows <= most_rows && !needs.are_met() && may_preempt &&
         preempt_for(request, needs)) {
    needs = needs_of(sequence);
  }
  if (needs.rows > most_rows || !needs.are_met()) {
    // A sequence that lacks pages counts at its whole length, so that it hides no shorter one.
    const bool lacks_pages = needs.missing_pages > 0 && !must_drain_;
    queue_.set_next_rows(request, lacks_pages ? sequence.known() : needs.rows);
    return nullptr;
  }

  sequence.scheduled = cache_.open(sequence.table, std::move(needs.match));
  if (cache_.is_recurrent() && options_.prefix_cache) mark_snapshot_points(sequence);
  if (sequence.cached_tokens < 0) sequence.cached_tokens = sequence.scheduled;
  sequence.slot = free_slots_.back();
  sequence.slot_has_history = false;
  free_slots_.pop_back();
  running_.push_back(queue_.start(request));
  return &sequence;
}

Scheduler::Needs Scheduler::needs_of(const Sequence& sequence) const {
  std::vector<PrefixId> match = cache_.match(sequence.table, reusable_tokens(sequence));
  const int rows = sequence.known() - static_cast<int>(match.size()) * cache_.page_tokens();
  // Each running sequence is left a spare page, or the newcomer would soon be preempted.
  const int pages = cache_.missing_pages(match, sequence.known(),
                                         options_.chunk_rows + options_.whole_span_rows) +
                    running();
  const int states = cache_.missing_states(match);
  return {std::move(match), rows, free_slots_.empty(), pages, states};
}

Scheduler::Adoption Scheduler::judge_adoption(const Sequence& sequence, int pages,
                                              std::span<const PagePlace> places,
                                              int promised_pages) const {
  const int page_tokens = cache_.page_tokens();
  const auto tokens = std::span(sequence.tokens).first(size_t{1} * pages * page_tokens);
  if (sequence.cached_tokens >= 0 ||
      std::ssize(cache_.match(sequence.table, reusable_tokens(sequence))) >= pages) {
    return Adoption::Useless;
  }
  const int rest = ceil_div(sequence.known(), page_tokens) - pages;
  return cache_.can_adopt(sequence.table, tokens, places, rest + running() + promised_pages)
             ? Adoption::Possible
             : Adoption::LacksRoom;
}

void Scheduler::adopt(const Sequence& sequence, int pages, std::span<const PagePlace> places,
                      const FillPages& fill) {
  cache_.adopt(sequence.table,
               std::span(sequence.tokens).first(size_t{1} * pages * cache_.page_tokens()), places,
               fill);
  queue_.set_next_rows(*sequence.request, needs_of(sequence.request->next()).rows);
}

// Null if no request can start a sequence.
RequestQueue* Scheduler::first_in_line() const {
  for (const auto& [rank, request] : queue_.by_share()) {
    if (!awaits_leader(*request)) return request;
  }
  return nullptr;
}

// Nobody passes a request that lacks only the room held by those who passed it before. Once that
// has happened, it is also the first to take the room when they give it back.
bool Scheduler::may_pass(RequestQueue& first) {
  if (first.share() > 0) return true;
  Needs needs = needs_of(first.next());
  if (needs.missing_pages <= 0 && needs.missing_states <= 0) return !first.was_held_back;
  for (const auto& sequence : running_) {
    if (sequence->removed || sequence->request->arrival < first.arrival) continue;
    // Its pages, the one that it may be about to take, and its spare; its state and a snapshot.
    needs.missing_pages -= ceil_div(sequence->known(), cache_.page_tokens()) + 2;
    needs.missing_states -= 2;
  }
  const bool waits_for_older = needs.missing_pages > 0 || needs.missing_states > 0;
  first.was_held_back |= !waits_for_older;
  return waits_for_older;
}

// Whether a waiting sequence has a slot, or the right to another's.
bool Scheduler::may_start_another() const {
  return waiting() > 0 &&
         (!free_slots_.empty() || can_preempt_for(queue_.by_share().begin()->first.count));
}

bool Scheduler::can_preempt_for(int share) const {
  return running() > 0 && queue_.by_running().rbegin()->first.count > share + 1;
}

// Preempts enough to meet the request's needs, or nothing. Each victim's request is left with at
// least as many sequences as this one will have, so two requests never take turns at preempting.
bool Scheduler::preempt_for(const RequestQueue& request, Needs needs) {
  victims_.clear();
  for (const auto& [rank, other] : queue_.by_running() | std::views::reverse) {
    if (needs.are_met() || other->share() <= request.share() + 1) break;
    for (int i = other->share() - 1; i > request.share() && !needs.are_met(); --i) {
      Sequence* victim = other->running[i];
      if (is_finishing(*victim)) return false;
      victims_.push_back(victim);
      needs.missing_pages -= cache_.unshared_pages(victim->table) + 1;
      --needs.missing_slots;
      --needs.missing_states;
    }
  }
  if (!needs.are_met()) return false;
  must_drain_ = std::ranges::any_of(victims_, [](auto* one) { return one->steps_in_flight > 0; });
  if (must_drain_) return false;
  for (Sequence* victim : victims_) preempt(*victim);
  return true;
}

void Scheduler::mark_snapshot_points(Sequence& sequence) const {
  SnapshotPoints& points = sequence.table.snapshot_points;
  points = {.system_end = sequence.spec.system_end, .rolling_from = sequence.known()};
  // Where the prompt parts from an earlier one, a third is likely to part from both.
  const int shared =
      static_cast<int>(cache_.known_start(sequence.table, reusable_tokens(sequence)).size()) *
      cache_.page_tokens();
  if (shared > sequence.scheduled + cache_.page_tokens()) points.others.push_back(shared);
  const auto whole = static_cast<int>(std::bit_ceil<unsigned>(sequence.known()));
  const int stride = std::max(kMinSnapshotStride, whole / kSnapshotParts);
  for (int position = stride; position + stride / 2 <= sequence.known(); position += stride) {
    points.others.push_back(position);
  }
}

}  // namespace lanner
