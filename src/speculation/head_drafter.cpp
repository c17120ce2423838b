#include "speculation/head_drafter.h"

#include <algorithm>
#include <array>
#include <limits>
#include <new>
#include <unordered_map>

#include "base/error.h"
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
};

class HeadDrafter final : public Drafter {
 public:
  HeadDrafter(DraftHead head, const PassCosts& costs) : head_(std::move(head)), costs_(costs) {}

  void attach(Scheduler& scheduler, Executor& executor) override {
    scheduler_ = &scheduler;
    executor_ = &executor;
  }

  void forecast(const Sequence& sequence, std::span<float> chances) override {
    HeadRecord& record =
        records_.try_emplace(&sequence, HeadRecord{.judged = sequence.known()}).first->second;
    judge(record, sequence);
    float chance = overall_.chance(kHeadPrior);
    for (int depth = 0; depth < std::ssize(chances); ++depth) {
      if (depth < kJudgedDepths) chance = record.rates[depth].chance(chance);
      chances[depth] = is_block() && depth + 1 >= head_.block_rows ? 0 : chance;
    }
  }

  double cost_factor() const override {
    return head_.frequent && pass_ == kWholeDraftPass ? costs_.whole / costs_.frequent : 1;
  }

  void draft(std::span<const DraftOrder> orders) override {
    pass_ = choose_pass(orders);
    planned_ = 0;
    is_block() ? plan_blocks(orders) : plan_chains(orders);
    run();
    for (const auto& [sequence, tokens, is_copied] : orders) {
      HeadRecord& record = records_.at(sequence);
      record.guesses = sequence->draft;
      record.first_guessed = sequence->known();
    }
  }

  void forget(const Sequence& sequence) override { records_.erase(&sequence); }

 private:
  // A step of a draft pass, and beside each of its outputs, the guess that it makes.
  struct Round {
    struct Guess {
      Sequence* sequence;
      int depth;
    };

    Step step;
    std::vector<Guess> guesses;
  };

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

  // The round with this index, which is at most one past the last.
  Round& round(size_t index) {
    if (index == rounds_.size()) rounds_.emplace_back();
    Round& round = rounds_[index];
    if (index == planned_) {
      ++planned_;
      scheduler_->start_guesses(round.step, pass_);
      round.guesses.clear();
    }
    return round;
  }

  // Has a row of the step's last sequence guess what the model would sample `depth` tokens after
  // the newest.
  void add_guess(Round& round, Sequence& sequence, int depth, int row, int position) const {
    StepOutput output{.row = row,
                      .sequence = static_cast<int>(round.step.sequences.size()) - 1,
                      .sampling = sequence.spec.sampling,
                      .top_logprobs = head_.selector ? head_.selector->candidates : -1,
                      .logit_bias = sequence.bias_at(sequence.known() + depth),
                      .provisional = true};
    output.sampling.seed =
        shifted_seed(output.sampling.seed, sequence.known() - 1 + depth - position);
    output.uncounted.assign(sequence.tokens.end() - sequence.uncounted, sequence.tokens.end());
    round.step.outputs.push_back(std::move(output));
    round.guesses.push_back({&sequence, depth});
  }

  void plan_chains(std::span<const DraftOrder> orders) {
    const bool in_place = head_.steps == DraftHead::Steps::InPlace;
    for (const auto& [sequence, tokens, is_copied] : orders) {
      const int newest = sequence->known() - 1;
      const int first = newest - in_place, rows = in_place ? 1 : tokens;
      const int usable = scheduler_->room_for_guesses(*sequence, first, rows);
      for (int depth = 0; depth < (usable == rows ? tokens : usable); ++depth) {
        Round& own = round(depth);
        const int position = in_place ? first : first + depth;
        scheduler_->add_guess_rows(own.step, *sequence, position, 1);
        own.step.sequences.back().rope_shift += in_place;
        own.step.tokens.push_back(depth == 0 ? sequence->tokens.back() : kLastSampled);
        add_guess(own, *sequence, depth, own.step.sequences.back().first_row, position);
      }
    }
  }

  // The whole block runs even for a short draft, since its rows see each other.
  void plan_blocks(std::span<const DraftOrder> orders) {
    const int step_rows = scheduler_->limits().rows;
    size_t index = 0;
    for (const auto& [sequence, tokens, is_copied] : orders) {
      const int newest = sequence->known() - 1;
      const int rows =
          scheduler_->room_for_guesses(*sequence, newest, std::min(head_.block_rows, step_rows));
      if (rows < 2) continue;
      if (std::ssize(round(index).step.tokens) + rows > step_rows) ++index;
      Round& own = round(index);
      scheduler_->add_guess_rows(own.step, *sequence, newest, rows);
      const int first_row = own.step.sequences.back().first_row;
      own.step.tokens.push_back(sequence->tokens.back());
      own.step.tokens.resize(first_row + rows, head_.mask);
      for (int depth = 0; depth < std::min(tokens, rows - 1); ++depth) {
        add_guess(own, *sequence, depth, first_row + 1 + depth, newest + 1 + depth);
      }
    }
  }

  // Each round starts before the results of the last are read.
  void run() try {
    for (size_t i = 0; planned_ > 0 && i <= planned_; ++i) {
      if (i < planned_) {
        executor_->submit(rounds_[i].step);
        executor_->sample({});
      }
      if (i > 0) collect(rounds_[i - 1], executor_->wait());
    }
  } catch (const std::bad_alloc&) {
    fail("memory ran out during a step");  // which leaves the executor in no known state
  }

  void collect(const Round& round, const StepResult& result) {
    for (size_t i = 0; i < round.guesses.size(); ++i) {
      const auto [sequence, depth] = round.guesses[i];
      // Logits that are not finite end a draft.
      if (result.outputs[i].token < 0 || std::ssize(sequence->draft) != depth) continue;
      sequence->draft.push_back(head_.selector ? select(*sequence, result, i)
                                               : result.outputs[i].token);
    }
  }

  Token select(const Sequence& sequence, const StepResult& result, size_t output) {
    const DraftHead::Selector& selector = *head_.selector;
    const size_t rank = selector.successors.cols;
    const auto hidden = std::span(result.values[pass_ - 1]).subspan(output * rank, rank);
    predecessor_.resize(rank), successor_.resize(rank);
    const std::vector<Token>& draft = sequence.draft;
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
  Scheduler* scheduler_ = nullptr;
  Executor* executor_ = nullptr;
  int pass_ = kFrequentDraftPass;  // of the last draft
  HitRate overall_;                // of first guesses, in every sequence
  std::unordered_map<const Sequence*, HeadRecord> records_;
  std::vector<Round> rounds_;
  size_t planned_ = 0;
  std::vector<float> predecessor_, successor_;
};

}  // namespace

std::unique_ptr<Drafter> make_head_drafter(DraftHead head, const PassCosts& costs) {
  return std::make_unique<HeadDrafter>(std::move(head), costs);
}

}  // namespace lanner
