#include <gtest/gtest.h>

#include <cmath>
#include <thread>

#include "engine/engine.h"
#include "engine/load/devices.h"
#include "engine/scripted_engine.h"

namespace lanner {
namespace {

using namespace std::chrono_literals;

TEST(Generation, EndsAsAsked) {
  struct Case {
    std::vector<Token> script;
    Request request;
    std::string text;
    size_t tokens;
    FinishReason reason = FinishReason::Stop;
  };
  constexpr FinishReason kLength = FinishReason::Length;
  const Case cases[] = {
      {{kEn, 'D', kIng}, {.stop = {"ENDING"}}, "", 3},
      {{kEn, 'D', 'S', kImEnd}, {.stop = {"ENDING"}}, "ENDS", 4},
      {{kEn, 'D', kImEnd}, {.stop = {"ENDING"}}, "END", 3},
      {{kEn, 'D'}, {.max_tokens = 2, .stop = {"ENDING"}}, "END", 2, kLength},
      {{'a', kIng}, {.stop = {"N"}}, "aI", 2},
      {{'a', kOtherEos}, {}, "a", 2},
      {{'a', kImStart, 'b'}, {.stop_tokens = {'b'}}, "a", 3},
      {{kImEnd, kOtherEos, 'a'}, {.max_tokens = 3, .ignore_eos = true}, "a", 3, kLength},
      {{kImEnd, kImEnd, kImEnd}, {.min_tokens = 2}, "yy", 3},
      {{'.', 'a', '.'}, {.min_tokens = 2, .stop = {"."}}, ".a", 3},
      {{0xe6, 0xad, 0xaa, 0xe6}, {.max_tokens = 4}, "歪\uFFFD", 4, kLength},
      {{'a'}, {.max_tokens = 0}, "", 0, kLength},
      {{}, {.max_tokens = 64000}, std::string(kTinyContext - 1, 'x'), kTinyContext - 1, kLength},
  };
  for (const Case& test : cases) {
    SCOPED_TRACE(&test - cases);
    const Choice choice = Scripted(test.script).answer(test.request);
    EXPECT_EQ(choice.text, test.text);
    EXPECT_EQ(choice.tokens.size(), test.tokens);
    EXPECT_EQ(choice.reason, test.reason);
  }
}

TEST(Generation, BadRequestsNameTheirFieldAndHarmNothing) {
  const std::pair<Request, const char*> cases[] = {
      {{.prompt = std::vector(600, 1)}, "600 tokens. This model's maximum context length is 512"},
      {{.prompt = std::vector(512, 1)}, "512 tokens"},
      {{}, "empty"},
      {{.prompt = {kTinyVocabulary}}, "outside the vocabulary"},
      {{.prompt = {kLastSampled}}, "outside the vocabulary"},
      {{.prompt = {1}, .sampling = {.logit_bias = {{9999, 1}}}}, "logit_bias"},
      {{.prompt = {1}, .sampling = {.logit_bias = {{1, NAN}}}}, "logit_bias"},
      {{.prompt = {1}, .sampling = {.temperature = NAN}}, "temperature"},
      {{.prompt = {1}, .sampling = {.top_p = 1.5F}}, "top_p"},
      {{.prompt = {1}, .sampling = {.repetition_penalty = 0}}, "repetition_penalty"},
      {{.prompt = {1}, .choices = 0}, "n is 0"},
      {{.prompt = {1}, .max_tokens = -1}, "max_tokens"},
      {{.prompt = {1}, .max_tokens = 1, .min_tokens = 2}, "min_tokens"},
      {{.prompt = {1}, .logprobs = 21}, "logprobs"},
  };
  Scripted model(saying("ok"), {.context = 512});
  for (const auto& [request, part] : cases) {
    EXPECT_SAYS(message_of<InvalidRequest>([&] { model.engine.submit(request); }), part);
  }
  EXPECT_EQ(model.answer({}).text, "ok");
}

TEST(Generation, SeparatesReasoningAndToolCalls) {
  Scripted model(saying(R"(<think>hm</think><tool_call>{"name": "f", "arguments": {"a": 1}})"
                        R"(</tool_call><tool_call>{"name": "f", "arguments": {}}</tool_call>)"));
  Stream stream = model.engine.submit({.chat = chat_from(R"({
      "messages": [{"role": "user", "content": "Hi"}],
      "tools": [{"type": "function", "function": {"name": "f"}}]})")});
  const Choice choice = stream.collect().choices[0];
  EXPECT_EQ(choice.reasoning, "hm");
  ASSERT_EQ(choice.tool_calls.size(), 2);
  EXPECT_EQ(choice.tool_calls[0].name, "f");
  EXPECT_EQ(choice.tool_calls[0].arguments, R"({"a": 1})");
  EXPECT_EQ(choice.tool_calls[1].arguments, "{}");
  EXPECT_EQ(choice.reason, FinishReason::ToolCalls);
  EXPECT_GT(stream.usage().reasoning_tokens, 0);
}

Request chat_with_a_tool(Request request = {}) {
  request.chat = chat_from(R"({"messages": [{"role": "user", "content": "Hi"}],
                               "tools": [{"type": "function", "function": {"name": "f"}}]})");
  return request;
}

TEST(Generation, StopStringsApplyToTheAnswerOnly) {
  const std::string reasoning = "<think>Question: why?\n\nSo</think>\n\n";
  for (const char* stop : {"Question:", "\n\nQ", "\n\n", "think", "<"}) {
    const std::string script = reasoning + "Yes." + stop + " more";
    const Choice choice = Scripted(saying(script)).answer(chat_with_a_tool({.stop = {stop}}));
    EXPECT_EQ(choice.reasoning, "Question: why?\n\nSo");
    EXPECT_EQ(choice.text, "Yes.");
    EXPECT_EQ(choice.stop_string, stop);
  }

  Scripted calling(saying(R"(Q<tool_call>{"name": "f", "arguments": {"a": "Q:"}}</tool_call>)"));
  const Choice choice = calling.answer(chat_with_a_tool({.stop = {"Q:"}}));
  EXPECT_EQ(choice.text, "Q");
  EXPECT_EQ(choice.tool_calls.at(0).arguments, R"({"a": "Q:"})");
  EXPECT_EQ(choice.reason, FinishReason::ToolCalls);
}

TEST(Generation, ReasoningEndsAtItsBudget) {
  // After its script the model says "x" for ever, which n-grams draft well.
  for (const char* draft : {"none", "ngram"}) {
    for (const bool constrained : {false, true}) {
      for (const int budget : {0, 1, 2, 40}) {
        SCOPED_TRACE(str("{} {} {}", draft, constrained, budget));
        Scripted model(bytes_of("<think>"), {.draft = draft});
        Request request = chat_with_a_tool({.reasoning_budget = budget, .max_tokens = 80});
        if (constrained) request.constraint = Rule::regex("x{5}");
        Stream stream = model.engine.submit(request);
        const Choice choice = stream.collect().choices[0];
        EXPECT_EQ(choice.reasoning, std::string(budget, 'x'));
        EXPECT_EQ(stream.usage().reasoning_tokens, budget);
        EXPECT_TRUE(choice.text.starts_with("xxxxx")) << choice.text;
      }
    }
  }
}

TEST(Generation, ABudgetCutsNeitherShortReasoningNorACharacter) {
  const Request request = chat_with_a_tool({.reasoning_budget = 12, .max_tokens = 60});
  const Choice brief = Scripted(saying("<think>hm</think>A longer answer.")).answer(request);
  EXPECT_EQ(brief.reasoning + "|" + brief.text, "hm|A longer answer.");
  EXPECT_EQ(Scripted(bytes_of("<think>ab歪歪歪歪歪")).answer(request).reasoning, "ab歪歪歪歪");
}

TEST(Generation, AMaskFollowsTheTokenOfTheStepBefore) {
  Scripted model(bytes_of("a?c??"));
  const Choice choice = model.answer({.constraint = Rule::regex("[az]bcd"), .ignore_eos = true});
  EXPECT_EQ(choice.text, "abcd");
  EXPECT_EQ(choice.reason, FinishReason::Stop);
  EXPECT_EQ(model.script.overlapped_steps, 0);
}

TEST(Generation, EachOfManyStreamsGetsItsOwnMasks) {
  Scripted model;
  model.script.held = true;
  const auto wanted = [](int i) { return str("{0}-{0}-{0}", 100 + i); };
  std::vector<Stream> streams;
  for (int i = 0; i < 24; ++i) {
    streams.push_back(
        model.engine.submit({.prompt = {1}, .constraint = Rule::text(wanted(i)), .choices = 2}));
  }
  model.script.release();
  for (int i = 0; i < 24; ++i) {
    for (const Choice& choice : streams[i].collect().choices) EXPECT_EQ(choice.text, wanted(i));
  }
}

TEST(Generation, WithoutAGrammarTheDeviceNeverWaitsForTheHost) {
  Scripted model({}, {.draft = "none"});
  model.answer({.max_tokens = 10});
  EXPECT_EQ(model.script.overlapped_steps, 9);
}

TEST(Generation, AReplyThatCopiesNothingKeepsItsOverlap) {
  const std::string text = "The quick brown fox jumps over a lazy dog.";
  Scripted model(bytes_of(text), {.draft = "ngram"});
  EXPECT_EQ(model.answer({.max_tokens = static_cast<int>(text.size())}).text, text);
  EXPECT_EQ(model.script.overlapped_steps, text.size() - 1);
}

TEST(Generation, AReplyThatCopiesTakesFewSteps) {
  const std::vector<Token> text = random_tokens(300, 1);
  Scripted model(text, {.draft = "ngram"});
  Stream stream = model.engine.submit({.prompt = text, .max_tokens = 300});
  EXPECT_EQ(stream.collect().choices[0].tokens.size(), 300);
  EXPECT_LT(model.engine.statistics().steps, 40);
  EXPECT_EQ(stream.usage().accepted_tokens, stream.usage().drafted_tokens);
}

TEST(Serving, TheQueueIsBoundedAndCancellingEmptiesIt) {
  Scripted model({}, {.max_batch = 1, .max_waiting = 3});
  model.script.held = true;
  std::vector<Stream> streams;
  const auto submit = [&] { streams.push_back(model.engine.submit({.prompt = {1}})); };
  submit();
  while (!model.script.was_awaited) std::this_thread::sleep_for(1ms);
  for (int i = 0; i < 3; ++i) submit();
  EXPECT_SAYS(message_of<Overloaded>(submit), "queue is full");
  EXPECT_TRUE(streams[0].poll(1ms).empty());

  streams[1].cancel();
  EXPECT_EQ(streams[1].collect().choices[0].reason, FinishReason::Cancelled);
  streams.clear();
  EXPECT_FALSE(model.engine.drain(1ms));
  model.script.release();
  EXPECT_TRUE(model.engine.drain(60s));
  const Statistics statistics = model.engine.statistics();
  EXPECT_EQ(statistics.running + statistics.waiting, 0);
  EXPECT_LE(statistics.output_tokens, 2);
  EXPECT_SAYS(message_of<Overloaded>(submit), "shutting down");
}

TEST(Serving, ABatchIsAdmittedWholeAndLeavesTheQueueToOthers) {
  Scripted model({}, {.max_batch = 4, .max_waiting = 1});
  model.script.held = true;
  std::vector<Stream> streams =
      model.engine.submit({.max_tokens = 3}, std::vector(200, std::vector<Token>{1}));
  while (!model.script.was_awaited) std::this_thread::sleep_for(1ms);
  streams.push_back(model.engine.submit({.prompt = {2}, .max_tokens = 3}));
  EXPECT_SAYS(message_of<Overloaded>([&] { model.engine.submit({}, {{3}, {4}}); }),
              "queue is full");
  EXPECT_EQ(model.engine.statistics().requests, 201);
  model.script.release();
  for (Stream& stream : streams) EXPECT_EQ(stream.collect().choices[0].text, "xxx");
}

TEST(Serving, OnlyRequestsWithOneOwnerAndSaltSharePages) {
  Scripted model;
  const auto cached = [&](std::string owner, std::string salt) {
    Stream stream = model.engine.submit({.prompt = random_tokens(40, 1),
                                         .cache_owner = std::move(owner),
                                         .cache_salt = std::move(salt),
                                         .max_tokens = 1});
    stream.collect();
    return stream.usage().cached_tokens;
  };
  const std::pair<const char*, const char*> users[] = {{"", ""},   {"a", ""},  {"", "a"},
                                                       {"ab", ""}, {"a", "b"}, {"a", "c"}};
  for (const auto& [owner, salt] : users) EXPECT_EQ(cached(owner, salt), 0);
  for (const auto& [owner, salt] : users) EXPECT_EQ(cached(owner, salt), 32);
}

TEST(Serving, AnUnreadStreamHoldsUpNobody) {
  Scripted model({}, {.max_batch = 1});
  Stream unread = model.engine.submit({.prompt = {1}});
  EXPECT_EQ(model.answer({.max_tokens = 3}).text, "xxx");
  EXPECT_EQ(unread.collect().choices[0].tokens.size(), kTinyContext - 1);
}

TEST(Serving, ManyThreadsOnASmallPoolAllEnd) {
  Scripted model({}, {.context = 128, .kv_memory_bytes = 64 * ScriptedBackend::kPageBytes});
  model.script.held = true;
  std::vector<std::thread> clients;
  for (int i = 0; i < 256; ++i) {
    clients.emplace_back([&model, i] {
      Stream stream = model.engine.submit({.prompt = random_tokens(20, i), .choices = 1 + i % 2});
      if (i % 10 == 0) {
        stream.poll(60s);
        return;
      }
      for (const Choice& choice : stream.collect().choices) {
        EXPECT_EQ(choice.text, std::string(108, 'x'));
      }
    });
  }
  while (model.engine.statistics().requests < 256) std::this_thread::sleep_for(1ms);
  model.script.release();
  for (std::thread& client : clients) client.join();
  while (model.engine.statistics().kv_usage > 0) std::this_thread::sleep_for(1ms);
  const Statistics statistics = model.engine.statistics();
  EXPECT_EQ(statistics.running + statistics.waiting, 0);
  EXPECT_GT(statistics.preemptions, 0);
}

TEST(Serving, AFailedDeviceFailsEveryRequest) {
  Scripted model({}, {.max_batch = 1});
  model.script.held = model.script.broken = true;
  Stream running = model.engine.submit({.prompt = {1}});
  Stream waiting = model.engine.submit({.prompt = {2}});
  model.script.release();
  EXPECT_SAYS(message_of([&] { running.collect(); }), "fell off the bus");
  EXPECT_SAYS(message_of([&] { waiting.collect(); }), "fell off the bus");
  EXPECT_SAYS(message_of([&] { model.answer({}); }), "fell off the bus");
  EXPECT_FALSE(model.engine.healthy());
}

TEST(Devices, AnAbsentOneIsAnError) {
  for (const char* name : {"cuda:99", "cuda:-1", "cuda:0x", "tpu"}) {
    EXPECT_SAYS(message_of([&] { open_device(name, {}); }), name);
  }
}

// Two groups, the first windowed, at 1 KiB a page.
MemoryPlan plan_for(int64_t free_pages, const EngineOptions& options, int context = 65536) {
  Script script{.free_bytes =
                    ScriptedBackend::kWeightBytes + free_pages * ScriptedBackend::kPageBytes};
  const Model model{.program = {.groups = {{128}, {0}}}, .context_length = context};
  return plan_memory(model, {std::make_unique<ScriptedBackend>(script)}, options);
}

TEST(MemoryPlan, OneSequenceTakesOneContextAndTwoWindows) {
  const MemoryPlan plan = plan_for(1 << 20, {.workload = Workload::Single});
  EXPECT_EQ(plan.limits.context, 65536);
  EXPECT_EQ(plan.pages, (std::vector{2 * (8 + 2) + 2 * 4, 4096 + 1}));
}

TEST(MemoryPlan, AServerTakesNineTenthsOfAGpu) {
  const MemoryPlan plan = plan_for(100000, {});
  EXPECT_EQ(plan.limits.sequences, 1024);
  const auto taken = static_cast<double>(plan.kv_bytes + plan.footprint.weight_bytes);
  EXPECT_NEAR(taken / plan.free_bytes, 0.9, 0.001);
  EXPECT_LT(plan.pages[0], plan.pages[1] / 10);
}

TEST(MemoryPlan, StateSlotsTakeHalfTheCacheAndBoundTheBatch) {
  Script script;
  const Model model{.program = {.groups = {{0}}, .states = {{1}}}, .context_length = 1600};
  const auto plan_with = [&](int64_t states, EngineOptions options = {}, const Model* draft = {}) {
    options.kv_memory_bytes = states * ScriptedBackend::kStateBytes;
    const MemoryPlan plan =
        plan_memory(model, {std::make_unique<ScriptedBackend>(script)}, options, draft);
    EXPECT_LE(plan.kv_bytes, options.kv_memory_bytes);
    return std::tuple(plan.limits.state_slots, plan.limits.sequences, plan.pages[0]);
  };
  EXPECT_EQ(plan_with(60), std::tuple(30, 20, 3000));
  EXPECT_EQ(plan_with(60, {.max_batch = 50}), std::tuple(52, 50, 800));
  EXPECT_EQ(plan_with(60, {.max_batch = 1, .draft = "none"}), std::tuple(9, 1, 5100));
  EXPECT_EQ(plan_with(60, {.max_batch = 1}), std::tuple(16, 1, 4400));
  EXPECT_EQ(plan_with(60, {.draft = "small"}, &model), std::tuple(15, 10, 1500));
  EXPECT_SAYS(message_of([&] { plan_with(60, {.max_batch = 64}); }), "the most that fits is 57");
}

TEST(MemoryPlan, OnlyADefaultContextIsCut) {
  const EngineOptions small{.kv_memory_bytes = 114 * ScriptedBackend::kPageBytes};
  EXPECT_TRUE(plan_for(1000, small).context_was_cut);
  EXPECT_EQ(plan_for(1000, small).limits.context, 1600);
  EXPECT_EQ(plan_for(1000, small).pages, (std::vector{14, 100}));
  EXPECT_LT(plan_for(1000, {}).kv_bytes, 1000 * ScriptedBackend::kPageBytes);

  const auto refusal = [](int64_t free_pages, const EngineOptions& options) {
    return message_of([&] { plan_for(free_pages, options); });
  };
  EXPECT_SAYS(refusal(1000, {.context = 1601, .kv_memory_bytes = small.kv_memory_bytes}),
              "the most that fits is 1600");
  EXPECT_SAYS(refusal(1000, {.kv_memory_bytes = 1}), "too small");
  EXPECT_SAYS(refusal(1000, {.kv_memory_bytes = 1 << 30}), "does not fit");
  EXPECT_SAYS(refusal(-512, {}), "512 KiB free");
}

}  // namespace
}  // namespace lanner
