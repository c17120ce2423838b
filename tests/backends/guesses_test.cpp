// A GPU guesses, checks and accepts without the host. It must give what the same steps give when
// the host fills in each token and position.

#include <gtest/gtest.h>

#include <cstdlib>
#include <deque>
#include <numeric>

#include "backends/common/plain_steps.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/suite/sketch.h"
#include "backends/vulkan/vulkan_backend.h"
#include "base/sizes.h"
#include "program/fusion.h"
#include "program/model_memory.h"

namespace lanner::suite {
namespace {

constexpr int kTokens = 300, kDraft = 3, kCycles = 8;
// The drafts cross the edges of pages, and a length at which a GPU changes its launches.
constexpr std::array kPrompts = {55, 245, 120};
constexpr Limits kLimits{.rows = 512, .sequences = 3, .outputs = 12, .context = 320};
enum class Guessing : uint8_t { Chain, InPlace, Block };

// Its logits depend on the position, on the cache and on a kept row.
Program guessing_model() {
  Sketch b;
  Value x = b.embed(b.matrix(Format::BF16, kTokens, 64, 1));
  const Value before = b.recall(x, Recall::From::Before, x.width);
  b.keep(x);
  x = b.add(x, before);
  const RopeSpec rope = b.rope_spec(32);
  const Value queries = b.rope(b.project(x, Format::BF16, 64), 64, rope);
  const Value keys = b.rope(b.project(x, Format::BF16, 64), 64, rope);
  const CacheId cache = b.write_cache(keys, x, 1, 40);
  x = b.add(x, b.attend({.queries = queries, .cache = cache, .scale = 0.2F}));
  const Value logits = b.project(b.rms_norm(b.pick_rows(x)), Format::BF16, kTokens);
  return std::move(b).finish(logits);
}

class ByTheHost final : public Executor {
 public:
  explicit ByTheHost(std::unique_ptr<Executor> own) : own_(std::move(own)) {}

  void submit(const Step& step) override {
    plain_.run(step, results_.emplace_back(), [&](const Step& plain, StepResult& result) {
      own_->submit(plain);
      own_->sample({});
      result = own_->wait();
    });
  }
  void sample(std::span<const TokenMask>) override {}
  const StepResult& wait() override { return results_[awaited_++]; }

 private:
  std::unique_ptr<Executor> own_;
  PlainSteps plain_{kLimits.sequences};
  std::deque<StepResult> results_;
  size_t awaited_ = 0;
};

// The model guesses for itself, in the engine's order of steps. Only the first sequence guesses
// with the noise that it samples with, and the last has penalties.
class Conversation {
 public:
  std::vector<OutputResult> results;
  std::array<int, kDraft + 1> accepted{};  // how many drafts had so many right

  Conversation(Executor& executor, int page_tokens, Guessing guessing)
      : executor_(executor), pages_each_(ceil_div(kLimits.context, page_tokens)) {
    start(prompts());
    for (int cycle = 0; cycle < kCycles; ++cycle) {
      start(guesses(guessing, cycle > 0 ? kDraft : 0));
      accept(finish(), cycle > 0 ? kDraft : 0);
      start(check());
      const std::vector<OutputResult> made = finish();
      for (size_t i = 0; i < made.size(); ++i) {
        const bool is_block = guessing == Guessing::Block;
        drafts_[is_block ? i / kDraft : i % kPrompts.size()]
               [is_block ? i % kDraft : i / kPrompts.size()] = made[i].token;
      }
    }
    accept(finish(), kDraft);
  }

 private:
  void start(const Step& step) {
    executor_.submit(step);
    executor_.sample({});
  }

  std::vector<OutputResult> finish() {
    const std::vector<OutputResult>& own = executor_.wait().outputs;
    results.insert(results.end(), own.begin(), own.end());
    return own;
  }

  void add(Step& step, int slot, int position, const std::vector<Token>& tokens) const {
    step.sequences.push_back({.slot = slot,
                              .first_row = static_cast<int>(step.tokens.size()),
                              .rows = static_cast<int>(tokens.size()),
                              .position = position,
                              .first_page = slot * pages_each_});
    step.tokens.insert(step.tokens.end(), tokens.begin(), tokens.end());
    step.pages = {std::vector<int32_t>(kPrompts.size() * pages_each_)};
    std::iota(step.pages[0].rbegin(), step.pages[0].rend(), 0);
  }

  static StepOutput& add_output(Step& step, int row) {
    const StepSequence& sequence = step.sequences.back();
    return step.outputs.emplace_back(StepOutput{
        .row = sequence.first_row + row,
        .sequence = sequence.slot,
        .sampling = {.temperature = sequence.slot == 1 && step.rounds > 0 ? 0.5F : 0.8F,
                     .frequency_penalty = sequence.slot == 2 && step.rounds == 0 ? -3.F : 0,
                     .seed = 5},
        .top_logprobs = 0,
        .logit_bias = {{7, 0.5F}}});
  }

  const Step& prompts() {
    Step& step = steps_.emplace_back();
    Random random(3);
    for (int slot = 0; slot < std::ssize(kPrompts); ++slot) {
      std::vector<Token> tokens(kPrompts[slot]);
      for (Token& token : tokens) token = random.below(kTokens);
      add(step, slot, 0, tokens);
      StepOutput& output = add_output(step, kPrompts[slot] - 1);
      if (slot == 2) output.history = {1};
      newest_[slot] = kPrompts[slot] - 1;
    }
    return step;
  }

  const Step& guesses(Guessing guessing, int unsettled) {
    const bool is_block = guessing == Guessing::Block;
    Step& step = steps_.emplace_back(
        Step{.rounds = is_block ? 1 : kDraft, .rounds_stay = guessing == Guessing::InPlace});
    for (int slot = 0; slot < std::ssize(kPrompts); ++slot) {
      std::vector<Token> tokens(is_block ? kDraft : 1, 9);
      tokens[0] = kLastSampled;
      add(step, slot, newest_[slot] + 1, tokens);
      step.sequences.back().unsettled = unsettled;
      for (int row = 0; row < std::ssize(tokens); ++row) add_output(step, row).provisional = true;
    }
    return step;
  }

  const Step& check() {
    Step& step = steps_.emplace_back();
    for (int slot = 0; slot < std::ssize(kPrompts); ++slot) {
      std::vector<Token> tokens = {last_[slot]};
      for (int i = 0; i < kDraft; ++i) tokens.push_back(guessed_token(i));
      add(step, slot, newest_[slot], tokens);
      step.sequences.back().guesses = kDraft;
      for (int row = 0; row <= kDraft; ++row) {
        StepOutput& output = add_output(step, row);
        output.provisional = row > 0;
        if (slot == 2) output.uncounted.assign(tokens.begin() + 1, tokens.begin() + 1 + row);
      }
    }
    return step;
  }

  void accept(const std::vector<OutputResult>& samples, int guesses) {
    for (size_t slot = 0; slot < kPrompts.size(); ++slot) {
      const auto own = std::span(samples).subspan(slot * (guesses + 1));
      int right = 0;
      while (right < guesses && own[right].token == drafts_[slot][right]) ++right;
      accepted[right] += guesses > 0;
      last_[slot] = own[right].token;
      newest_[slot] += 1 + right;
    }
  }

  Executor& executor_;
  int pages_each_;
  std::deque<Step> steps_;
  std::array<int, kPrompts.size()> newest_{};
  std::array<Token, kPrompts.size()> last_{};
  std::array<std::array<Token, kDraft>, kPrompts.size()> drafts_{};
};

[[maybe_unused]] void expect_as_by_the_host(Device& device) {
  const DeviceInfo info = device.info();
  Limits limits = kLimits;
  limits.kv_type = info.kv_type;
  const Program program = fuse(guessing_model(), info.fusions);
  const SizedProgram sized = device.size(program, limits);
  const std::array pages = {kLimits.sequences * ceil_div(kLimits.context, info.page_tokens)};
  for (const Guessing guessing : {Guessing::Chain, Guessing::InPlace, Guessing::Block}) {
    SCOPED_TRACE(static_cast<int>(guessing));
    ModelMemory memory, other_memory;
    const auto own = memory.load(device, sized, pages);
    ByTheHost by_host(other_memory.load(device, sized, pages));
    const Conversation got(*own, info.page_tokens, guessing);
    const Conversation wanted(by_host, info.page_tokens, guessing);
    ASSERT_EQ(got.results.size(), wanted.results.size());
    for (size_t i = 0; i < got.results.size(); ++i) {
      ASSERT_EQ(got.results[i].token, wanted.results[i].token) << "result " << i;
      // Only the rows of a block may be grouped otherwise, since the host cannot see where they
      // lie.
      ASSERT_NEAR(got.results[i].logprob, wanted.results[i].logprob,
                  guessing == Guessing::Block ? 0.02 : 0)
          << "result " << i;
    }
    if (guessing != Guessing::Chain) continue;
    for (const int drafts : wanted.accepted) EXPECT_GT(drafts, 0);
  }
}

#ifdef LANNER_WITH_CUDA
TEST(cuda_guesses, AreAsByTheHost) {
  if (count_cuda_devices() == 0) GTEST_SKIP() << "no GPU";
  expect_as_by_the_host(*make_cuda_device({.deterministic = true}));
}
#endif

#ifdef LANNER_WITH_VULKAN
// An emulated device counts only where its driver is named: see test_vulkan.py.
TEST(vulkan_guesses, AreAsByTheHost) {
  if ((std::getenv("VK_DRIVER_FILES") ? count_vulkan_devices() : count_vulkan_gpus()) == 0) {
    GTEST_SKIP() << "no GPU";
  }
  expect_as_by_the_host(*make_vulkan_device({.deterministic = true}));
}
#endif

}  // namespace
}  // namespace lanner::suite
