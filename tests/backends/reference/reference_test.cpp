// The oracle of the other backends, against values worked out by hand or from formulas.

#include <gtest/gtest.h>

#include <cmath>
#include <numbers>

#include "backends/reference/reference_backend.h"
#include "backends/suite/scenario.h"
#include "base/error.h"

namespace lanner::suite {
namespace {

using Floats = std::vector<float>;
using Table = std::vector<Floats>;

// Runs the rows of one input as one sequence, and gives the rows of `out`.
Table evaluate(Sketch& b, Value out, const Table& rows, int chunk_rows = 1000) {
  static const auto backend = make_reference_device({.threads = 1});
  b.output("out", out);
  const Scenario scenario{.program = std::move(b).finish(), .edit_input = [&](const InputRow& row) {
                            std::ranges::copy(rows[row.place.position], row.values.begin());
                          }};
  const Schedule schedule = split({{{0, static_cast<int>(rows.size())}}}, chunk_rows);
  const Trace trace = play(*backend, scenario.program, scenario, schedule, KvType::F32, false);
  Table table;
  for (const auto& [place, row] : trace.values.at("out")) table.push_back(row.values);
  return table;
}

void expect_near(const Table& got, const std::vector<std::vector<double>>& expected) {
  ASSERT_EQ(got.size(), expected.size());
  for (size_t r = 0; r < got.size(); ++r) {
    ASSERT_EQ(got[r].size(), expected[r].size());
    for (size_t i = 0; i < got[r].size(); ++i) {
      ASSERT_NEAR(got[r][i], expected[r][i], 1e-5) << "row " << r << ", column " << i;
    }
  }
}

TEST(Reference, Norms) {
  Sketch rms, layer;
  const NormSpec rms_spec{.epsilon = 3.5F, .gain = rms.floats(Floats{1, 2})};
  expect_near(evaluate(rms, rms.norm(rms.input("x", 4), rms_spec, 2), {{3, 4, 0, -1}}),
              {{0.75, 2, 0, -1}});
  const NormSpec layer_spec{NormSpec::Kind::Layer, 0, layer.floats(Floats{1, 2}),
                            layer.floats(Floats{10, 20})};
  expect_near(evaluate(layer, layer.norm(layer.input("x", 2), layer_spec), {{3, 9}}), {{9, 22}});
}

TEST(Reference, CausalConv) {
  const auto silu = [](double x) { return x / (1 + std::exp(-x)); };
  Sketch b;
  const Value out = b.causal_conv(b.input("x", 1), b.floats(Floats{0.25F, -1, 2}, 3));
  expect_near(evaluate(b, out, {{1}, {2}, {-1}, {0}}, 3),
              {{silu(2)}, {silu(3)}, {silu(-3.75)}, {silu(1.5)}});
}

TEST(Reference, DeltaRule) {
  // A row is q, k, v, decay and strength. Both gates come to a half.
  Sketch b;
  const Value x = b.input("x", 7);
  const Value out = b.delta_rule({.queries = x.columns(0, 2),
                                  .keys = x.columns(2, 2),
                                  .values = x.columns(4, 1),
                                  .decay = x.columns(5, 1),
                                  .strength = x.columns(6, 1),
                                  .key_heads = 1,
                                  .value_heads = 1,
                                  .rates = b.floats(Floats{-1}),
                                  .decay_biases = b.floats(Floats{-3})});
  // S is (2, 0), and then (1, 0) + (0.6, 0.8) * (2.6 - 0.6) / 2.
  expect_near(evaluate(b, out, {{5, 0, 2, 0, 4, 3, 0}, {4, 3, 3, 4, 2.6F, 3, 0}}, 1),
              {{2 / std::numbers::sqrt2}, {(1.6 * 0.8 + 0.8 * 0.6) / std::numbers::sqrt2}});
}

TEST(Reference, Activations) {
  using Kind = Activation::Kind;
  // Of x = -1 and 2, with up = 1 and -3.
  const std::pair<Activation, std::vector<double>> cases[] = {
      {{Kind::Silu}, {-0.2689414, -3 * 1.7615942}},
      {{Kind::Sigmoid}, {0.2689414, -3 * 0.8807971}},
      {{Kind::GeluTanh}, {-0.1588080, -3 * 1.9545977}},
      {{Kind::GeluErf}, {-0.1586553, -3 * 1.9544997}},
      {{Kind::Softcap, 2}, {2 * -0.4621172, -6 * 0.7615942}},
      {{Kind::ClampedSwiglu, 1.5F, 2}, {-0.1192029 * 2, 1.5 * 0.9525741 * -0.5}}};
  for (const auto& [activation, expected] : cases) {
    Sketch b;
    const Value x = b.input("x", 4);
    const Value y = b.activate(x.columns(0, 2), activation, x.columns(2, 2));
    expect_near(evaluate(b, y, {{-1, 2, 1, -3}}), {expected});
  }
}

TEST(Reference, RopeTurnsHalvesAndPassesTheRest) {
  constexpr float kPi = std::numbers::pi_v<float>;
  Sketch b;
  const Value y = b.rope(b.input("x", 5), 5, {b.floats(Floats{kPi / 2, kPi}), 0.5F});
  expect_near(evaluate(b, y, Table(3, {2, 4, 6, 8, 7})),
              {{1, 2, 3, 4, 7}, {-3, -2, 1, -4, 7}, {-1, 2, -3, 4, 7}});
}

// One head of size 1, with a query of 1: a key is its score.
TEST(Reference, AttendByHand) {
  const float ln2 = std::numbers::ln2_v<float>;
  // Query, key, value and the mask's three columns. The keys' masses are 1, 2 and 4.
  const Table rows = {
      {1, 0, 7, -INFINITY, 0, 0}, {1, ln2, 1, ln2, 0, 0}, {1, 2 * ln2, 3, 0, -INFINITY, 0}};
  using Edit = void (*)(Sketch&, Value, Attend&);
  const std::pair<Edit, std::vector<double>> cases[] = {
      {[](Sketch&, Value, Attend&) {}, {7, 9 / 3.0, 21 / 7.0}},
      {[](Sketch&, Value, Attend& op) { op.scale = 2; }, {7, 11 / 5.0, 59 / 21.0}},
      {[](Sketch&, Value, Attend& op) { op.window = 2; }, {7, 9 / 3.0, 14 / 6.0}},
      {[](Sketch&, Value, Attend& op) { op.causal = false; }, {3, 3, 3}},
      {[](Sketch& b, Value, Attend& op) { op.sinks = b.floats(Floats{0}); },
       {7 / 2.0, 9 / 4.0, 21 / 8.0}},
      {[](Sketch& b, Value, Attend& op) { op.slopes = b.floats(Floats{std::log(2.0F)}); },
       {7, 5.5 / 2.5, 14.75 / 5.25}},
      {[](Sketch&, Value x, Attend& op) { op.mask = x.columns(3, 3); }, {0, 16 / 4.0, 19 / 5.0}},
  };
  for (const auto& [edit, expected] : cases) {
    Sketch b;
    const Value x = b.input("x", 6);
    Attend op{.queries = x.columns(0, 1),
              .cache = b.write_cache(x.columns(1, 1), x.columns(2, 1), 1),
              .scale = 1};
    edit(b, x, op);
    expect_near(evaluate(b, b.attend(op), rows), {{expected[0]}, {expected[1]}, {expected[2]}});
  }
}

// Every term at once and in its order, over chunks and released pages.
TEST(Reference, AttendMatchesItsFormula) {
  constexpr int kRows = 90, kChunk = 13, kWindow = 21, kHeads = 4, kKey = 3, kValue = 2;
  constexpr int kKeys = kHeads * kKey, kValues = kKeys + 2 * kKey, kMask = kValues + 2 * kValue;
  const Floats slopes = {0.5F, 0.1F, 0.02F, 0}, sinks = {1, -1, 0, 3};
  Sketch b;
  Table x(kRows, Floats(kMask + kChunk));
  for (Floats& row : x) b.random.fill(row);

  std::vector expected(kRows, std::vector<double>(kHeads * kValue));
  for (int p = 0; p < kRows; ++p) {
    for (int h = 0; h < kHeads; ++h) {
      double total = std::exp(double{sinks[h]}), sums[kValue] = {};
      for (int key = std::max(0, p - kWindow + 1); key <= p; ++key) {
        double s = 0;
        for (int i = 0; i < kKey; ++i) s += x[p][h * kKey + i] * x[key][kKeys + h / 2 * kKey + i];
        s = 2 * std::tanh(0.75 * s / 2) + double{slopes[h]} * (key - p);
        if (key / kChunk == p / kChunk) s += x[p][kMask + key % kChunk];
        total += std::exp(s);
        for (int i = 0; i < kValue; ++i)
          sums[i] += std::exp(s) * x[key][kValues + h / 2 * kValue + i];
      }
      for (int i = 0; i < kValue; ++i) expected[p][h * kValue + i] = sums[i] / total;
    }
  }

  const Value in = b.input("x", kMask + kChunk);
  const CacheId cache =
      b.write_cache(in.columns(kKeys, 2 * kKey), in.columns(kValues, 2 * kValue), 2, kWindow);
  const Value out = b.attend({.queries = in.columns(0, kKeys),
                              .cache = cache,
                              .scale = 0.75F,
                              .softcap = 2,
                              .slopes = b.floats(slopes),
                              .sinks = b.floats(sinks),
                              .mask = in.columns(kMask, kChunk)});
  expect_near(evaluate(b, out, x, kChunk), expected);
}

// Expert e answers (e + 1) * 100 * silu(100 * x) / 10^4 + e, which for x = 1 is 2e + 1.
TEST(Reference, RoutesAndExperts) {
  const float ln2 = std::numbers::ln2_v<float>;
  const Table rows = {{1, 0, ln2, 2 * ln2}, {1, 0, 0, 0}};  // x, and masses 1, 2, 4 or a tie
  const auto check = [&](bool renormalize, const Floats& scales, double first, double second) {
    Sketch b;
    const Value x = b.input("x", 4);
    const ExpertsSpec spec{.gate = {b.floats(Floats(3, 100), 3)},
                           .up = Projection{b.floats(Floats{100, 200, 300}, 3)},
                           .down = {b.floats(Floats(3, 1e-4F), 3), b.floats(Floats{0, 1, 2}, 3)},
                           .count = 2,
                           .renormalize = renormalize,
                           .expert_scales = b.floats(scales)};
    expect_near(evaluate(b, b.experts(x.columns(0, 1), x.columns(1, 3), spec), rows),
                {{first}, {second}});
  };
  check(true, {1, 1, 1}, (4 * 5 + 2 * 3) / 6.0, (1 + 3) / 2.0);
  check(false, {1, 1, 1}, (4 * 5 + 2 * 3) / 7.0, (1 + 3) / 3.0);
  check(true, {3, 1, 0.5F}, (2 * 5 + 2 * 3) / 6.0, (3 + 3) / 2.0);
}

TEST(Reference, RefusesAFusedProgram) {
  Sketch b;
  b.output("y", b.gated(b.input("x", 4), Format::F32, 4));
  const Program fused = fuse(std::move(b).finish(), Fusions::all());
  EXPECT_THROW(make_reference_device({.threads = 1})->size(fused, {1, 1, 1, 1}), Error);
}

}  // namespace
}  // namespace lanner::suite
