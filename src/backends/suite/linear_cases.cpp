#include <algorithm>
#include <array>
#include <cmath>

#include "backends/suite/cases.h"
#include "base/error.h"
#include "program/op_description.h"
#include "quant/views.h"

namespace lanner::suite {
namespace {

// A width that is not round, but is whole blocks.
int awkward_width(Format format) {
  const int block = info(format).block_weights;
  return block == 1 ? 203 : block <= 64 ? 7 * block : 3 * block;
}

void add_format_cases(Cases& cases, std::string_view name, Encoding format) {
  const Arithmetic arithmetic = product_of(format);
  const int width = awkward_width(format.format);
  cases.push_back(simple_case(str("linear_{}", name), kInvariance, arithmetic, 1, [=](Sketch& b) {
    b.output("awkward", b.project(b.input("x", width), format, 75, true));
    b.output("round", b.project(b.input("y", 512), format, 128));
  }));
  cases.push_back(simple_case(
      str("linear_gated_{}", name), kVariant, arithmetic, 2.5,
      [=](Sketch& b) { b.output("y", b.gated(b.rms_norm(b.input("x", width)), format, 140)); }));
}

// What fusion makes, in one format of each kind.
void add_pattern_cases(Cases& cases, Format format) {
  const int width = awkward_width(format);
  const auto add = [&](std::string_view pattern, float depth, std::function<void(Sketch&)> write,
                       std::function<void(const InputRow&)> edit_input = {}) {
    cases.push_back(simple_case(str("linear_{}_{}", pattern, info(format).name), kInvariance,
                                product_of(format), depth, std::move(write),
                                std::move(edit_input)));
  };
  add("parts", 1, [=](Sketch& b) {
    const Value x = b.rms_norm(b.input("x", width));
    b.output("q", b.project(x, format, 131, true));
    b.output("k", b.project(x, format, 64));
    b.output("v", b.project(x, format, 45, true));
  });
  add("residual", 1, [=](Sketch& b) {
    const Value x = b.input("x", width + 9), residual = b.input("residual", 100);
    b.output("slices", b.add(residual.columns(1, 99), b.project(x.columns(5, width), format, 99)));
    b.output("norm",
             b.add(b.project(b.rms_norm(x.columns(0, width)), format, 100, true), residual));
  });
  add("activations", 2.5, [=](Sketch& b) {
    const Value x = b.input("x", width), up = b.input("up", 400);
    b.output("gelu", b.activate(b.project(x, format, 130, true), kGelu));
    b.output("softcap", b.activate(b.project(b.norm(x, kGainless), format, 70),
                                   {Activation::Kind::Softcap, 2}));
    b.output("sigmoid", b.activate(b.project(x, format, 1), kSigmoid));
    b.output("up", b.activate(b.project(x, format, 129), {Activation::Kind::GeluErf},
                              up.columns(129, 129)));
    const Value gate = b.project(x, format, 135, true);
    b.output("clamped", b.activate(gate, kClampedSwiglu, b.project(x, format, 135, true)));
  });
  const auto plain_and_normed = [=](Sketch& b) {
    const Value x = b.input("x", width);
    b.output("plain", b.project(x, format, 96));
    b.output("norm", b.project(b.rms_norm(x), format, 96));
  };
  add("outliers", 1, plain_and_normed, plant_outliers);
}

void add_large_cases(Cases& cases) {
  const auto add = [&](Encoding format, int inputs, int outputs, int traits = 0) {
    cases.push_back(
        simple_case(str("linear_large_{}_{}x{}", format.name(), outputs, inputs), kLarge | traits,
                    product_of(format), 1, [=](Sketch& b) {
                      b.output("y", b.project(b.rms_norm(b.input("x", inputs)), format, outputs));
                    }));
  };
  add(Format::BF16, 2048, 1040);
  add(Format::Q8_0, 2048, 1024);
  add(Format::Q4_0, 2080, 1001);
  add(Format::Q4_K, 2048, 1152);
  add(Format::Q6_K, 2304, 1000);
  add(Format::MXFP4, 2880, 1008);
  add(kFp8WithInputs, 2048, 1040);
  add({Format::INT4, {128, Format::F16, true}}, 2112, 1001);
  add(Format::IQ3_S, 2304, 1000);
  // Long sums, which a backend may split, and many outputs.
  add(Format::Q4_K, 14336, 80, kInvariance);
  add(Format::F16, 9000, 72, kInvariance);
  cases.push_back(
      simple_case("linear_large_head", kLarge, Arithmetic::QuantizedProduct, 1, [](Sketch& b) {
        b.output("y", b.project(b.pick_rows(b.input("x", 64)), Format::Q8_0, 50257));
      }));
  // A full batch, and so many outputs that a GPU's threads each finish several.
  cases.push_back({"linear_large_tall", kLarge, [] {
                     Sketch b;
                     const Value x = b.rms_norm(b.input("x", 128));
                     const Value residual = b.input("residual", 20011);
                     b.output("y", b.add(residual, b.project(x, Format::Q4_0, 20011)));
                     return Scenario{.program = std::move(b).finish(),
                                     .schedule = {{{0, 61}}},
                                     .arithmetic = Arithmetic::QuantizedProduct};
                   }});
  // Enough rows and outputs for the largest tiles of a deterministic GPU.
  cases.push_back({"linear_large_stream", kLarge | kInvariance, [] {
                     Sketch b;
                     const Value x = b.input("x", 256);
                     const Value wide =
                         b.project(b.rms_norm(b.project(x, Format::Q4_0, 256)), Format::Q4_0, 4096);
                     const Value stream = b.add(wide, b.project(x, Format::Q4_0, 4096));
                     b.output("y", b.project(b.rms_norm(stream), Format::Q4_0, 32));
                     return Scenario{.program = std::move(b).finish(),
                                     .schedule = {{{0, 700}}},
                                     .arithmetic = Arithmetic::QuantizedProduct,
                                     .depth = 3};
                   }});
  for (const Format format : {Format::BF16, Format::Q4_K}) {
    cases.push_back({str("linear_large_mlp_{}", info(format).name), kLarge, [format] {
                       Sketch b;
                       const Value x = b.input("x", 512);
                       const Value hidden = b.gated(b.rms_norm(x), format, 1024);
                       b.output("y", b.add(b.scale(x, 0.1F), b.project(hidden, format, 512)));
                       return Scenario{
                           .program = std::move(b).finish(),
                           .schedule = {{{0, 700}}, {{1, 128}}, decodes(0, 64), {{0, 1}}},
                           .arithmetic = product_of(format),
                           .depth = 3};
                     }});
  }
}

// Widths that a kernel for FP8 inputs takes, with each kernel that makes such inputs.
void add_fp8_cases(Cases& cases, std::string_view name, Encoding format) {
  const auto add = [&](std::string_view pattern, Arithmetic arithmetic, float depth,
                       std::function<void(Sketch&)> write,
                       std::function<void(const InputRow&)> edit_input = {}) {
    cases.push_back(simple_case(str("linear_{}_{}", pattern, name), kLarge, arithmetic, depth,
                                std::move(write), std::move(edit_input)));
  };
  // Inputs that are rounded already lose nothing more, so the usual tolerance holds.
  add(
      "rounded_outliers", Arithmetic::QuantizedProduct, 1,
      [=](Sketch& b) {
        const Value x = b.input("x", 640);
        b.output("q", b.project(x, format, 332, true));
        b.output("k", b.project(x, format, 64));
      },
      [](const InputRow& row) {
        plant_outliers(row);
        round_to_fp8(row.values);
      });
  add("mlp", Arithmetic::Fp8Product, 3, [=](Sketch& b) {
    const Value x = b.input("x", 256);
    const Value y =
        b.add(b.scale(x, 0.1F), b.project(b.gated(b.rms_norm(x), format, 384), format, 256));
    b.output("y", y);
    b.output("next", b.project(b.rms_norm(y), format, 100));
  });
  add("as_gate", Arithmetic::Fp8Product, 2, [=](Sketch& b) {
    const Value gate = b.project(b.input("x", 128), format, 384);
    b.output("y", b.project(b.activate(gate, kSigmoid, b.input("up", 384)), format, 72));
  });
  add("beside_bf16", Arithmetic::Fp8Product, 3, [=](Sketch& b) {
    const Value x = b.input("x", 128);
    b.output("after", b.project(b.gated(x, Format::BF16, 256), format, 72));
    b.output("before", b.project(b.gated(x, format, 200), Format::BF16, 72));
  });
}

struct ExpertsShape {
  Encoding format;
  int width, hidden, experts, count;
  bool bias = false;
};

// Router logits are an input, since rounding them could change which experts are chosen.
Case experts_case(std::string name, int traits, ExpertsShape shape,
                  std::function<void(Sketch&, ExpertsSpec&)> edit_spec = {},
                  std::function<void(const InputRow&)> edit_input = {}) {
  const auto write = [=](Sketch& b) {
    const Value x = b.input("x", shape.width), logits = b.input("router", shape.experts);
    ExpertsSpec spec = b.experts_spec(shape.format, shape.width, shape.hidden, shape.experts,
                                      shape.count, shape.bias);
    if (edit_spec) edit_spec(b, spec);
    b.output("y", b.experts(x, logits, spec));
  };
  return simple_case(std::move(name), traits, product_of(shape.format), 3, write,
                     std::move(edit_input));
}

// The same case on a rank that holds only some of the experts.
Case holding(Case whole, int first, int held) {
  whole.make = [=, make = whole.make] {
    Scenario scenario = make();
    for (Op& op : scenario.program.ops) {
      if (auto* route = std::get_if<Route>(&op)) {
        route->first_held = first;
        route->held = held;
      } else if (auto* experts = std::get_if<Experts>(&op)) {
        for (const WeightUse& use : describe_op(op).weights) {
          Weight& stack = scenario.program.weights[use.id];
          const int64_t rows = stack.rows / experts->experts;
          stack = slice_rows(stack, first * rows, held * rows);
        }
        experts->experts = held;
      }
    }
    return scenario;
  };
  return whole;
}

// Many rows choose none of those held, and must come out as zeros.
// Scores that are their own weights, groups, no gate, and a shared expert that has no logit.
void add_ranking_cases(Cases& cases) {
  const auto as_scores = [](const InputRow& row) {
    if (row.input != 1) return;
    for (float& score : row.values) score = row.random.uniform(0.05F, 1);
  };
  for (const int groups : {1, 4}) {
    const auto edit = [groups](Sketch& b, ExpertsSpec& spec) {
      spec.renormalize = groups == 4;
      spec.ranking = {false, b.vector(160, 0.3F), groups, (groups + 1) / 2, 2};
    };
    cases.push_back(experts_case(str("experts_ranked_in_{}", groups), kInvariance,
                                 {Format::Q8_0, 64, 64, 160, 5}, edit, as_scores));
  }
  cases.push_back(experts_case("experts_ranked_by_best", 0, {Format::BF16, 64, 64, 24, 4},
                               [](Sketch&, ExpertsSpec& spec) {
                                 spec.renormalize = false;
                                 spec.ranking = {.groups = 8, .kept_groups = 3};
                               }));
  cases.push_back(experts_case("experts_ungated", kInvariance, {Format::Q4_0, 128, 96, 6, 2, true},
                               [](Sketch&, ExpertsSpec& spec) {
                                 spec.up.reset();
                                 spec.activation = {Activation::Kind::ReluSquared};
                               }));
  cases.push_back(experts_case("experts_ungated_erf", kVariant, {Format::BF16, 64, 40, 3, 2},
                               [](Sketch&, ExpertsSpec& spec) {
                                 spec.up.reset();
                                 spec.activation = {Activation::Kind::GeluErf};
                               }));
  cases.push_back(
      simple_case("mlp_ungated", kInvariance, Arithmetic::FloatProduct, 3, [](Sketch& b) {
        const Value hidden =
            b.activate(b.project(b.input("x", 96), Format::BF16, 150, true), kGelu);
        b.output("y", b.project(hidden, Format::BF16, 40));
      }));
  cases.push_back(simple_case(
      "experts_plain_shared", kInvariance, Arithmetic::QuantizedProduct, 4, [](Sketch& b) {
        const Value x = b.input("x", 96), logits = b.input("router", 8);
        const Value shared = b.add(x, b.project(b.gated(x, Format::Q8_0, 64), Format::Q8_0, 96));
        const ExpertsSpec spec = b.experts_spec(Format::Q4_0, 96, 64, 8, 3, false);
        b.output("y", b.add(shared, b.experts(x, logits, spec)));
      }));
}

void add_held_cases(Cases& cases) {
  cases.push_back(holding(
      experts_case("experts_held_first", kInvariance, {Format::MXFP4, 160, 96, 32, 4, true}), 0,
      11));
  cases.push_back(
      holding(experts_case("experts_held_middle", kInvariance, {Format::BF16, 64, 72, 24, 8, true},
                           [](Sketch& b, ExpertsSpec& spec) {
                             spec.renormalize = false;
                             spec.expert_scales = b.vector(24, 0.3F, 1);
                           }),
              7, 9));
  cases.push_back(
      holding(experts_case("experts_held_last", 0, {Format::Q4_K, 256, 256, 6, 2}), 5, 1));
}

}  // namespace

void add_linear_cases(Cases& cases) {
  for (const auto& [name, encoding] : every_encoding()) add_format_cases(cases, name, encoding);
  for (const Format format : {Format::BF16, Format::Q8_0, Format::Q4_K}) {
    add_pattern_cases(cases, format);
  }
  for (const auto& [name, encoding] : every_encoding()) {
    if (encoding.scaling.fp8_inputs) add_fp8_cases(cases, name, encoding);
  }
  const auto add_mix = [&](std::string name, float depth, std::function<void(Sketch&)> write) {
    cases.push_back(simple_case(std::move(name), kInvariance, Arithmetic::QuantizedProduct, depth,
                                std::move(write)));
  };
  for (const auto& mix : {std::array{Format::Q4_K, Format::Q4_K, Format::Q6_K},
                          std::array{Format::Q5_0, Format::F32, Format::Q5_K},
                          std::array{Format::F16, Format::Q8_0, Format::BF16},
                          std::array{Format::IQ1_M, Format::IQ3_S, Format::Q4_K},
                          std::array{Format::BF16, Format::IQ2_XS, Format::IQ4_XS}}) {
    add_mix(str("linear_mixed_{}_{}_{}", info(mix[0]).name, info(mix[1]).name, info(mix[2]).name),
            1, [mix](Sketch& b) {
              const Value x = b.rms_norm(b.input("x", 512));
              for (int i = 0; i < 3; ++i)
                b.output(str("part {}", i), b.project(x, mix[i], 96 - 16 * i));
            });
  }
  add_mix("linear_mixed_gate_and_up", 2.5, [](Sketch& b) {
    const Value x = b.rms_norm(b.input("x", 256));
    const Value gate = b.project(x, Format::Q4_K, 160);
    b.output("y", b.activate(gate, {}, b.project(x, Format::Q5_1, 160)));
  });
  // A lone sum may come out near 0, with any relative error, so a bias keeps it away.
  add_mix("linear_tiny", 1, [](Sketch& b) {
    const Value x = b.input("x", 32);
    b.output("one", b.linear(x, {b.matrix(Format::Q8_0, 1, 32, 0.2F), b.vector(1, 0, 8)}));
    b.output("narrow", b.project(x.columns(1, 5), Format::F32, 40));
  });
  add_large_cases(cases);
}

void add_experts_cases(Cases& cases) {
  add_held_cases(cases);
  add_ranking_cases(cases);
  for (const auto& [experts, count] : {std::pair{256, 8}, {6, 2}, {64, 17}}) {
    cases.push_back(simple_case(str("experts_{}_of_{}_and_shared", count, experts), kInvariance,
                                Arithmetic::QuantizedProduct, 4, [experts, count](Sketch& b) {
                                  const Value y = with_shared_expert(
                                      b, b.input("x", 96), b.input("scores", experts + 1), count);
                                  b.output("y", y);
                                  b.output("next", b.project(b.rms_norm(y), Format::Q8_0, 40));
                                }));
  }
  for (const auto& [name, encoding] : every_encoding()) {
    const int block = info(encoding.format).block_weights;
    const int width = block == 1 ? 75 : block <= 64 ? 3 * block : 256;
    const int hidden = block == 1 ? 139 : block <= 64 ? 5 * block : 256;
    cases.push_back(experts_case("experts_" + name, kVariant, {encoding, width, hidden, 5, 2}));
    if (encoding.scaling.fp8_inputs) {
      cases.push_back(
          experts_case("experts_round_" + name, kLarge, {encoding, 256, 128, 5, 2, true}));
    }
  }
  cases.push_back(
      experts_case("experts_4_of_32", kInvariance, {Format::MXFP4, 160, 96, 32, 4, true},
                   [](Sketch&, ExpertsSpec& spec) { spec.activation = kClampedSwiglu; }));
  cases.push_back(
      experts_case("experts_8_of_128", kInvariance | kLarge, {Format::Q4_K, 256, 256, 128, 8}));
  cases.push_back(experts_case("experts_scaled", kInvariance, {Format::BF16, 64, 72, 128, 8, true},
                               [](Sketch& b, ExpertsSpec& spec) {
                                 spec.activation = kGelu;
                                 spec.expert_scales = b.vector(128, 0.3F, 1);
                               }));
  cases.push_back(experts_case("experts_not_renormalized", 0, {Format::Q8_0, 64, 128, 60, 4},
                               [](Sketch&, ExpertsSpec& spec) { spec.renormalize = false; }));
  cases.push_back(experts_case("experts_mixed_formats", 0, {Format::Q4_0, 256, 96, 6, 1},
                               [](Sketch& b, ExpertsSpec& spec) {
                                 spec.gate = b.projection(Format::Q4_K, 96, 256, false, 6);
                                 spec.up = b.projection(Format::Q4_K, 96, 256, false, 6);
                               }));
  cases.push_back(experts_case("experts_all_chosen", 0, {Format::F16, 64, 128, 3, 3}));
  // Ties go to the lower index, so the first experts get nearly every row and the last get none.
  cases.push_back(experts_case("experts_tied_routes", kInvariance, {Format::Q4_0, 64, 128, 40, 4},
                               {}, [](const InputRow& row) {
                                 if (row.input != 1) return;
                                 for (float& logit : row.values) logit = logit > 2 ? 101 : 100;
                               }));
  cases.push_back(experts_case("experts_large", kLarge, {Format::MXFP4, 1056, 352, 4, 2, true}));
  cases.push_back(simple_case(
      "experts_norm_and_residual", kInvariance, Arithmetic::QuantizedProduct, 3, [](Sketch& b) {
        const Value x = b.input("x", 140), logits = b.input("router", 20).columns(3, 12);
        const ExpertsSpec spec = b.experts_spec(Format::Q8_0, 128, 128, 12, 3, false);
        const Value residual = b.scale(x, 0.2F).columns(1, 128);
        b.output("all", b.add(residual, b.experts(b.rms_norm(x.columns(7, 128)), logits, spec)));
        b.output("picked", b.experts(b.pick_rows(x).columns(4, 128), b.pick_rows(logits), spec));
      }));
}

}  // namespace lanner::suite
