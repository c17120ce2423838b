#include "speculation/speculator.h"

#include <algorithm>
#include <functional>
#include <tuple>

namespace lanner {

Speculator::Speculator(std::unique_ptr<Drafter> drafter, const DraftCosts& costs, int most_tokens,
                       std::unique_ptr<Drafter> copier)
    : drafter_(std::move(drafter)),
      copier_(std::move(copier)),
      costs_(costs),
      chances_(most_tokens),
      copier_chances_(most_tokens) {}

void Speculator::forget(const Sequence& sequence) {
  drafter_->forget(sequence);
  if (copier_) copier_->forget(sequence);
}

void Speculator::Load::add(int length, bool is_copied) {
  ++rows;
  if (is_copied) return;
  ++drafter_rows;
  drafter_sequences += length == 1;
  longest = std::max(longest, length);
}

double Speculator::time_of(int decoding, const Load& load) const {
  const double step = 1 + costs_.row * (decoding - 1 + load.rows);
  if (load.rows == 0) return step;
  const int rows = costs_.even_drafts ? load.drafter_sequences * load.longest : load.drafter_rows;
  const double guessing = costs_.draft_step * load.longest + costs_.draft_row * rows +
                          (load.longest > 0 ? costs_.block_step : 0) +
                          costs_.block_rows * load.drafter_sequences;
  return step * costs_.slowdown + costs_.surcharge + cost_factor_ * guessing;
}

// The tokens for a step's time, if one sequence drafted with these chances.
double Speculator::best_rate_alone(std::span<const float> chances, bool is_copied) const {
  double best = 0, tokens = 1, chance = 1;
  Load load;
  for (const float next : chances) {
    tokens += chance *= next;
    load.add(load.rows + 1, is_copied);
    best = std::max(best, tokens / time_of(1, load));
  }
  return best;
}

void Speculator::list_guesses(Sequence& sequence, double least_chance) {
  const int room = std::min<int>(sequence.draft_room(), chances_.size());
  if (room == 0) return;
  drafter_->forecast(sequence, chances_);
  const auto order = static_cast<int>(orders_.size());
  orders_.push_back({&sequence, std::min(room, sequence.spec.fixed_draft.value_or(0))});
  if (sequence.spec.fixed_draft) return;
  if (copier_) {
    copier_->forecast(sequence, copier_chances_);
    orders_.back().is_copied =
        copier_chances_[0] > least_chance &&
        best_rate_alone(copier_chances_, true) > best_rate_alone(chances_, false);
  }
  float chance = 1;
  for (int length = 1; length <= room; ++length) {
    chance *= (orders_.back().is_copied ? copier_chances_ : chances_)[length - 1];
    if (chance <= least_chance) return;
    guesses_.push_back({chance, order, length});
  }
}

std::span<const DraftOrder> Speculator::choose(const Scheduler& scheduler) {
  const auto is_decoding = [](const auto& one) { return !one->removed && one->is_decoding(); };
  const auto decoding = static_cast<int>(std::ranges::count_if(scheduler.batch(), is_decoding));
  orders_.clear();
  uncopied_ = 0;
  if (decoding == 0) return {};
  double best_rate = decoding / time_of(decoding, {});
  cost_factor_ = drafter_->cost_factor();
  guesses_.clear();
  for (const auto& sequence : scheduler.batch()) list_guesses(*sequence, costs_.row * best_rate);

  // The likeliest first, which keeps each draft's own guesses in order.
  std::ranges::sort(guesses_, {}, [](const Guess& one) {
    return std::tuple(-one.chance, one.length, one.order);
  });
  const int most = std::min<int>(scheduler.draft_budget(), guesses_.size());
  double tokens = decoding;
  int best_count = 0;
  Load load;
  for (int count = 1; count <= most; ++count) {
    const Guess& guess = guesses_[count - 1];
    tokens += guess.chance;
    load.add(guess.length, orders_[guess.order].is_copied);
    if (const double rate = tokens / time_of(decoding, load); rate > best_rate) {
      best_rate = rate;
      best_count = count;
    }
  }
  for (const Guess& guess : std::span(guesses_).first(best_count)) {
    orders_[guess.order].tokens = guess.length;
  }
  std::erase_if(orders_, [](const DraftOrder& order) { return order.tokens == 0; });
  const auto copied = std::ranges::partition(orders_, std::logical_not(), &DraftOrder::is_copied);
  uncopied_ = orders_.size() - copied.size();
  return orders_;
}

const Step* Speculator::plan_guesses(Scheduler& scheduler) {
  if (uncopied_ == 0) return nullptr;
  return drafter_->plan_guesses(scheduler, std::span(orders_).first(uncopied_));
}

std::span<const DraftOrder> Speculator::draft() {
  const std::span<const DraftOrder> orders = orders_;
  if (uncopied_ > 0) drafter_->draft(orders.first(uncopied_));
  if (uncopied_ < orders.size()) copier_->draft(orders.subspan(uncopied_));
  for (const auto& [sequence, tokens, is_copied] : orders) {
    if (!sequence->spec.fixed_draft) continue;
    // Any tokens cost as much to check, if they differ, as a mixture's choices of experts would.
    for (int i = static_cast<int>(sequence->draft.size()); i < tokens; ++i) {
      sequence->draft.push_back(sequence->tokens[i % sequence->known()]);
    }
  }
  return orders;
}

}  // namespace lanner
