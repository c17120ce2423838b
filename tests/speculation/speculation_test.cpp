#include <gtest/gtest.h>

#include <numeric>

#include "program/noise.h"
#include "scheduler/harness.h"
#include "speculation/model_drafter.h"
#include "speculation/ngram_drafter.h"
#include "speculation/speculator.h"

namespace lanner {
namespace {

std::vector<Token> counting(Token first, int count) {
  std::vector<Token> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

std::vector<Token> joined(std::initializer_list<std::vector<Token>> parts) {
  std::vector<Token> tokens;
  for (const auto& part : parts) tokens.insert(tokens.end(), part.begin(), part.end());
  return tokens;
}

struct Guessed {
  std::vector<Token> tokens;
  float chance;
};

Guessed ngram_guess(const std::vector<Token>& prompt, const std::vector<Token>& output) {
  Sequence sequence{.tokens = joined({prompt, output}),
                    .prompt_tokens = static_cast<int>(prompt.size())};
  const auto drafter = make_ngram_drafter();
  float chance = 0;
  drafter->forecast(sequence, {&chance, 1});
  const DraftOrder order{&sequence, 4};
  drafter->draft({&order, 1});
  return {sequence.draft, chance};
}

TEST(Ngram, CopiesWhatFollowedTheLongestMatch) {
  EXPECT_EQ(ngram_guess({1, 2, 3, 4, 5, 6, 7, 0, 2, 3, 8, 9}, {1, 2, 3}).tokens, counting(4, 4));
  EXPECT_EQ(ngram_guess({9}, {1, 2, 3, 1, 2}).tokens, (std::vector{3, 1, 2, 3}));
  EXPECT_TRUE(ngram_guess(counting(0, 9), {5, 3}).tokens.empty());
  EXPECT_TRUE(ngram_guess({1}, {}).tokens.empty());
}

TEST(Ngram, ACopyResumesAfterAnEdit) {
  const auto file =
      joined({counting(100, 40), {7, 1, 2}, counting(200, 30), {1, 2}, counting(300, 9)});
  EXPECT_EQ(ngram_guess(file, joined({counting(100, 40), {8, 1, 2}})).tokens, counting(200, 4));
}

TEST(Ngram, LearnsFromGuessesThatNoStepChecked) {
  std::vector<Token> false_starts;
  for (int i = 0; i < 40; ++i) false_starts.insert(false_starts.end(), {1000 + i, 1, 2});
  EXPECT_LT(ngram_guess(counting(0, 9), false_starts).chance, 0.05);
  EXPECT_GT(ngram_guess(counting(0, 200), counting(0, 100)).chance, 0.97);
}

class SteadyDrafter : public Drafter {
 public:
  explicit SteadyDrafter(float chance) : chance_(chance) {}
  void forecast(const Sequence&, std::span<float> chances) override {
    std::ranges::fill(chances, chance_);
  }
  void draft(std::span<const DraftOrder>) override {}
  void forget(const Sequence&) override {}

 private:
  float chance_;
};

// For each of `sequences`.
double draft_length(int sequences, float chance, const DraftCosts& costs) {
  SchedulerOptions options = roomy();
  options.limits.sequences = 64;
  options.limits.outputs = 256;
  Harness harness(options);
  for (int i = 0; i < sequences; ++i) harness.add({.prompt = {1}, .max_tokens = 100});
  harness.advance(false);
  Speculator speculator(std::make_unique<SteadyDrafter>(chance), costs, 15);
  double tokens = 0;
  for (const DraftOrder& order : speculator.choose(harness.scheduler)) tokens += order.tokens;
  return tokens / sequences;
}

TEST(Speculator, DraftsShortenWithAcceptanceLoadAndCost) {
  const DraftCosts lookup{.row = 0.1, .slowdown = 1.1};
  // Each maximizes (1 + p + ... + p^k) / (1.1 * (1 + 0.1 * (sequences * (1 + k) - 1))).
  EXPECT_EQ(draft_length(1, 0.99F, lookup), 15);
  EXPECT_EQ(draft_length(1, 0.8F, lookup), 6);
  EXPECT_EQ(draft_length(1, 0.15F, lookup), 0);
  EXPECT_EQ(draft_length(8, 0.8F, lookup), 2);
  EXPECT_EQ(draft_length(64, 0.8F, lookup), 0);
  EXPECT_EQ(draft_length(1, 0.8F, {.row = 0.1, .slowdown = 1.1, .draft_step = 0.2}), 3);
  EXPECT_EQ(draft_length(1, 0.3F, {.row = 0.1}), 1);
  EXPECT_EQ(draft_length(1, 0.3F, {.row = 0.1, .surcharge = 0.25}), 0);
  EXPECT_EQ(draft_length(64, 1, {}), 3) << "all the outputs of a step";
}

TEST(Speculator, ACopierServesTheSequencesThatItSuitsBetter) {
  Harness harness(roomy());
  harness.add({.prompt = {1}, .max_tokens = 100});
  harness.advance(false);
  const auto copies = [&](float chance) {
    Speculator speculator(std::make_unique<SteadyDrafter>(0.8F), {.row = 0.05, .draft_step = 0.1},
                          7, std::make_unique<SteadyDrafter>(chance));
    return speculator.choose(harness.scheduler).front().is_copied;
  };
  EXPECT_TRUE(copies(0.75F)) << "its guesses cost nothing";
  EXPECT_FALSE(copies(0.5F));
}

TEST(Noise, ASeedCanBeShifted) {
  for (const int shift : {-3, 0, 1}) {
    EXPECT_EQ(noise_key(shifted_seed(77, shift), 10), noise_key(77, 10 + shift));
  }
}

// The fake model, which checks its pages and states as it does for the target.
class FakeDraftModel : public Executor {
 public:
  explicit FakeDraftModel(const SchedulerOptions& options) : model_(options) {}
  void submit(const Step& step) override { model_.submit(step); }
  void sample(std::span<const TokenMask>) override {}
  const StepResult& wait() override { return result_ = model_.wait(); }

 private:
  FakeExecutor model_;
  StepResult result_;
};

// A draft is the model's own answer, less its penalties and the bias of min_tokens.
void expect_own_answer(const Sequence& sequence) {
  const int tokens = static_cast<int>(sequence.draft.size());
  const SequenceSpec spec{.prompt = sequence.tokens,
                          .max_tokens = tokens,
                          .sampling = {.seed = sequence.spec.sampling.seed}};
  EXPECT_EQ(sequence.draft, right_answer({spec, tokens}).second);
}

TEST(ModelDrafter, FollowsEachSequenceThroughAnyLoad) {
  size_t drafted = 0;
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomLoad load(seed);
    const SchedulerOptions own = load.options();
    const auto drafter = make_model_drafter(std::make_unique<FakeDraftModel>(own), own, {3, 3});
    Harness harness(load.options());
    harness.before_removal = [&](const Sequence& sequence) { drafter->forget(sequence); };
    for (int turn = 0; turn < 100 && !HasFailure(); ++turn) {
      if (load.one_in(8)) load.add_request(harness, /*most_min_tokens=*/30);
      std::vector<DraftOrder> orders;
      for (const auto& sequence : harness.scheduler.batch()) {
        if (sequence->draft_room() == 0 || load.one_in(4)) continue;
        drafter->forecast(*sequence, {});
        orders.push_back({sequence.get(), load.between(1, std::min(sequence->draft_room(), 8))});
      }
      drafter->draft(orders);
      for (const DraftOrder& order : orders) {
        expect_own_answer(*order.sequence);
        drafted += order.sequence->draft.size();
      }
      harness.advance(false);
    }
    harness.finish();
  }
  EXPECT_GT(drafted, 10000);
}

}  // namespace
}  // namespace lanner
