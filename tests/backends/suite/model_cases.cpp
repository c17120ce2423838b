#include "backends/suite/cases.h"
#include "backends/suite/toy_models.h"
#include "base/error.h"

namespace lanner::suite {
namespace {

// A server's steps: some have no outputs, some score a prompt, and decodes continue from samples.
Schedule serving() {
  const auto next = [](int sequence) { return Chunk{sequence, 1, 1, true, true}; };
  Schedule schedule = {{{0, 40, 0}}, {{0, 9}}, {next(0)}, {next(0)}, {next(0), {1, 150, 0}}};
  schedule.push_back({next(0), {1, 20, 12}, {2, 1}, {3, 129, 3}});
  schedule.insert(schedule.end(), 10, {next(0), next(1), next(2), next(3)});
  schedule.push_back({next(3), next(1)});
  schedule.push_back({{4, 1, 0}});
  schedule.push_back(decodes(4, 20));
  schedule.insert(schedule.end(), 3, {next(2)});
  return schedule;
}

// Rounding could change a sampled token, and all that follows it, so a bias decides the tokens.
Scenario served(Program program, Arithmetic arithmetic, float depth) {
  Scenario scenario{.program = std::move(program),
                    .schedule = serving(),
                    .arithmetic = arithmetic,
                    .depth = depth,
                    .vocabulary = kToyVocabulary,
                    .return_logits = true};
  scenario.edit_output = [](Place place, StepOutput& output) {
    output.top_logprobs = 2;
    if (output.score != kNoToken) return;
    output.logit_bias = {{(place.position * 31 + place.sequence * 7) % kToyVocabulary, 100}};
  };
  return scenario;
}

// Prompts, most of them short, and then two steps in which every sequence decodes.
Scenario crowded(Scenario scenario, int sequences) {
  scenario.schedule = {{}, decodes(0, sequences), decodes(0, sequences)};
  for (int i = 0; i < sequences; ++i)
    scenario.schedule[0].push_back({i, i % 9 ? 1 + i % 5 : 1 + i % 110});
  return scenario;
}

// So many decodes that each half of them is a large batch. Their heads come from a table.
Scenario crowd() {
  constexpr int kHeads = 16, kWidth = kHeads * 64;
  Sketch b;
  const Value x = b.embed(b.matrix(Format::BF16, kToyVocabulary, 3 * kWidth, 1));
  const CacheId cache =
      b.write_cache(x.columns(kWidth, kWidth), x.columns(2 * kWidth, kWidth), kHeads);
  const Value y = b.attend({.queries = x.columns(0, kWidth), .cache = cache, .scale = 0.1F});
  const Value logits = b.project(b.pick_rows(y), Format::BF16, kToyVocabulary);
  return crowded(served(std::move(b).finish(logits), Arithmetic::Attention, 1), 110);
}

// Attention between two FP8 products, with enough rows that in each half they leave bf16. The table
// is rounded already, since the softmax would magnify that error until it hid others.
Scenario crowd_in_fp8() {
  constexpr int kSize = 128;
  Sketch b;
  std::vector<float> table(size_t{kToyVocabulary} * kSize);
  b.random.fill(table);
  round_to_fp8(table);
  const Value tokens = b.embed(b.floats(table, kToyVocabulary));
  const Value x = b.project(tokens, kFp8WithInputs, 4 * kSize);
  const RopeSpec rope = b.rope_spec(kSize / 2);
  const Value keys = b.rope(x.columns(2 * kSize, kSize), kSize, rope);
  const CacheId cache = b.write_cache(keys, x.columns(3 * kSize, kSize), 1);
  const Value queries = b.rope(x.columns(0, 2 * kSize), kSize, rope);
  const Value heads = b.attend({.queries = queries, .cache = cache, .scale = 0.1F});
  const Value y = b.project(heads, kFp8WithInputs, kSize);
  const Value logits = b.project(b.pick_rows(y), Format::BF16, kToyVocabulary);
  return crowded(served(std::move(b).finish(logits), Arithmetic::Fp8Product, 1), 520);
}

}  // namespace

void add_model_cases(Cases& cases) {
  using enum Format;
  const auto add = [&](std::string_view name, int traits, Format format, float depth,
                       std::function<Program()> make) {
    cases.push_back({str("model_{}_{}", name, info(format).name), traits,
                     [=] { return served(make(), product_of(format), depth); }});
  };
  add("llama", kInvariance, BF16, 3, [] { return toy_llama(BF16, BF16, 2, false); });
  add("llama", kInvariance | kLarge, Q4_K, 3, [] { return toy_llama(Q4_K, Q6_K, 2, false); });
  add("qwen3", kEveryKvType | kInexactKeys | kLarge, Q4_0, 3,
      [] { return toy_llama(Q4_0, Q8_0, 2, true); });
  add("gpt2", kInvariance | kLarge, F32, 3, [] { return toy_gpt2(F32, 2); });
  add("gpt2", kLarge, Q5_0, 3, [] { return toy_gpt2(Q5_0, 2); });
  add("gpt_oss", kInvariance, MXFP4, 3, toy_gpt_oss);
  add("gemma", kInvariance, Q8_0, 8, [] { return toy_gemma(Q8_0, false); });
  add("gemma_experts", kInvariance | kLarge, F16, 8, [] { return toy_gemma(F16, true); });

  cases.push_back({"model_crowd", kEveryKvType | kLarge, crowd});
  cases.push_back({"model_crowd_fp8", kLarge, crowd_in_fp8});

  // The usual request: greedy, with nothing but the token coming back.
  cases.push_back({"model_greedy", kLarge, [] {
                     Scenario scenario{.program = toy_gpt_oss(),
                                       .schedule = {{{0, 30}, {1, 5}}},
                                       .arithmetic = Arithmetic::QuantizedProduct,
                                       .depth = 3,
                                       .vocabulary = kToyVocabulary};
                     for (const int count : {1, 1, 2, 2, 9, 1}) {
                       scenario.schedule.push_back(decodes(0, count));
                     }
                     return scenario;
                   }});
}

}  // namespace lanner::suite
