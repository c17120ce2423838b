// What must hold with a real model on each device.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <future>

#include "base/os/process.h"
#include "engine/engine_parts.h"
#include "engine/load/devices.h"
#include "engine/run/stream_reader.h"
#include "engine/tiny_model.h"
#include "measure/bench.h"
#include "measure/evaluate.h"

namespace lanner {
namespace {

class OnDevice : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const bool is_gpu = device() == "cuda" || device() == "vulkan";
    if (is_gpu && std::ranges::count(list_devices(), device() + ":0") == 0)
      GTEST_SKIP() << "no GPU";
    if (GetParam() == "cuda_halves") set_environment_variable("LANNER_CUDA_HALVES", "1");
  }
  void TearDown() override { set_environment_variable("LANNER_CUDA_HALVES", ""); }

  static std::string device() { return GetParam().substr(0, GetParam().find('_')); }

  std::unique_ptr<Engine> load(EngineOptions options = {}) const {
    options.model = tiny_model_folder();
    options.device = device();
    options.deterministic = true;
    if (options.threads == 0) options.threads = 1;
    if (options.max_batch == 0) options.max_batch = 64;
    return std::make_unique<Engine>(options);
  }
};

// The tokens and the bits of every logprob and logit.
std::vector<uint32_t> bits_of(const std::vector<ScoredToken>& tokens) {
  std::vector<uint32_t> bits;
  for (const ScoredToken& token : tokens) {
    bits.push_back(token.token);
    for (const TokenLogprob& top : token.top) bits.push_back(std::bit_cast<uint32_t>(top.logprob));
    for (const float logit : token.logits) bits.push_back(std::bit_cast<uint32_t>(logit));
  }
  return bits;
}

std::vector<uint32_t> answer_bits(Stream& stream) {
  return bits_of(stream.collect().choices[0].tokens);
}

std::vector<uint32_t> answer_bits(Engine& engine, const Request& request) {
  Stream stream = engine.submit(request);
  return answer_bits(stream);
}

Request seeded(std::vector<Token> prompt, int max_tokens) {
  return {
      .prompt = std::move(prompt),
      .sampling = {.top_p = 0.9F, .repetition_penalty = 1.2F, .frequency_penalty = 1, .seed = 7},
      .max_tokens = max_tokens,
      .ignore_eos = true,
      .logprobs = 20};
}

TEST_P(OnDevice, AResizedCacheGivesBackItsMemoryAndTheSameAnswers) {
  const auto engine = load({.draft = tiny_model_folder(), .workload = Workload::Shared});
  const MemoryPlan& plan = engine->memory();
  DeviceBudget& budget = engine->parts().plan.placement.device->budget();
  const int64_t full_bytes = plan.kv_bytes, other_bytes = budget.held_bytes() - full_bytes;
  ASSERT_GT(full_bytes, 4 * plan.least_kv_bytes);
  const Request request = seeded(random_tokens(3 * kTinyWindow, 1), 8);
  const std::vector<uint32_t> expected = answer_bits(*engine, request);
  for (const int64_t bytes : {int64_t{0}, full_bytes / 2, 2 * full_bytes}) {
    engine->resize_cache(bytes);
    const int64_t wanted = std::clamp(bytes, plan.least_kv_bytes, full_bytes);
    EXPECT_LE(plan.kv_bytes, wanted);
    EXPECT_GT(plan.kv_bytes, wanted * 9 / 10);
    EXPECT_EQ(budget.held_bytes(), other_bytes + plan.kv_bytes);
    EXPECT_EQ(answer_bits(*engine, request), expected);
  }
}

// Each length of prompt is a new shape, which a GPU records while the other thread allocates.
TEST_P(OnDevice, EnginesComeAndGoBesideOneThatRuns) {
  const auto answers = [](Engine& engine, int count) {
    std::vector<std::vector<uint32_t>> bits;
    for (int i = 0; i < count; ++i) {
      bits.push_back(answer_bits(engine, seeded(random_tokens(1 + i, i), 4)));
    }
    return bits;
  };
  const EngineOptions options{.kv_memory_bytes = 16 << 20, .prefix_cache = false};
  const auto expected = answers(*load(options), 16);
  auto others = std::async(std::launch::async, [&] {
    for (int round = 0; round < 6; ++round) {
      const auto other = load(options);
      other->resize_cache(0);
      EXPECT_EQ(answers(*other, 1)[0], expected[0]);
    }
  });
  do {
    EXPECT_EQ(answers(*load(options), 16), expected);
  } while (others.wait_for(std::chrono::seconds(0)) != std::future_status::ready);
  others.get();
}

TEST_P(OnDevice, LogitsDoNotDependOnThreadsOrChunks) {
  const auto logits = [&](const EngineOptions& options) {
    const Request request{.prompt = random_tokens(3 * kTinyWindow + 5, 1),
                          .max_tokens = 0,
                          .prompt_logprobs = 0,
                          .prompt_logits = true};
    return bits_of(load(options)->submit(request).collect().prompt);
  };
  const std::vector<uint32_t> expected = logits({});
  ASSERT_EQ(expected.size(), (3 * kTinyWindow + 4) * (1 + kTinyVocabulary));
  EXPECT_TRUE(logits({.threads = 3}) == expected);
  EXPECT_TRUE(logits({.max_batch = 1, .prefill_chunk = 1}) == expected);
  EXPECT_TRUE(logits({.threads = 2, .prefill_chunk = 7}) == expected);
}

TEST_P(OnDevice, AnAnswerIsTheSameAloneAmong63AndOnAPrefixHit) {
  for (const float temperature : {0.F, 1.F}) {
    Request request = seeded(random_tokens(70, 1), 12);
    request.sampling.temperature = temperature;
    const std::vector<uint32_t> alone = answer_bits(*load(), request);

    const auto engine = load({.prefill_chunk = 100});
    std::vector<Stream> streams;
    for (int i = 0; i < 64; ++i) {
      streams.push_back(
          engine->submit(i == 40 ? request : seeded(random_tokens(1 + i % 9, i), 16)));
    }
    EXPECT_TRUE(answer_bits(streams[40]) == alone);

    Stream again = engine->submit(request);
    EXPECT_TRUE(answer_bits(again) == alone);
    EXPECT_EQ(again.usage().cached_tokens, 64);
  }
}

TEST_P(OnDevice, AnAnswerIsTheSameAfterPreemption) {
  const auto roomy = load({.context = 192});
  const MemoryPlan& plan = roomy->memory();
  const int64_t page_bytes = plan.footprint.page_bytes[0] + plan.footprint.page_bytes[1];
  // The choices run side by side, and the pool cannot hold them all to their ends.
  Request request = seeded(random_tokens(3, 1), 180);
  request.choices = 3;
  const Completion expected = roomy->submit(request).collect();
  EXPECT_FALSE(bits_of(expected.choices[0].tokens) == bits_of(expected.choices[1].tokens));
  for (const bool prefix_cache : {false, true}) {
    const auto tight = load({.context = 192,
                             .kv_memory_bytes = 320 / plan.page_tokens * page_bytes,
                             .prefix_cache = prefix_cache});
    const Completion actual = tight->submit(request).collect();
    EXPECT_GT(tight->statistics().preemptions, 0);
    for (int i = 0; i < request.choices; ++i) {
      EXPECT_TRUE(bits_of(actual.choices[i].tokens) == bits_of(expected.choices[i].tokens));
    }
  }
}

TEST_P(OnDevice, APromptMayPartFromAnotherBehindItsWindow) {
  const auto engine = load();
  const int shared = 3 * std::max(kTinyWindow, engine->memory().page_tokens) / 2;
  std::vector<Token> prompt = random_tokens(2 * shared, 1);
  answer_bits(*engine, seeded(prompt, 4));
  std::fill(prompt.begin() + shared, prompt.end(), 5);
  Stream stream = engine->submit(seeded(prompt, 4));
  EXPECT_TRUE(answer_bits(stream) ==
              answer_bits(*load({.prefix_cache = false}), seeded(prompt, 4)));
  EXPECT_GT(stream.usage().cached_tokens, shared - engine->memory().page_tokens);
}

// A reply of letters, which the template and the tokenizer give back unchanged.
Request chat_turn(const std::vector<std::string>& messages, int max_tokens) {
  Request request = seeded({}, max_tokens);
  request.chat = chat_of(messages);
  for (Token letter = 'a'; letter <= 'z'; ++letter) {
    request.sampling.logit_bias.emplace_back(letter, 100);
  }
  return request;
}

TEST_P(OnDevice, TheNextTurnPrefillsOnlyItsNewTokens) {
  const auto engine = load({.max_batch = 1, .prefill_chunk = 16, .workload = Workload::Single});
  const std::string question(100, '?');
  Stream first = engine->submit(chat_turn({question}, 100));
  const std::string reply = first.collect().choices[0].text;
  Stream second = engine->submit(chat_turn({question, reply, "More"}, 1));
  second.collect();
  const int computed = first.usage().prompt_tokens + first.usage().output_tokens - 1;
  const int page = engine->memory().page_tokens;
  EXPECT_EQ(second.usage().cached_tokens, computed / page * page);
}

TEST_P(OnDevice, TheMessagesOutliveALongReplyThatTheTemplateDrops) {
  const auto engine = load({.max_batch = 1, .prefill_chunk = 16, .workload = Workload::Single});
  const MemoryPlan& plan = engine->memory();
  const int reply_tokens = 640;
  ASSERT_LT(std::ranges::min(plan.pages) * plan.page_tokens, reply_tokens);
  const std::string question(150, '?');
  Stream first = engine->submit(chat_turn({question}, reply_tokens));
  const std::string reply = "<think>" + first.collect().choices[0].text + "</think>Yes.";

  const Request next = chat_turn({question, reply, "More"}, 4);
  Stream second = engine->submit(next);
  EXPECT_TRUE(answer_bits(second) == answer_bits(*load({.prefix_cache = false}), next));
  const int messages = first.usage().prompt_tokens - static_cast<int>(std::size("assistant\n"));
  EXPECT_GT(second.usage().cached_tokens, messages - plan.page_tokens);
}

// Every draft has this length, however poor or costly it is. Without one, it is the engine's
// choice.
Stream submit_drafting(Engine& engine, const Request& request, std::optional<int> draft_tokens) {
  const auto job = engine.parts().job_maker->make(request).front();
  for (Generation& generation : job->generations) generation.spec.fixed_draft = draft_tokens;
  Stream stream(std::make_unique<Stream::Reader>(*engine.parts().loop, job));
  engine.parts().loop->submit({&job, 1});
  return stream;
}

// With few tokens to choose from, the text repeats itself in part.
std::vector<Request> repetitive_requests() {
  Request plain{.prompt = random_tokens(40, 1),
                .sampling = {.temperature = 0, .seed = 7},
                .max_tokens = 60,
                .logprobs = 3};
  plain.sampling.logit_bias = {{'a', 50}, {'b', 50}};
  std::vector<Request> requests(6, plain);
  for (size_t i = 1; i < requests.size(); ++i) requests[i].sampling.temperature = 2;
  requests[1].choices = 2;
  requests[2].constraint = Rule::regex("([ab]{3}-xy){9}");
  requests[3].stop = {"aba", "bab"};
  requests[3].min_tokens = 9;
  requests[4].sampling.logit_bias.emplace_back(kImEnd, 100);
  requests[4].min_tokens = 21;
  requests[5].sampling.presence_penalty = 1;
  return requests;
}

TEST_P(OnDevice, SpeculationChangesNoBit) {
  const std::vector<Request> requests = repetitive_requests();
  const auto plain = load();
  std::vector<Completion> expected;
  expected.reserve(requests.size());
  for (const Request& request : requests) expected.push_back(plain->submit(request).collect());

  const std::pair<std::string, std::optional<int>> ways[] = {
      {"ngram", std::nullopt}, {"ngram", 5}, {tiny_model_folder(), 3}};
  for (const auto& [draft, draft_tokens] : ways) {
    const auto engine = load({.draft = draft});
    // Few others at first, or a draft would not be worth its rows.
    std::vector<Stream> streams;
    for (size_t i = 0; i < requests.size(); ++i) {
      streams.push_back(submit_drafting(*engine, requests[i], draft_tokens));
      if (i == 0) submit_drafting(*engine, requests[2], draft_tokens).collect();
    }
    for (size_t i = 0; i < requests.size(); ++i) {
      const Completion actual = streams[i].collect();
      for (int choice = 0; choice < requests[i].choices; ++choice) {
        const Choice &got = actual.choices[choice], &wanted = expected[i].choices[choice];
        EXPECT_TRUE(bits_of(got.tokens) == bits_of(wanted.tokens)) << draft << " " << i;
        EXPECT_EQ(got.text, wanted.text);
        EXPECT_EQ(got.reason, wanted.reason);
      }
    }
    const Statistics totals = engine->statistics();
    EXPECT_GT(totals.accepted_tokens, 0);
    EXPECT_LT(totals.accepted_tokens, totals.drafted_tokens);
    EXPECT_GT(streams[5].usage().drafted_tokens, 0) << "it has a penalty";
    if (draft != "ngram") {
      const Usage seeded_usage = streams[1].usage();
      EXPECT_GT(seeded_usage.drafted_tokens, 60);
      EXPECT_EQ(seeded_usage.accepted_tokens, seeded_usage.drafted_tokens) << "the same noise";
    }
  }
}

TEST_P(OnDevice, ScoringAnAnswerGivesItsLogprobsBack) {
  const auto engine = load();
  std::vector<Token> tokens = random_tokens(70, 1);
  std::vector<ScoredToken> answer = engine->submit(seeded(tokens, 8)).collect().choices[0].tokens;
  for (const ScoredToken& token : answer) tokens.push_back(token.token);
  const std::vector<ScoredToken> scored =
      engine->submit({.prompt = tokens, .max_tokens = 1, .prompt_logprobs = 20}).collect().prompt;
  ASSERT_EQ(scored.size(), tokens.size() - 1) << "even on a prefix hit";
  EXPECT_TRUE(bits_of({scored.end() - 8, scored.end()}) == bits_of(answer));
  EXPECT_EQ(scored.back().logprob, answer.back().logprob);
}

TEST_P(OnDevice, ScoringReusesAScoredContext) {
  const auto engine = load(), fresh = load({.prefix_cache = false});
  const auto cached_tokens = [&](const Request& request) {
    Stream stream = engine->submit(request);
    const std::vector<ScoredToken> scored = stream.collect().prompt;
    const std::vector<ScoredToken> expected = fresh->submit(request).collect().prompt;
    EXPECT_TRUE(bits_of(scored) == bits_of(expected));
    EXPECT_TRUE(
        std::ranges::equal(scored, expected, {}, &ScoredToken::logprob, &ScoredToken::logprob));
    return stream.usage().cached_tokens;
  };
  Request request{.prompt = random_tokens(140, 1), .max_tokens = 0, .prompt_logprobs = 2};
  EXPECT_EQ(cached_tokens(request), 0);
  EXPECT_EQ(cached_tokens(request), 128);
  request.prompt[129] ^= 1;
  EXPECT_EQ(cached_tokens(request), 128);
  request.prompt[128] ^= 1;  // which row 127 scores
  EXPECT_LT(cached_tokens(request), 128);
  request.prompt_logprobs = 3;
  EXPECT_EQ(cached_tokens(request), 0);
  request.cache_salt = "another user";
  EXPECT_EQ(cached_tokens(request), 0);
}

TEST_P(OnDevice, EvaluationScoresEachTokenOnce) {
  std::string text;
  for (const Token token : random_tokens(150, 1)) text += static_cast<char>('a' + token % 26);
  const auto whole = load({.max_batch = 1, .prefill_chunk = 16}), short_one = load({.context = 64});
  const Evaluation expected = evaluate(*whole, text);
  ASSERT_EQ(expected.logprobs.size(), 149);

  const Evaluation windowed = evaluate(*short_one, text, whole.get());
  ASSERT_EQ(windowed.logprobs.size(), 149);
  EXPECT_EQ(windowed.logprobs[62], expected.logprobs[62]);
  // The second window starts half a context before the first token that it scores.
  EXPECT_EQ(windowed.logprobs[63], evaluate(*whole, text.substr(32, 33)).logprobs.back());
  EXPECT_EQ(windowed.comparison->kl_divergence, 0);
  EXPECT_EQ(windowed.comparison->top1_agreement, 1);
  EXPECT_EQ(windowed.comparison->other_perplexity, windowed.perplexity);
}

TEST_P(OnDevice, ComparisonGivesTheDivergenceFromTheOtherModel) {
  const auto coarse = load({.quantize = "q4_0"}), exact = load();
  const auto chances = [](Engine& engine) {
    const Request request{
        .prompt = bytes_of("ab"), .max_tokens = 0, .prompt_logprobs = 0, .prompt_logits = true};
    const ScoredToken scored = engine.submit(request).collect().prompt[0];
    std::vector<double> all;
    for (const float logit : scored.logits) {
      all.push_back(std::exp(logit - scored.logits['b'] + scored.logprob));
    }
    return all;
  };
  const std::vector<double> p = chances(*exact), q = chances(*coarse);
  double expected = 0;
  for (size_t i = 0; i < p.size(); ++i) expected += p[i] * std::log(p[i] / q[i]);
  ASSERT_GT(expected, 1e-3);
  EXPECT_NEAR(evaluate(*coarse, "ab", exact.get()).comparison->kl_divergence, expected, 1e-5);
}

TEST_P(OnDevice, BenchRunsExactlyTheStepsThatItTimes) {
  const BenchCase bench[] = {{.prompt = 5, .generate = 4, .depth = 70, .batch = 3, .repeat = 2}};
  const auto engine = load(options_for_bench({}, bench));
  run_bench(*engine, bench[0], {});
  const Statistics before = engine->statistics();
  const BenchResult result = run_bench(*engine, bench[0], {1e9, 1e9});
  const Statistics after = engine->statistics();
  // Each of the three trials takes a step or three for the depth that is short of a page, one for
  // the prompts, and four to decode.
  EXPECT_GE(after.steps - before.steps, 3 * 6);
  EXPECT_LE(after.steps - before.steps, 3 * 8);
  EXPECT_EQ(after.output_tokens - before.output_tokens, 3 * 3 * 5);

  // 2 bytes for each weight; each sequence reads 32 + 78 keys and values of 32 elements.
  const double weights = 2 * (2 * 6 * 64 * 64 + kTinyVocabulary * 64);
  const int element = engine->memory().limits.kv_type == KvType::F32 ? 4 : 2;
  const double step_bytes = result.bandwidth_share * 1e9 / (result.decode_tokens_per_s / 3);
  EXPECT_NEAR(step_bytes, weights + 3 * (32 + 78) * 64 * element, 1);
}

INSTANTIATE_TEST_SUITE_P(, OnDevice,
                         testing::Values("reference", "cpu", "cuda", "cuda_halves", "vulkan"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace lanner
