#include "scheduler/scheduler.h"

#include <gtest/gtest.h>

#include <list>
#include <random>

#include "base/sizes.h"
#include "scheduler/fake_executor.h"

namespace lanner {
namespace {

struct Client {
  SequenceSpec spec;
  int stop_after;  // tokens, as if it had met a stop string
  Sequence* sequence = nullptr;
  std::vector<Token> output;
  std::vector<float> scores;
  int cached_tokens = 0;
  bool cancelled = false;
};

// What a client would get if it ran alone, with no cache.
void expect_right_answer(const Client& client) {
  const SequenceSpec& spec = client.spec;
  uint64_t state = 0;
  std::vector<float> scores;
  for (size_t i = 0; i < spec.prompt.size(); ++i) {
    if (i > 0 && spec.prompt_top_logprobs >= 0) scores.push_back(fake_score(state, spec.prompt[i]));
    state = next_state(state, spec.prompt[i]);
  }
  std::vector<Token> output;
  for (int i = 0; i < std::min(spec.max_tokens, client.stop_after); ++i) {
    const size_t counted = spec.sampling.has_penalties() ? spec.prompt.size() + i : 0;
    output.push_back(fake_sample(state, spec.sampling.seed, i < spec.min_tokens, counted));
    state = next_state(state, output.back());
  }
  if (client.cancelled) {
    scores.resize(client.scores.size());
    output.resize(client.output.size());
  }
  EXPECT_EQ(client.scores, scores);
  EXPECT_EQ(client.output, output);
}

// Drives a scheduler as the engine does, with two steps in flight.
class Harness {
 public:
  explicit Harness(const SchedulerOptions& options)
      : scheduler(options), executor_(options, scheduler.cache()) {}

  Client& add(SequenceSpec spec, int stop_after = kNoHorizon) {
    Client& client = clients.emplace_back(spec, stop_after);
    client.sequence = &scheduler.add(std::move(spec), &client);
    return client;
  }

  void remove(Client& client) {
    client.cached_tokens = client.sequence->cached_tokens;
    scheduler.remove(*std::exchange(client.sequence, nullptr));
    executor_.check_in_flight();
  }

  // False if there was nothing to do.
  bool advance(bool overlap = true) {
    const bool had_step = executor_.in_flight() > 0;
    const Step* step = scheduler.plan();
    if (step) {
      executor_.submit(*step);
      step_rows.push_back(static_cast<int>(step->tokens.size()));
    }
    executor_.check_in_flight();
    if (had_step) complete();
    if (step && !overlap) complete();
    return step || had_step;
  }

  void finish() {
    while (advance() && !testing::Test::HasFailure()) {
    }
    EXPECT_EQ(scheduler.running() + scheduler.waiting(), 0);
    EXPECT_EQ(scheduler.cache().usage(), 0);
    for (const Client& client : clients) expect_right_answer(client);
  }

  Scheduler scheduler;
  std::list<Client> clients;
  std::vector<int> step_rows;

 private:
  void complete() {
    const StepResult result = executor_.wait();
    for (const Outcome& outcome : scheduler.complete(result)) {
      Client& client = *static_cast<Client*>(outcome.sequence->owner);
      if (outcome.kind == Outcome::Kind::Scored) {
        client.scores.push_back(result.outputs[outcome.output].logprob);
        continue;
      }
      if (outcome.kind == Outcome::Kind::Sampled) {
        client.output.push_back(outcome.sequence->tokens.back());
      }
      if (std::ssize(client.output) == std::min(client.spec.max_tokens, client.stop_after)) {
        remove(client);
      }
    }
    executor_.check_in_flight();
  }

  FakeExecutor executor_;
};

class RandomLoad {
 public:
  explicit RandomLoad(int seed) : random_(seed) {}

  int between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }
  bool one_in(int times) { return between(1, times) == 1; }

  // Often with only just the pages that one sequence needs.
  SchedulerOptions options() {
    const int sequences = between(1, 6), chunk = between(1, 24), page = 1 << between(0, 3);
    SchedulerOptions options{.limits = {.rows = std::max(chunk, sequences),
                                        .sequences = sequences,
                                        .outputs = sequences + between(0, 5),
                                        .context = kContext},
                             .cache = {.page_tokens = page},
                             .chunk_rows = chunk,
                             .prefix_cache = !one_in(4)};
    for (int groups = between(1, 3); groups > 0; --groups) {
      const int window = one_in(2) ? 0 : between(2, 20);
      int pages = ceil_div(kContext, page);
      if (window > 0) pages = std::min(pages, window_pages(window, chunk, page));
      options.cache.groups.push_back({window, pages + (one_in(2) ? 0 : between(0, 2 * pages))});
    }
    return options;
  }

  // Prompts start as earlier sequences did, to make for shared pages.
  void add_request(Harness& harness) {
    SequenceSpec spec;
    if (!harness.clients.empty() && !one_in(4)) {
      const Client& earlier = *std::next(harness.clients.begin(),
                                         between(0, static_cast<int>(harness.clients.size()) - 1));
      spec.prompt = earlier.spec.prompt;
      spec.prompt.insert(spec.prompt.end(), earlier.output.begin(), earlier.output.end());
      if (one_in(2)) spec.prompt.resize(between(0, static_cast<int>(spec.prompt.size())));
    }
    const int length = between(1, kContext);
    while (std::ssize(spec.prompt) < length) spec.prompt.push_back(between(0, 2));
    spec.prompt.resize(length);
    spec.max_tokens = between(0, kContext - length);
    spec.resume_from = between(0, length);
    spec.min_tokens = between(0, 3);
    spec.early_logit_bias = {{0, -1.F}};
    if (one_in(3)) spec.sampling.presence_penalty = 1;
    if (one_in(5)) spec.prompt_top_logprobs = 0;
    const int choices = one_in(4) ? 3 : 1;
    if (choices > 1) spec.family = harness.clients.size() + 1;
    for (int choice = 0; choice < choices; ++choice) {
      spec.leads_family = choice == 0;
      spec.sampling.seed = between(0, 2);
      harness.add(spec, between(1, kContext));
    }
  }

 private:
  static constexpr int kContext = 48;
  std::mt19937 random_;
};

TEST(Scheduler, AnyLoadGivesEachSequenceItsOwnAnswer) {
  int64_t preemptions = 0, cached_tokens = 0;
  for (int seed = 0; seed < 500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomLoad load(seed);
    Harness harness(load.options());
    for (int turn = 0; turn < 100 && !HasFailure(); ++turn) {
      if (load.one_in(8)) load.add_request(harness);
      for (Client& client : harness.clients) {
        if (!client.sequence || !load.one_in(150)) continue;
        client.cancelled = true;
        harness.remove(client);
      }
      harness.advance(!load.one_in(10));
    }
    harness.finish();
    preemptions += harness.scheduler.preemptions();
    for (const Client& client : harness.clients) cached_tokens += client.cached_tokens;
  }
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(cached_tokens, 1000);
}

SchedulerOptions roomy(int pages = 256) {
  return {.limits = {.rows = 512, .sequences = 8, .outputs = 8, .context = 2048},
          .cache = {.page_tokens = 16, .groups = {{0, pages}}},
          .chunk_rows = 512};
}

SequenceSpec request(int prompt_tokens, int max_tokens, Token token = 1) {
  return {.prompt = std::vector(prompt_tokens, token), .max_tokens = max_tokens};
}

TEST(Scheduler, ALonePromptTakesWholeChunks) {
  Harness harness(roomy());
  harness.add(request(1100, 3));
  harness.finish();
  EXPECT_EQ(harness.step_rows, (std::vector{512, 512, 76, 1, 1}));
}

TEST(Scheduler, APromptTakesSmallerChunksBesideADecode) {
  Harness harness(roomy());
  harness.add(request(1, 6));
  harness.advance();
  harness.add(request(300, 1, 2));
  harness.finish();
  EXPECT_EQ(harness.step_rows, (std::vector{1, 129, 129, 45, 1, 1}));
}

TEST(Scheduler, OnlyAShortPromptOvertakesALongOne) {
  for (const int prompt_tokens : {300, 600}) {
    Harness harness(roomy());
    const Client& first = harness.add(request(2000, 1));
    const Client& second = harness.add(request(prompt_tokens, 2, 2));
    while (first.sequence && second.sequence) harness.advance();
    EXPECT_EQ(first.output.empty(), prompt_tokens == 300);
    harness.finish();
  }
}

TEST(Scheduler, TheStepPastAStopIsDropped) {
  Harness harness(roomy());
  const Client& client = harness.add(request(4, 100), 2);
  harness.finish();
  EXPECT_EQ(client.output.size(), 2);
  EXPECT_EQ(harness.step_rows, (std::vector{4, 1, 1}));
}

TEST(Scheduler, ChoicesShareThePromptEvenWithNoPrefixCache) {
  SchedulerOptions options = roomy();
  options.prefix_cache = false;
  Harness harness(options);
  for (int choice = 0; choice < 4; ++choice) {
    SequenceSpec spec = request(100, 4);
    spec.family = 1;
    spec.leads_family = choice == 0;
    harness.add(spec);
  }
  harness.finish();
  EXPECT_EQ(harness.clients.back().cached_tokens, 96);
  EXPECT_EQ(harness.scheduler.cache().pool(0).touched(), 6 + 4);

  const Client& stranger = harness.add(request(100, 4));
  harness.finish();
  EXPECT_EQ(stranger.cached_tokens, 0);
}

TEST(Scheduler, TheNewestIsPreempted) {
  Harness harness(roomy(8));
  const Client& older = harness.add(request(16, 100, 1));
  const Client& newer = harness.add(request(16, 100, 2));
  while (harness.scheduler.preemptions() == 0) ASSERT_TRUE(harness.advance());
  EXPECT_GE(older.sequence->slot, 0);
  EXPECT_LT(newer.sequence->slot, 0);
  harness.finish();
  EXPECT_EQ(harness.scheduler.preemptions(), 1);
}

TEST(Scheduler, RowsWaitAtTheHorizon) {
  Harness harness(roomy());
  Sequence& sequence = *harness.add(request(40, 2)).sequence;
  sequence.horizon = 25;
  while (harness.advance()) {
  }
  sequence.horizon = kNoHorizon;
  harness.finish();
  EXPECT_EQ(harness.step_rows, (std::vector{25, 15, 1}));
}

}  // namespace
}  // namespace lanner
