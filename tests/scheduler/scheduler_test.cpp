#include "scheduler/scheduler.h"

#include <gtest/gtest.h>

#include "scheduler/harness.h"

namespace lanner {
namespace {

TEST(Scheduler, RunsAnEncodersInputsWhole) {
  Scheduler scheduler({.limits = {.rows = 20, .sequences = 4, .outputs = 4, .context = 20},
                       .cache = {.page_tokens = 4, .groups = {{0, 20}}},
                       .chunk_rows = 8,
                       .prefix_cache = false,
                       .whole_prompts = true});
  for (const int length : {3, 4, 2, 20, 8, 1}) {
    scheduler.add({.prompt = std::vector<Token>(length, 7),
                   .pooled_row = length == 4 ? 0 : length - 1,
                   .types = std::vector<int32_t>(length == 4 ? 4 : 0, 1)},
                  nullptr);
  }
  std::vector<std::vector<int>> picked, types;
  while (const Step* step = scheduler.plan()) {
    types.push_back(step->types);
    picked.emplace_back();
    for (const Outcome& outcome : scheduler.complete({})) {
      EXPECT_EQ(outcome.kind, Outcome::Kind::Pooled);
      picked.back().push_back(step->outputs[outcome.output].row);
      scheduler.remove(*outcome.sequence);
    }
  }
  EXPECT_EQ(picked, (std::vector<std::vector<int>>{{2, 3}, {1}, {19}, {7}, {0}}));
  EXPECT_EQ(types, (std::vector<std::vector<int>>{{0, 0, 0, 1, 1, 1, 1}, {}, {}, {}, {}}));
  EXPECT_EQ(scheduler.cache().usage(), 0);
}

TEST(Scheduler, AnyLoadGivesEachSequenceItsOwnAnswer) {
  int64_t preemptions = 0, cached_tokens = 0;
  for (int seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomLoad load(seed);
    Harness harness(load.options());
    const bool drafts = load.one_in(2);
    for (int turn = 0; turn < 100 && !HasFailure(); ++turn) {
      if (load.one_in(8)) load.add_request(harness);
      for (Client& client : harness.clients) {
        if (client.sequence && drafts && load.one_in(2)) load.add_draft(client);
        if (!client.sequence || !load.one_in(150)) continue;
        client.cancelled = true;
        harness.remove(client);
      }
      harness.advance(!load.one_in(drafts ? 2 : 10));
    }
    harness.finish();
    preemptions += harness.scheduler.preemptions();
    for (const Client& client : harness.clients) cached_tokens += client.cached_tokens;
  }
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(cached_tokens, 1000);
}

TEST(Scheduler, ALateMaskChangesNoAnswer) {
  int retractions = 0;
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomLoad load(seed);
    Harness harness(load.options());
    harness.before_sampling = [&](const Step& step) {
      for (const StepOutput& output : step.outputs) {
        Sequence* sequence =
            static_cast<Client*>(harness.scheduler.sequence_of(output).owner)->sequence;
        if (!sequence || sequence->generated() == 0 || !load.one_in(5)) continue;
        harness.scheduler.retract(*sequence);
        sequence->awaits_mask = true;
        ++retractions;
      }
    };
    for (int turn = 0; turn < 100 && !HasFailure(); ++turn) {
      if (load.one_in(8)) load.add_request(harness);
      for (Client& client : harness.clients) {
        if (client.sequence && load.one_in(2)) client.sequence->awaits_mask = false;
        if (client.sequence && load.one_in(4)) load.add_draft(client);
      }
      harness.advance(!load.one_in(4));
    }
    harness.before_sampling = {};
    for (Client& client : harness.clients) {
      if (client.sequence) client.sequence->awaits_mask = false;
    }
    harness.finish();
  }
  EXPECT_GT(retractions, 500);
}

TEST(Scheduler, AFailedSequenceLeavesNothingInTheCache) {
  for (const int state_slots : {0, 8}) {
    SchedulerOptions options = roomy();
    options.cache.state_slots = state_slots;
    Harness harness(options);
    SequenceSpec poisoned = request(100, 5);
    poisoned.prompt.back() = kPoison;
    poisoned.resume_from = 99;
    const Client& failing = harness.add(poisoned);
    const Client& bystander = harness.add(request(10, 5, 2));
    harness.finish();
    EXPECT_TRUE(failing.failed && failing.output.empty());
    EXPECT_EQ(bystander.output.size(), 5);

    const Client& later = harness.add(request(100, 5));
    harness.finish();
    EXPECT_EQ(later.cached_tokens, 0);
  }
}

TEST(Scheduler, OnlySequencesOfOneScopeSharePagesAndSnapshots) {
  for (const int state_slots : {0, 8}) {
    SchedulerOptions options = roomy();
    options.cache.state_slots = state_slots;
    Harness harness(options);
    const auto cached_in = [&](CacheScope scope) {
      const Client& client = harness.add(
          {.prompt = std::vector(100, 1), .max_tokens = 1, .scope = scope, .resume_from = 99});
      harness.finish();
      return client.cached_tokens;
    };
    EXPECT_EQ(cached_in({}), 0);
    EXPECT_EQ(cached_in({0, 0, 0, 1}), 0);
    EXPECT_EQ(cached_in({0, 0, 0, 1}), 96);
    EXPECT_EQ(cached_in({}), 96);
  }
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

TEST(Scheduler, APromptTakesMoreBesideManyDecodes) {
  SchedulerOptions options = roomy();
  options.limits.sequences = options.limits.outputs = 40;
  Harness harness(options);
  for (int i = 0; i < 34; ++i) harness.add(request(1, 4, i));
  harness.advance();
  harness.add(request(300, 1, 50));
  harness.finish();
  // 128 rows, and 48 for each of the two decodes and the one waiting request past 32.
  EXPECT_EQ(harness.step_rows, (std::vector{34, 34 + 272, 34 + 28, 34}));
}

TEST(Scheduler, ASlowStepTrimsTheNextUntilOneIsQuick) {
  SchedulerOptions options = roomy();
  options.limits.sequences = options.limits.outputs = 48;
  Harness harness(options);
  for (int i = 0; i < 44; ++i) harness.add(request(1, 8, i));
  harness.advance(false);
  harness.add(request(2000, 1, 50));
  for (const int milliseconds : {110, 1000, 1, 1}) {
    harness.advance(false);
    harness.scheduler.pace(std::chrono::milliseconds(milliseconds));
  }
  const int full = harness.step_rows[1];
  ASSERT_GE(full, 512);
  EXPECT_EQ(harness.step_rows, (std::vector{44, full, full * 88 / 110, 256, full}));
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
    spec.request = spec.shared_prompt = 1;
    spec.is_leader = choice == 0;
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

TEST(Scheduler, ADraftGivesOneTokenMoreThanItGotRight) {
  Harness harness(roomy());
  const Client& client = harness.add(request(4, 8));
  harness.advance(false);
  const std::vector<Token> answer = right_answer(client).second;
  client.sequence->draft = {answer[1], answer[2], answer[3] + 1, answer[4]};
  harness.advance(false);
  EXPECT_EQ(client.output.size(), 4);
  harness.finish();
  EXPECT_EQ(harness.step_rows, (std::vector{4, 5, 1, 1, 1, 1}));
}

SchedulerOptions recurrent(int state_slots) {
  SchedulerOptions options = roomy(1024);
  options.limits.context = 8192;
  options.cache.state_slots = state_slots;
  return options;
}

// Runs a request whose prompt is `start` and then `more` of `token`.
Client run_after(Harness& harness, std::vector<Token> start, int more, Token token,
                 SequenceSpec spec = {.max_tokens = 1}) {
  spec.prompt = std::move(start);
  spec.prompt.insert(spec.prompt.end(), more, token);
  const Client& client = harness.add(spec);
  harness.finish();
  return client;
}

TEST(Scheduler, ARecurrentChatResumesAfterItsMessagesOrAfterItsReply) {
  Harness harness(recurrent(4));
  const Client first = run_after(harness, {}, 105, 1, {.max_tokens = 500, .resume_from = 100});
  std::vector<Token> whole = first.spec.prompt;
  whole.insert(whole.end(), first.output.begin(), first.output.end());
  EXPECT_EQ(run_after(harness, whole, 3, 2).cached_tokens, 592);
  EXPECT_EQ(run_after(harness, std::vector(100, 1), 30, 2).cached_tokens, 96);
}

// One step, in which the client drafts all that it may, and rightly.
void draft_and_advance(Harness& harness, const Client& client) {
  const std::vector<Token> answer = right_answer(client).second;
  const auto next = answer.begin() + std::ssize(client.output);
  client.sequence->draft.assign(next, next + client.sequence->draft_room());
  harness.advance(false);
}

TEST(Scheduler, DraftsLeaveAChatItsSnapshot) {
  Harness harness(recurrent(5));
  const Client& client =
      harness.add({.prompt = std::vector(105, 1), .max_tokens = 40, .resume_from = 100});
  while (client.sequence) draft_and_advance(harness, client);
  EXPECT_LT(harness.step_rows.size(), 20);
  EXPECT_EQ(run_after(harness, std::vector(100, 1), 30, 2).cached_tokens, 96);
}

TEST(Scheduler, DraftsLeaveAWaitingPromptItsStates) {
  Harness harness(recurrent(4));
  const Client& drafting = harness.add(request(5, 100));
  draft_and_advance(harness, drafting);
  const Client& later = harness.add(request(7, 2));
  draft_and_advance(harness, drafting);
  EXPECT_EQ(later.output.size(), 1);
  harness.finish();
}

TEST(Scheduler, ALongReplyLeavesOneSnapshot) {
  Harness harness(recurrent(100));
  run_after(harness, {}, 20, 1, {.max_tokens = 500});
  EXPECT_EQ(harness.scheduler.cache().state_pool().touched(), 3);
}

TEST(Scheduler, ASystemPromptIsFoundAtOnceIfMarkedAndElseAtItsThirdUse) {
  for (const int system_end : {0, 200}) {
    Harness harness(recurrent(8));
    const std::vector<Token> system(200, 1);
    run_after(harness, system, 90, 0, {.max_tokens = 1, .system_end = system_end});
    EXPECT_EQ(run_after(harness, system, 90, 2).cached_tokens, system_end / 16 * 16);
    EXPECT_EQ(run_after(harness, system, 90, 3).cached_tokens, 192);
  }
}

TEST(Scheduler, ALongPromptHasSnapshotsWhereChunksEnd) {
  Harness harness(recurrent(8));
  run_after(harness, {}, 4090, 1);
  EXPECT_EQ(harness.saves, harness.step_rows.size());
  EXPECT_EQ(run_after(harness, std::vector(2500, 1), 9, 2).cached_tokens, 2048);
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
