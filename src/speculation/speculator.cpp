#include "speculation/speculator.h"

#include <algorithm>
#include <tuple>

namespace lanner {

Speculator::Speculator(std::unique_ptr<Drafter> drafter, const DraftCosts& costs, int most_tokens)
    : drafter_(std::move(drafter)), costs_(costs), chances_(most_tokens) {}

double Speculator::time_of(int decoding, int drafted, int longest) const {
  const double step = 1 + costs_.row * (decoding - 1 + drafted);
  if (drafted == 0) return step;
  return step * costs_.slowdown + costs_.surcharge + costs_.draft_step * longest +
         costs_.draft_row * drafted;
}

void Speculator::list_guesses(Sequence& sequence, double least_chance) {
  const int room = std::min<int>(sequence.draft_room(), chances_.size());
  if (room == 0) return;
  drafter_->forecast(sequence, chances_);
  const auto order = static_cast<int>(orders_.size());
  orders_.push_back({&sequence, std::min(room, sequence.spec.fixed_draft.value_or(0))});
  if (sequence.spec.fixed_draft) return;
  float chance = 1;
  for (int length = 1; length <= room; ++length) {
    chance *= chances_[length - 1];
    if (chance <= least_chance) return;
    guesses_.push_back({chance, order, length});
  }
}

std::span<const DraftOrder> Speculator::choose(const Scheduler& scheduler) {
  const auto is_decoding = [](const auto& one) { return !one->removed && one->is_decoding(); };
  const auto decoding = static_cast<int>(std::ranges::count_if(scheduler.batch(), is_decoding));
  if (decoding == 0) return {};
  double best_rate = decoding / time_of(decoding, 0, 0);
  orders_.clear();
  guesses_.clear();
  for (const auto& sequence : scheduler.batch()) list_guesses(*sequence, costs_.row * best_rate);

  // The likeliest first, which keeps each draft's own guesses in order.
  std::ranges::sort(guesses_, {}, [](const Guess& one) {
    return std::tuple(-one.chance, one.length, one.order);
  });
  const int most = std::min<int>(scheduler.draft_budget(), guesses_.size());
  double tokens = decoding;
  int best_count = 0;
  for (int count = 1, longest = 0; count <= most; ++count) {
    tokens += guesses_[count - 1].chance;
    longest = std::max(longest, guesses_[count - 1].length);
    if (const double rate = tokens / time_of(decoding, count, longest); rate > best_rate) {
      best_rate = rate;
      best_count = count;
    }
  }
  for (const Guess& guess : std::span(guesses_).first(best_count)) {
    orders_[guess.order].tokens = guess.length;
  }
  std::erase_if(orders_, [](const DraftOrder& order) { return order.tokens == 0; });
  return orders_;
}

std::span<const DraftOrder> Speculator::draft(const Scheduler& scheduler) {
  const std::span<const DraftOrder> orders = choose(scheduler);
  if (!orders.empty()) drafter_->draft(orders);
  for (const auto& [sequence, tokens] : orders) {
    if (!sequence->spec.fixed_draft) continue;
    // Any tokens cost as much to check, if they differ, as a mixture's choices of experts would.
    for (int i = static_cast<int>(sequence->draft.size()); i < tokens; ++i) {
      sequence->draft.push_back(sequence->tokens[i % sequence->known()]);
    }
  }
  return orders;
}

}  // namespace lanner
