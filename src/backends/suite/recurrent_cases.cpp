#include <cmath>

#include "backends/suite/cases.h"
#include "base/error.h"

namespace lanner::suite {
namespace {

struct Heads {
  int keys, key_size, values, value_size;
};

// From heads that forget within a row to heads that remember for thousands.
Value delta_rule(Sketch& b, const Heads& heads, Value qkv, Value gates) {
  std::vector<float> rates(heads.values);
  for (int h = 0; h < heads.values; ++h) rates[h] = -16 * std::pow(0.1F, static_cast<float>(h % 6));
  const int keys = heads.keys * heads.key_size;
  return b.delta_rule({.queries = qkv.columns(0, keys),
                       .keys = qkv.columns(keys, keys),
                       .values = qkv.columns(2 * keys, heads.values * heads.value_size),
                       .decay = gates.columns(0, heads.values),
                       .strength = gates.columns(heads.values, heads.values),
                       .key_heads = heads.keys,
                       .value_heads = heads.values,
                       .rates = b.floats(rates),
                       .decay_biases = b.vector(heads.values, 1)});
}

int qkv_width(const Heads& heads) {
  return 2 * heads.keys * heads.key_size + heads.values * heads.value_size;
}

// Queries and keys lean one way, as they do after a SiLU. A few are zero or huge, and a few gates
// would overflow a careless exponential.
void shape_input(const InputRow& row) {
  const int kind = (row.place.position + 5 * row.place.sequence) % 37;
  if (row.input == 0) {
    const float size = kind == 20 ? 0 : kind == 30 ? 30 : 1;
    row.random.fill(row.values, size, 0.7F * size);
  } else if (kind == 25) {
    row.values[row.place.position % (row.values.size() / 2)] = 200;
    row.values[row.values.size() / 2] = -200;
    row.values.back() = 200;
  }
}

// Ragged steps of 1 to `longest` rows a sequence. Sequences 10 and up go on from snapshots: taken
// in the middle of a chunk, at its end, and after each row of a draft. Two read the same one.
Scenario recurrent_scenario(Program program, Arithmetic arithmetic, int longest) {
  const Schedule schedule = {{{0, 1}},
                             {{0, 2}, {1, 5}, {2, 1}},
                             {{3, longest}},
                             {{0, 1}},
                             decodes(0, 4),
                             {{1, 5}},
                             {{10, 1}, {11, 3}, {12, 1}, {13, 2}, {14, 1}},
                             {{0, 1}, {4, 65}, {15, 17}, {16, 1}, {3, 64}, {17, 2}, {5, 2}},
                             {{18, 9}, {5, 1}, {10, 1}, {19, 4}, {20, 1}},
                             decodes(0, 8),
                             {{3, 2}, {15, 1}},
                             {{3, 1}}};
  Scenario scenario{.program = std::move(program),
                    .schedule = schedule,
                    .arithmetic = arithmetic,
                    .edit_input = shape_input};
  for (int i = 0; i < 5; ++i) scenario.forks[10 + i] = {1, 6 + i};
  scenario.forks[15] = scenario.forks[16] = {3, longest * 2 / 3};
  scenario.forks[17] = {3, 0};
  scenario.forks[18] = {4, 63};
  scenario.forks[19] = {3, longest + 2};
  scenario.forks[20] = {15, longest * 2 / 3 + 1};
  return scenario;
}

void add_conv_cases(Cases& cases) {
  for (const auto& [taps, width] : {std::pair{4, 1152}, {2, 37}, {3, 130}, {kMaxConvTaps, 64}}) {
    cases.push_back({str("causal_conv_{}x{}", taps, width), kInvariance, [taps, width] {
                       Sketch b;
                       const Value x = b.input("x", width + 8);
                       for (const int offset : {0, 3}) {
                         const WeightId weights = b.matrix(Format::F32, taps, width, 0.5F);
                         b.output(
                             str("from {}", offset),
                             b.causal_conv({.in = x.columns(offset, width),
                                            .taps = weights,
                                            .bias = offset == 0 ? std::nullopt
                                                                : std::optional(b.vector(width, 1)),
                                            .silu = offset == 0 || taps == 4}));
                       }
                       return recurrent_scenario(std::move(b).finish(), Arithmetic::Float32, 300);
                     }});
  }
}

void add_delta_rule_cases(Cases& cases) {
  const auto add = [&](const Heads& heads, int traits, int longest, int offset = 0) {
    const std::string name =
        str("delta_rule_{}x{}_{}x{}", heads.keys, heads.key_size, heads.values, heads.value_size);
    cases.push_back({name, traits, [=] {
                       Sketch b;
                       const int width = qkv_width(heads);
                       const Value qkv = b.input("qkv", width + offset).columns(offset, width);
                       b.output("y", delta_rule(b, heads, qkv, b.input("gates", 2 * heads.values)));
                       return recurrent_scenario(std::move(b).finish(), Arithmetic::Recurrence,
                                                 longest);
                     }});
  };
  add({3, 19, 6, 21}, kInvariance, 300, 3);
  add({2, 32, 6, 16}, kInvariance, 300);
  add({5, 64, 5, 72}, 0, 70);
  add({2, 128, 6, 128}, kInvariance | kLarge, 600);
  add({16, 128, 32, 128}, kLarge, 130);
  add({2, kMaxDeltaHeadSize, 4, kMaxDeltaHeadSize}, kLarge, 70);
}

void add_scan_cases(Cases& cases) {
  const auto add = [&](const Heads& heads, int traits, int longest, int offset = 0) {
    const auto make = [=] {
      Sketch b;
      const Value x = b.input("qkv", qkv_width(heads) + offset).columns(offset, qkv_width(heads));
      const int keys = heads.keys * heads.key_size;
      std::vector<float> rates(heads.values);
      for (int h = 0; h < heads.values; ++h)
        rates[h] = -16 * std::pow(0.1F, static_cast<float>(h % 6));
      b.output("y",
               b.selective_scan({.queries = x.columns(0, keys),
                                 .keys = x.columns(keys, keys),
                                 .values = x.columns(2 * keys, heads.values * heads.value_size),
                                 .steps = b.input("steps", heads.values),
                                 .groups = heads.keys,
                                 .rates = b.floats(rates),
                                 .step_biases = b.vector(heads.values, 1),
                                 .skips = b.vector(heads.values, 1)}));
      return recurrent_scenario(std::move(b).finish(), Arithmetic::Recurrence, longest);
    };
    cases.push_back({str("selective_scan_{}x{}", heads.key_size, heads.value_size), traits, make});
  };
  add({3, 19, 6, 21}, kInvariance, 150, 1);
  add({2, 100, 18, 12}, 0, 200);
  add({2, 128, 8, 64}, kLarge, 70);
  add({1, kMaxDeltaHeadSize, 2, 80}, kLarge, 70);
}

// The heads are normalized and gated, by a kernel of their own or by the delta rule's.
void add_gated_cases(Cases& cases) {
  for (const Heads& heads : {Heads{2, 19, 2, 21}, Heads{1, 128, 3, 128}, Heads{1, 32, 2, 200}}) {
    cases.push_back({str("delta_rule_gated_{}", heads.value_size), kInvariance, [heads] {
                       Sketch b;
                       const Value qkv = b.input("qkv", qkv_width(heads));
                       const Value gates = b.input("gates", 2 * heads.values);
                       const Value z = b.input("z", heads.values * heads.value_size);
                       const Value y = delta_rule(b, heads, qkv, gates);
                       b.output("y", b.activate(z, {}, b.rms_norm(y, heads.value_size)));
                       b.output("alone", b.activate(z, kSigmoid, b.rms_norm(z, heads.value_size)));
                       Scenario scenario =
                           recurrent_scenario(std::move(b).finish(), Arithmetic::Recurrence, 70);
                       scenario.depth = 3;
                       return scenario;
                     }});
  }
}

// Two layers as a hybrid model has them, so that a slot holds several states.
Program recurrent_layers() {
  constexpr Heads kHeads{2, 32, 6, 32};
  Sketch b;
  Value x = b.input("x", 64);
  for (int layer = 0; layer < 2; ++layer) {
    const Value n = b.rms_norm(x);
    const Value qkv = b.project(n, Format::BF16, qkv_width(kHeads));
    const Value z = b.project(n, Format::BF16, kHeads.values * kHeads.value_size);
    const Value gates = b.project(n, Format::F32, 2 * kHeads.values);
    const Value mixed = b.causal_conv(qkv, b.matrix(Format::F32, 4, qkv.width, 0.5F));
    const Value heads = b.rms_norm(delta_rule(b, kHeads, mixed, gates), kHeads.value_size);
    x = b.add(x, b.project(b.activate(z, {}, heads), Format::BF16, x.width));
  }
  b.output("y", x);
  return std::move(b).finish();
}

// A layer between FP8 products, in steps long enough for a GPU to keep its values in bf16.
void add_fp8_layer_cases(Cases& cases) {
  for (const bool ends_in_product : {false, true}) {
    const auto make = [=] {
      constexpr Heads kHeads{4, 128, 8, 128};
      Sketch b;
      const Value x = b.input("x", 128);
      const Value qkv = b.project(x, kFp8WithInputs, qkv_width(kHeads));
      const Value gates = b.project(x, kFp8WithInputs, 2 * kHeads.values);
      const Value z = b.project(x, kFp8WithInputs, kHeads.values * kHeads.value_size);
      // With this bias no query is square to its key, which would leave the norm only noise.
      const Value mixed = b.causal_conv({.in = qkv,
                                         .taps = b.matrix(Format::F32, 4, qkv.width, 0.5F),
                                         .bias = b.vector(qkv.width, 0.2F, 0.5F)});
      const Value y =
          b.activate(z, {}, b.rms_norm(delta_rule(b, kHeads, mixed, gates), kHeads.value_size));
      b.output("y", ends_in_product ? b.project(y, kFp8WithInputs, 128) : y);
      Scenario scenario{
          .program = std::move(b).finish(),
          .schedule = {{{9, 5}}, decodes(0, 260), {{0, 1}, {1, 258}, {2, 1}}, decodes(0, 3)},
          .arithmetic = ends_in_product ? Arithmetic::Fp8Product : Arithmetic::QuantizedProduct,
          .depth = ends_in_product ? 2.0F : 4.0F,
          .edit_input = [](const InputRow& row) { round_to_fp8(row.values); }};
      for (int i = 0; i < 9; ++i) scenario.schedule[0].push_back({i, 24 + i % 3 * 20});
      return scenario;
    };
    cases.push_back(
        {ends_in_product ? "recurrent_between_fp8" : "recurrent_after_fp8", kLarge, make});
  }
}

}  // namespace

void add_recurrent_cases(Cases& cases) {
  add_conv_cases(cases);
  add_delta_rule_cases(cases);
  add_scan_cases(cases);
  add_gated_cases(cases);
  add_fp8_layer_cases(cases);
  cases.push_back({"recurrent_layers", kInvariance, [] {
                     Scenario scenario =
                         recurrent_scenario(recurrent_layers(), Arithmetic::FloatProduct, 100);
                     scenario.depth = 8;
                     return scenario;
                   }});
}

}  // namespace lanner::suite
