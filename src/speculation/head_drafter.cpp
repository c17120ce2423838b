#include "speculation/head_drafter.h"

#include <algorithm>
#include <array>
#include <limits>
#include <unordered_map>

#include "program/noise.h"
#include "scheduler/scheduler.h"

namespace lanner {
namespace {

// Only drafting measures a head. Its misses fade with each undrafted token, slowly enough that a
// head which never guesses right costs about 1% in retries.
constexpr float kHeadPrior = 0.7F, kHeadFadePerToken = 0.995F;
constexpr int kJudgedDepths = 4;  // deeper guesses share the last one's record
constexpr int kRecentTokens = 64;
// A token that the frequent pass cannot guess ends a draft, which loses about this many steps.
constexpr double kStepsLostToRareToken = 0.5;

// How well the head has guessed one sequence.
struct HeadRecord {
  int judged = 0;              // the tokens that the rates have seen
  std::vector<Token> guesses;  // from `first_guessed` on
  int first_guessed = 0;
  std::array<HitRate, kJudgedDepths> rates;
  int planned = 0;  // guesses in the step that was planned last
};

class HeadDrafter final : public Drafter {
 public:
  HeadDrafter(DraftHead head, const PassCosts& costs) : head_(std::move(head)), costs_(costs) {}

  void forecast(const Sequence& sequence, std::span<float> chances) override {
    HeadRecord& record =
        records_.try_emplace(&sequence, HeadRecord{.judged = sequence.known()}).first->second;
    judge(record, sequence);
    const int most = is_guessing_ ? record.planned
                     : is_block() ? head_.block_rows - 1
                                  : kMaxGuesses;
    float chance = overall_.chance(kHeadPrior);
    for (int depth = 0; depth < std::ssize(chances); ++depth) {
      if (depth < kJudgedDepths) chance = record.rates[depth].chance(chance);
      chances[depth] = depth < most ? chance : 0;
    }
  }

  double cost_factor() const override {
    if (is_guessing_) return 0;
    return head_.frequent && pass_ == kWholeDraftPass ? costs_.whole / costs_.frequent : 1;
  }

  const Step* plan_guesses(Scheduler& scheduler, std::span<const DraftOrder> orders) override {
    for (const Sequence* sequence : guessing_) {
      if (sequence) records_.at(sequence).planned = 0;
    }
    guessing_.clear();
    pass_ = choose_pass(orders);
    scheduler.start_guesses(step_, pass_);
    is_block() ? plan_blocks(scheduler, orders) : plan_chains(scheduler, orders);
    is_guessing_ = !guessing_.empty();
    return is_guessing_ ? &step_ : nullptr;
  }

  bool guesses_on_host() const override { return head_.selector.has_value(); }

  void collect_guesses(const StepResult& result) override {
    is_guessing_ = false;
    for (size_t i = 0; i < step_.outputs.size();) {
      const int index = step_.outputs[i].sequence;
      if (Sequence* sequence = guessing_[index]) collect(*sequence, result, i);
      while (i < step_.outputs.size() && step_.outputs[i].sequence == index) ++i;
    }
  }

  void draft(std::span<const DraftOrder> orders) override {
    for (const auto& [sequence, tokens, is_copied] : orders) {
      const HeadRecord& record = records_.at(sequence);
      sequence->draft.resize(std::min(tokens, record.planned));
      for (int depth = 0; Token& guess : sequence->draft) {
        guess = is_guessing_ ? guessed_token(depth) : record.guesses[depth];
        ++depth;
      }
    }
  }

  void forget(const Sequence& sequence) override {
    records_.erase(&sequence);
    std::ranges::replace(guessing_, &sequence, nullptr);
  }

 private:
  bool is_block() const { return head_.steps == DraftHead::Steps::Block; }

  void judge(HeadRecord& record, const Sequence& sequence) {
    for (; record.judged < sequence.known(); ++record.judged) {
      const int depth = record.judged - record.first_guessed;
      if (depth < std::ssize(record.guesses)) {
        const bool hit = record.guesses[depth] == sequence.tokens[record.judged];
        record.rates[std::min(depth, kJudgedDepths - 1)].add(hit);
        if (depth == 0) overall_.add(hit);
        if (!hit) record.guesses.clear();
        continue;
      }
      for (HitRate& rate : record.rates) rate.fade(kHeadFadePerToken);
      overall_.fade(kHeadFadePerToken);
    }
  }

  // Text in some scripts has mostly rare tokens, and needs the whole output head. A benchmark's
  // tokens are random, so it is timed as ordinary text would run.
  int choose_pass(std::span<const DraftOrder> orders) const {
    if (!head_.frequent) return kWholeDraftPass;
    double recent = 0, rare = 0;
    for (const auto& [sequence, tokens, is_copied] : orders) {
      if (sequence->spec.fixed_draft) return kFrequentDraftPass;
      const auto last =
          std::span(sequence->tokens).last(std::min(sequence->known(), kRecentTokens));
      recent += static_cast<double>(last.size());
      for (const Token token : last) rare += !head_.frequent->has(token);
    }
    const bool pays = rare / recent * kStepsLostToRareToken < costs_.whole - costs_.frequent;
    return pays ? kFrequentDraftPass : kWholeDraftPass;
  }

  // Adds rows from `position` on, of which the first has the sequence's newest token.
  void add_rows(const Scheduler& scheduler, Sequence& sequence, int position, int rows) {
    scheduler.add_guess_rows(step_, sequence, position, rows);
    const int newest = sequence.newest_position();
    step_.tokens.push_back(newest < sequence.known() ? sequence.tokens[newest] : kLastSampled);
    step_.tokens.insert(step_.tokens.end(), rows - 1, head_.mask);
    guessing_.push_back(&sequence);
  }

  // Has one of those rows guess what the model would sample `depth` tokens after the newest.
  void add_guess(int row, int depth) {
    const Sequence& sequence = *guessing_.back();
    const StepSequence& part = step_.sequences.back();
    const int position = sequence.newest_position() + depth;
    StepOutput output{.row = part.first_row + row,
                      .sequence = static_cast<int>(step_.sequences.size()) - 1,
                      .sampling = sequence.spec.sampling,
                      .top_logprobs = head_.selector ? head_.selector->candidates : -1,
                      .logit_bias = sequence.bias_at(position + 1),
                      .provisional = true};
    output.sampling.seed = shifted_seed(output.sampling.seed, position - (part.position + row));
    output.uncounted.assign(sequence.tokens.end() - sequence.uncounted, sequence.tokens.end());
    step_.outputs.push_back(std::move(output));
    records_.at(&sequence).planned += step_.rounds;
  }

  // Every sequence takes part in every round. One that lacks the pages for that is left out.
  void plan_chains(Scheduler& scheduler, std::span<const DraftOrder> orders) {
    const bool stays = step_.rounds_stay = head_.steps == DraftHead::Steps::InPlace;
    const auto usable = [&](Sequence& sequence, int rounds) {
      const int rows = stays ? 1 : rounds;
      const int room =
          scheduler.room_for_guesses(sequence, sequence.newest_position() - stays, rows);
      return room == rows ? rounds : room;
    };
    const int most = scheduler.limits().outputs / static_cast<int>(orders.size());
    for (const auto& [sequence, tokens, is_copied] : orders) {
      step_.rounds = std::max(step_.rounds, usable(*sequence, std::min(tokens, most)));
    }
    for (const auto& [sequence, tokens, is_copied] : orders) {
      if (step_.rounds == 0 || usable(*sequence, step_.rounds) < step_.rounds) continue;
      add_rows(scheduler, *sequence, sequence->newest_position() - stays, 1);
      step_.sequences.back().rope_shift += stays;
      add_guess(0, 0);
    }
  }

  // The whole block runs even for a short draft, since its rows see each other.
  void plan_blocks(Scheduler& scheduler, std::span<const DraftOrder> orders) {
    step_.rounds = 1;
    for (const auto& [sequence, tokens, is_copied] : orders) {
      const int newest = sequence->newest_position();
      const int spare_rows = scheduler.limits().rows - static_cast<int>(step_.tokens.size());
      if (spare_rows < head_.block_rows && !guessing_.empty()) return;
      const int rows =
          scheduler.room_for_guesses(*sequence, newest, std::min(head_.block_rows, spare_rows));
      if (rows < 2) continue;
      add_rows(scheduler, *sequence, newest, rows);
      for (int depth = 0; depth < std::min(tokens, rows - 1); ++depth) add_guess(1 + depth, depth);
    }
  }

  // A guess from logits that are not finite is token 0, as it is on the device.
  void collect(Sequence& sequence, const StepResult& result, size_t first_output) {
    HeadRecord& record = records_.at(&sequence);
    judge(record, sequence);
    record.first_guessed = sequence.known();
    record.guesses.clear();
    for (int depth = 0; depth < record.planned; ++depth) {
      const size_t output = first_output + depth * (is_block() ? 1 : step_.outputs.size());
      const Token guess = head_.selector ? select(sequence, record.guesses, result, output)
                                         : result.outputs[output].token;
      record.guesses.push_back(std::max(guess, 0));
    }
    for (Token& guess : sequence.draft) {
      if (guess <= kFirstGuess) guess = record.guesses[kFirstGuess - guess];
    }
  }

  Token select(const Sequence& sequence, std::span<const Token> draft, const StepResult& result,
               size_t output) {
    const DraftHead::Selector& selector = *head_.selector;
    const size_t rank = selector.successors.cols;
    const auto hidden = std::span(result.values[pass_ - 1]).subspan(output * rank, rank);
    predecessor_.resize(rank), successor_.resize(rank);
    selector.predecessors.decode_rows(draft.empty() ? sequence.tokens.back() : draft.back(),
                                      predecessor_);
    const Sampling& sampling = sequence.spec.sampling;
    const uint64_t key = noise_key(sampling.seed, sequence.known() - 1 + int(draft.size()));
    TokenLogprob best{result.outputs[output].token, -std::numeric_limits<float>::infinity()};
    for (auto [token, score] : result.outputs[output].top) {
      selector.successors.decode_rows(token, successor_);
      for (size_t i = 0; i < rank; ++i) score += predecessor_[i] * hidden[i] * successor_[i];
      if (sampling.temperature > 0) score += sampling.temperature * gumbel_noise(key, token);
      if (score > best.logprob) best = {token, score};
    }
    return best.token;
  }

  DraftHead head_;
  PassCosts costs_;
  int pass_ = kFrequentDraftPass;  // of the last draft
  HitRate overall_;                // of first guesses, in every sequence
  std::unordered_map<const Sequence*, HeadRecord> records_;
  Step step_;
  std::vector<Sequence*> guessing_;  // beside its sequences; null once forgotten
  bool is_guessing_ = false;         // its result has yet to come
  std::vector<float> predecessor_, successor_;
};

}  // namespace

std::unique_ptr<Drafter> make_head_drafter(DraftHead head, const PassCosts& costs) {
  return std::make_unique<HeadDrafter>(std::move(head), costs);
}

}  // namespace lanner
