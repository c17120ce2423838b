#include <algorithm>
#include <array>
#include <cmath>

#include "backends/suite/cases.h"
#include "base/error.h"
#include "base/sizes.h"

namespace lanner::suite {
namespace {

using EditOutput = std::function<void(Place, StepOutput&)>;

Random random_for(Place place) { return Random(place.sequence * 1000003 + place.position); }

// By sequence: peaked as a trained model's, flat, tied in a few values, and far below zero. A few
// tokens are favourites at every position, so that penalties change the outcome.
void shape_logits(const InputRow& row) {
  const int kind = row.place.sequence % 4;
  const auto vocabulary = static_cast<int>(row.values.size());
  for (float& logit : row.values) {
    logit = kind == 0   ? 2 * logit
            : kind == 1 ? 0.05F * logit
            : kind == 2 ? std::round(logit)
                        : logit - 40;
  }
  if (kind == 1 || kind == 2) return;
  Random favourites(row.place.sequence);
  for (int i = 0; i < 6; ++i) {
    const int token = i == 0 ? vocabulary - 1 : favourites.below(vocabulary);
    row.values[token] = (kind == 0 ? 12 : -32) + row.random.uniform(0, 2);
  }
}

// By turns: no mask, half the tokens, one token, a few, and all but the favourite last one.
std::vector<uint32_t> random_mask(Place place, int vocabulary) {
  Random random = random_for(place);
  const int kind = (place.sequence / 4 + place.position) % 5;
  if (kind == 0) return {};
  std::vector<uint32_t> words(ceil_div(vocabulary, 32), kind == 4 ? ~0U : 0);
  if (kind == 1) {
    for (uint32_t& word : words) word = static_cast<uint32_t>(random.bits());
  }
  for (int i = 0; i < (kind == 2 ? 1 : 9); ++i) {
    const int token = random.below(vocabulary);
    words[token / 32] |= 1U << token % 32;
  }
  if (kind == 4) words.back() &= ~(1U << (vocabulary - 1) % 32);
  return words;
}

// With a history at a sequence's first position, of which the favourites make up a part.
void penalize(Place place, int vocabulary, StepOutput& output) {
  const int kind = place.sequence % 3;
  output.sampling.repetition_penalty = kind == 1 ? 1 : 1.3F;
  output.sampling.presence_penalty = kind == 0 ? 0 : 0.6F;
  output.sampling.frequency_penalty = kind == 0 ? 0 : kind == 1 ? 0.9F : -0.2F;
  if (place.position != 0) return;
  Random favourites(place.sequence), random = random_for(place);
  for (int i = 0; i < 300; ++i) output.history.push_back(random.below(vocabulary));
  for (const int at : {3, 200, 290}) output.history[at] = favourites.below(vocabulary);
  output.history[291] = output.history[292] = output.history[3];
  output.prompt_tokens = 280;
}

// From one bias to the most allowed. The favourite last token is banned.
void bias(Place place, int vocabulary, StepOutput& output) {
  Random random = random_for(place);
  const int count =
      std::min(vocabulary / 2, place.position % 2 ? kMaxLogitBiases : 1 + place.sequence);
  output.logit_bias = {{vocabulary - 1, -INFINITY}};
  for (int i = 1; i < count; ++i) {
    output.logit_bias.emplace_back(i * ((vocabulary - 1) / count), random.uniform(-15, 15));
  }
}

// Sixteen sequences in eight slots, so that later ones inherit what earlier ones left.
Scenario sampling_scenario(int vocabulary, EditOutput edit) {
  Sketch b;
  const Value logits = b.pick_rows(b.input("logits", vocabulary));
  Schedule schedule(vocabulary > 10000 ? 2 : 8, decodes(0, 8));
  for (const int count : {1, 3, 8}) schedule.push_back(decodes(8, count));
  return {.program = std::move(b).finish(logits),
          .schedule = schedule,
          .vocabulary = vocabulary,
          .slots = 8,
          .edit_input = shape_logits,
          .edit_output = [edit](Place place, StepOutput& output) {
            edit(place, output);
            output.sampling.seed = Random(place.sequence).bits();
          }};
}

EditOutput with(Sampling sampling) {
  return [sampling](Place, StepOutput& output) { output.sampling = sampling; };
}

void add_vocabulary(Cases& cases, int vocabulary) {
  const auto add = [&](std::string_view name, EditOutput edit,
                       std::function<void(Scenario&)> adjust = {}) {
    cases.push_back({str("sample_{}_{}", name, vocabulary), vocabulary > 10000 ? kLarge : 0, [=] {
                       Scenario scenario = sampling_scenario(vocabulary, edit);
                       if (adjust) adjust(scenario);
                       return scenario;
                     }});
  };
  const auto masked = [vocabulary](Scenario& scenario) {
    scenario.mask = [vocabulary](Place place) { return random_mask(place, vocabulary); };
  };
  add("greedy", with({}));
  add("temperature", [](Place place, StepOutput& output) {
    output.sampling.temperature = std::array{1.0F, 0.7F, 2.5F, 0.01F}[place.position % 4];
  });
  add("batch", with({.temperature = 1}), [](Scenario& scenario) {
    scenario.schedule = {decodes(0, 33)};
    scenario.slots = 0;
  });
  add("top_k", [](Place place, StepOutput& output) {
    const int choice = (place.sequence / 4 + 2 * place.position) % 6;
    output.sampling = {.temperature = 3, .top_k = std::array{40, 3, 1, 900, 20000, 200000}[choice]};
  });
  // The fractions are not round, so that no count of tied tokens lands on one.
  add("top_p", [](Place place, StepOutput& output) {
    output.sampling = {.temperature = 1.2F,
                       .top_p = std::array{0.9137F, 0.3119F, 1e-6F}[place.position % 3]};
  });
  add("min_p", with({.temperature = 2, .min_p = 0.3F}));
  add("all_filters", with({.temperature = 4, .top_k = 50, .top_p = 0.6173F, .min_p = 0.1F}));
  add(
      "mask",
      [](Place place, StepOutput& output) {
        output.sampling = {.temperature = place.sequence % 3 * 0.8F,
                           .top_k = place.position % 2 * 20};
      },
      masked);
  add("bias", [=](Place place, StepOutput& output) { bias(place, vocabulary, output); });
  add("penalties", [=](Place place, StepOutput& output) { penalize(place, vocabulary, output); });
  add("logprobs", [](Place place, StepOutput& output) {
    output.top_logprobs =
        std::array{0, 1, 5, kMaxTopLogprobs, -1}[(place.sequence + place.position) % 5];
  });
  add(
      "scores", [](Place place, StepOutput& output) { output.top_logprobs = place.position % 3; },
      [](Scenario& scenario) {
        scenario.schedule = {{{0, 9, 9, false}, {1, 5, 3}, {2, 4, 4}}, {{3, 2, 1, false}}};
      });
  // As when drafts are checked: every row samples, each with its own noise, bias and mask.
  add(
      "drafts",
      [=](Place place, StepOutput& output) {
        output.score = kNoToken;
        output.sampling = {.temperature = place.sequence % 3 * 0.8F,
                           .top_k = place.sequence % 2 * 40};
        output.top_logprobs = 2;
        if (place.position % 3 == 0) bias(place, vocabulary, output);
      },
      [masked](Scenario& scenario) {
        masked(scenario);
        scenario.schedule = {{{0, 5, 5}, {1, 1}, {2, 16, 16}}, {{1, 3, 3}, {4, 2, 2}}};
      });
  // Rows from position 2 to 7 and from 9 to 12 are those of drafts, which leave the counts alone.
  add(
      "penalized_drafts",
      [=](Place place, StepOutput& output) {
        output.score = kNoToken;
        penalize(place, vocabulary, output);
        output.provisional = place.position > 1 && place.position != 8 && place.position < 13;
        Random favourites(place.sequence);
        for (int i = 0; i < std::min(place.position, 6); ++i) {
          output.uncounted.insert(output.uncounted.end(), 1 + 9 * (i % 2),
                                  i == 0 ? vocabulary - 1 : favourites.below(vocabulary));
        }
        if (place.position % 3 == 0) bias(place, vocabulary, output);
      },
      [](Scenario& scenario) {
        scenario.schedule = {decodes(0, 8), {}, {}, decodes(0, 8), decodes(0, 8)};
        for (int sequence = 0; sequence < 8; ++sequence) {
          scenario.schedule[1].push_back({sequence, 7, 7});
          scenario.schedule[2].push_back({sequence, 5, 5});
        }
      });
  // Every third row has a NaN or an infinity, and gives no token. It counts for no penalty, and
  // leaves the other rows alone.
  add(
      "not_finite",
      [=](Place place, StepOutput& output) {
        output.sampling = {.temperature = place.sequence % 2 * 0.8F,
                           .top_k = place.position % 2 * 5};
        output.top_logprobs = place.position % 4 - 1;
        if (place.sequence % 4 == 1) penalize(place, vocabulary, output);
      },
      [masked](Scenario& scenario) {
        masked(scenario);
        scenario.schedule.push_back({{16, 6, 6, false}});
        scenario.edit_input = [](const InputRow& row) {
          shape_logits(row);
          const int turn = row.place.sequence + row.place.position;
          if (turn % 3 != 2) return;
          const auto width = static_cast<int>(row.values.size());
          row.values[row.random.below(width)] = turn % 2 == 0 ? NAN : INFINITY;
          if (turn % 5 == 0) std::ranges::fill(row.values, NAN);
        };
      });
  add(
      "everything",
      [=](Place place, StepOutput& output) {
        if (place.sequence % 5 == 4) return;  // a plain greedy row among the rest
        output.sampling = {.temperature = 1.5F, .top_k = place.sequence % 2 * 64, .top_p = 0.9137F};
        output.top_logprobs = 3;
        penalize(place, vocabulary, output);
        if (place.position % 5 < 2 && place.sequence < 4) bias(place, vocabulary, output);
      },
      masked);
}

// Each token's logits are its row of a table, so one wrong kLastSampled derails the sequence.
// Slots sit out steps, and score rows between sampling and going on.
Scenario token_chain(float temperature) {
  constexpr int kVocabulary = 211;
  Sketch b;
  const Value logits =
      b.embed(b.matrix(Format::BF16, kVocabulary, kVocabulary, 2), 1, Rows::Picked);
  Schedule schedule = {decodes(0, 12)};
  Random random(7);
  for (int step = 0; step < 40; ++step) {
    std::vector<Chunk> chunks;
    for (const int sequence : random.permutation(12)) {
      if (chunks.empty() || random.below(4) < step % 5) {
        chunks.push_back({.sequence = sequence,
                          .rows = 1,
                          .samples = step % 7 != 3 || random.below(2) == 0,
                          .last_sampled = true});
      }
    }
    schedule.push_back(chunks);
  }
  return {.program = std::move(b).finish(logits),
          .schedule = schedule,
          .vocabulary = kVocabulary,
          .edit_output = with({.temperature = temperature, .seed = 5})};
}

}  // namespace

void add_sampling_cases(Cases& cases) {
  for (const int vocabulary : {13, 1003, 151936}) add_vocabulary(cases, vocabulary);
  cases.push_back({"last_sampled_greedy", kInvariance, [] { return token_chain(0); }});
  cases.push_back({"last_sampled_random", kInvariance, [] { return token_chain(1); }});
}

}  // namespace lanner::suite
