// The three promises in the comment on Scheduler, counted in steps.

#include <gtest/gtest.h>

#include <map>

#include "scheduler/harness.h"

namespace lanner {
namespace {

// One request of `prompts` different prompts, each with `choices` sequences.
std::vector<Client*> add_request(Harness& harness, SequenceSpec spec, int prompts = 1,
                                 int choices = 1) {
  std::vector<Client*> clients;
  spec.request = std::ssize(harness.clients) + 1;
  for (int prompt = 0; prompt < prompts; ++prompt) {
    const int64_t id = std::ssize(harness.clients) + 1;
    spec.prompt[0] = static_cast<Token>(kPoison + id);
    spec.shared_prompt = choices > 1 ? id : 0;
    for (int choice = 0; choice < choices; ++choice) {
      spec.is_leader = choice == 0;
      spec.sampling.seed = choice;
      clients.push_back(&harness.add(spec));
    }
  }
  return clients;
}

bool have_ended(std::span<Client* const> clients) {
  return std::ranges::none_of(clients, &Client::sequence);
}

SchedulerOptions small_chunks(int pages, int state_slots = 0) {
  return {.limits = {.rows = 32, .sequences = 8, .outputs = 8, .context = 1024},
          .cache = {.page_tokens = 16, .groups = {{0, pages}}, .state_slots = state_slots},
          .chunk_rows = 32};
}

TEST(Fairness, AShortRequestIsAnsweredAtOnceBehindAnyLargeOnes) {
  struct Load {
    const char* name;
    int requests, prompts, choices, prompt_tokens, max_tokens, pages = 512;
  };
  const Load loads[] = {{"a choice for each slot", 1, 1, 8, 4, 100},
                        {"more choices than slots", 2, 1, 20, 4, 60},
                        {"choices that fill the pages", 1, 1, 8, 4, 100, 12},
                        {"two long prompts", 2, 1, 1, 1000, 2},
                        {"a queue of long prompts", 12, 1, 1, 400, 2},
                        {"a long prompt with two choices", 1, 1, 2, 1000, 2},
                        {"a long prompt that waits for pages", 2, 1, 1, 600, 90, 64},
                        {"a batch of prompts", 1, 60, 1, 30, 20}};
  for (const Load& load : loads) {
    for (const int head_start : {0, 1, 5, 25}) {
      SCOPED_TRACE(testing::Message() << load.name << ", after " << head_start << " steps");
      Harness harness(small_chunks(load.pages, head_start == 5 ? 12 : 0));
      for (int i = 0; i < load.requests; ++i) {
        add_request(harness, request(load.prompt_tokens, load.max_tokens), load.prompts,
                    load.choices);
      }
      for (int step = 0; step < head_start; ++step) harness.advance();
      const Client& question = harness.add(request(5, 3, 2));
      // A turn to finish the step in flight, a step for each token, and a turn to read the last.
      for (int turn = 0; turn < 6; ++turn) harness.advance();
      EXPECT_EQ(question.output.size(), 3);
      harness.finish();
    }
  }
}

TEST(Fairness, AShortRequestGetsInWhenOthersTakeEveryRow) {
  for (const int rows : {8, 32}) {  // with 8, they need no drafts for that
    SCOPED_TRACE(rows);
    SchedulerOptions options = small_chunks(512);
    options.limits.rows = options.limits.outputs = options.chunk_rows = rows;
    Harness harness(options);
    const std::vector<Client*> choices = add_request(harness, request(4, 400), 1, 8);
    const auto draft_and_advance = [&] {
      for (const Client* client : choices) {
        client->sequence->draft.assign(std::min(client->sequence->draft_room(), 8), 0);
      }
      harness.advance(false);
    };
    for (int step = 0; step < 40; ++step) draft_and_advance();
    ASSERT_EQ(harness.step_rows.back(), rows);
    const Client& question = harness.add(request(1, 3, 2));
    for (int step = 0; step < 3; ++step) draft_and_advance();
    EXPECT_EQ(question.output.size(), 3);
    harness.finish();
  }
}

TEST(Fairness, RequestsThatWantMoreSlotsGetEqualShares) {
  for (int seed = 0; seed < 30 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomLoad load(seed);
    Harness harness(small_chunks(512));
    for (int requests = load.between(2, 5); requests > 0; --requests) {
      add_request(harness, request(load.between(1, 6), 1000), load.between(1, 3),
                  load.between(1, 5));
      for (int step = 0; step < 12; ++step) harness.advance();

      std::map<int64_t, int> running, waiting;
      for (const Client& client : harness.clients) {
        ++(client.sequence->slot >= 0 ? running : waiting)[client.spec.request];
      }
      for (const auto& [wanting, count] : waiting) {
        EXPECT_EQ(harness.scheduler.running(), 8);
        for (const auto& [other, share] : running) {
          EXPECT_LE(share, (running.contains(wanting) ? running.at(wanting) : 0) + 1);
        }
      }
    }
  }
}

// Short requests come faster than they can be answered, and never stop.
TEST(Fairness, NoStreamOfShortRequestsStarvesALargeOne) {
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomLoad load(seed);
    const SchedulerOptions options = load.options();
    Harness harness(options);
    const int short_tokens = load.between(1, 6);
    const auto flood = [&] {
      while (harness.scheduler.waiting_requests() < 4) {
        add_request(harness, request(load.between(1, short_tokens), load.between(1, 6)), 1,
                    load.one_in(5) ? 2 : 1);
      }
      ASSERT_TRUE(harness.advance());
    };
    for (int step = load.between(0, 10); step > 0; --step) flood();
    const int prompt_tokens = load.between(20, 44);
    const std::vector<Client*> large =
        add_request(harness, request(prompt_tokens, 48 - prompt_tokens), load.between(1, 2),
                    load.between(1, 2));
    // At worst it runs a row at a time, after as long a wait for room.
    const int patience = 4 * 48 * static_cast<int>(large.size());
    for (int step = 0; step < patience && !have_ended(large); ++step) flood();
    EXPECT_TRUE(have_ended(large));
    harness.finish();
  }
}

TEST(Fairness, EqualRequestsRunInOrderInFullBatches) {
  Harness harness(roomy());
  for (int i = 0; i < 1000; ++i) add_request(harness, request(10, 4));
  int64_t last_ended = 0;
  harness.before_removal = [&](const Sequence& sequence) {
    EXPECT_EQ(sequence.spec.request, ++last_ended);
  };
  harness.finish();
  EXPECT_EQ(harness.scheduler.preemptions(), 0);
  EXPECT_EQ(harness.step_rows.size(), 1000 / 8 * 4);
}

}  // namespace
}  // namespace lanner
