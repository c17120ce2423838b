#include <algorithm>
#include <cmath>

#include "backends/suite/cases.h"
#include "base/error.h"
#include "quant/e4m3.h"

namespace lanner::suite {

Schedule row_counts() {
  Schedule schedule;
  for (const int rows : {1, 3, 8, 9, 17, 33, 70, 300}) {
    schedule.push_back({{static_cast<int>(schedule.size()), rows, (rows + 2) / 3}});
  }
  for (const int rows : {1, 2, 1, 5, 16, 40, 5}) schedule.push_back(decodes(0, rows));
  return schedule;
}

void round_to_fp8(std::span<float> row) {
  for (size_t first = 0; first < row.size(); first += 128) {
    const std::span<float> block = row.subspan(first, 128);
    float& largest = *std::ranges::max_element(block, {}, [](float x) { return std::abs(x); });
    if (largest == 0) continue;
    const float scale = std::exp2(std::ceil(std::log2(std::abs(largest) / kLargestE4m3)));
    for (float& x : block) x = scale * e4m3_to_float(float_to_e4m3(x / scale));
    largest = std::copysign(scale * kLargestE4m3, largest);
  }
}

void plant_outliers(const InputRow& row) {
  if (row.input != 0) return;
  const int kind = (row.place.sequence + row.place.position) % 5;
  if (kind == 0) {
    row.values[3] = 3e5F;
    row.values.back() = -9e4F;
  }
  for (float& value : row.values) value *= kind == 1 ? 1e5F : kind == 2 ? 1e-3F : kind == 3 ? 0 : 1;
}

Case simple_case(std::string name, int traits, Arithmetic arithmetic, float depth,
                 std::function<void(Sketch&)> write,
                 std::function<void(const InputRow&)> edit_input) {
  return {std::move(name), traits, [=] {
            Sketch b;
            write(b);
            return Scenario{.program = std::move(b).finish(),
                            .schedule = row_counts(),
                            .arithmetic = arithmetic,
                            .depth = depth,
                            .edit_input = edit_input};
          }};
}

namespace {

void add_embed_cases(Cases& cases) {
  for (const NamedEncoding& format : every_encoding()) {
    cases.push_back({str("embed_{}", format.name), 0, [&format] {
                       const int block = info(format.encoding.format).block_weights;
                       const int width = block == 1 ? 77 : block == 32 ? 5 * block : 3 * block;
                       Sketch b;
                       const WeightId table = b.matrix(format.encoding, 101, width, 1);
                       b.output("all", b.embed(table, 2.5F));
                       b.output("picked", b.embed(table, 1, Rows::Picked));
                       return Scenario{.program = std::move(b).finish(),
                                       .schedule = row_counts(),
                                       .arithmetic = Arithmetic::Lookup,
                                       .vocabulary = 101};
                     }});
    cases.push_back({str("embed_tied_{}", format.name), kVariant, [&format] {
                       Sketch b;
                       const WeightId table = b.matrix(format.encoding, 101, 512, 0.05F);
                       b.output("embedded", b.embed(table));
                       b.output("head", b.linear(b.pick_rows(b.input("x", 512)), {table}));
                       return Scenario{.program = std::move(b).finish(),
                                       .schedule = row_counts(),
                                       .arithmetic = product_of(format.encoding),
                                       .vocabulary = 101};
                     }});
  }
  cases.push_back(simple_case("embed_positions", 0, Arithmetic::Lookup, 1, [](Sketch& b) {
    b.output("y", b.embed_positions(b.matrix(Format::F16, 310, 50, 1)));
  }));
  cases.push_back({"embed_types", kInvariance, [] {
                     Sketch b;
                     b.output("y", b.embed_types(b.matrix(Format::F32, 3, 50, 1)));
                     return Scenario{.program = std::move(b).finish(),
                                     .schedule = row_counts(),
                                     .arithmetic = Arithmetic::Lookup,
                                     .token_types = 3};
                   }});
}

void add_float_case(Cases& cases, std::string name, std::function<void(Sketch&)> write,
                    std::function<void(const InputRow&)> edit_input = {}) {
  cases.push_back(simple_case(std::move(name), kInvariance, Arithmetic::Float32, 1,
                              std::move(write), std::move(edit_input)));
}

void add_norm_cases(Cases& cases) {
  for (const int width : {37, 256, 1160, 2050}) {
    const auto norms = [width](Sketch& b) {
      const Value x = b.input("x", width);
      b.output("rms", b.rms_norm(x));
      b.output("gainless", b.norm(x, kGainless));
      b.output("layer", b.norm(x, b.layer_norm(width)));
    };
    add_float_case(cases, str("norm_{}", width), norms, plant_outliers);
    const auto sandwich = [width](Sketch& b) {
      const Value x = b.input("x", width), r = b.input("residual", width + 3).columns(3, width);
      b.output("plain", b.add(r, b.rms_norm(x)));
      b.output("scaled", b.scale(b.add(b.norm(x, kGainless), r), 0.3F));
    };
    add_float_case(cases, str("norm_residual_{}", width), sandwich, plant_outliers);
  }
  add_float_case(cases, "norm_heads", [](Sketch& b) {
    const Value x = b.input("x", 1100);
    b.output("rms_20", b.rms_norm(x.columns(5, 60), 20));
    b.output("rms_512", b.norm(x.columns(64, 1024), kGainless, 512));
    b.output("layer_64", b.norm(x.columns(1, 192), b.layer_norm(64), 64));
  });
  add_float_case(cases, "norm_16_bit_gains", [](Sketch& b) {
    const Value x = b.input("x", 96);
    for (const Format format : {Format::F16, Format::BF16}) {
      const NormSpec spec{.epsilon = 0.5F, .gain = b.vector(96, 0.3F, 1, format)};
      b.output(str("{}", info(format).name), b.norm(x, spec));
      b.output(str("{} residual", info(format).name), b.add(b.norm(x, spec), x));
    }
  });
  // A variance taken as mean(x^2) - mean(x)^2 loses these rows.
  cases.push_back(simple_case(
      "norm_far_from_zero", 0, Arithmetic::Float32, 20,
      [](Sketch& b) { b.output("y", b.norm(b.input("x", 300), b.layer_norm(300))); },
      [](const InputRow& row) { row.random.fill(row.values, 1, 200); }));
}

void add_elementwise_cases(Cases& cases) {
  using Kind = Activation::Kind;
  const std::pair<const char*, Activation> activations[] = {{"silu", {}},
                                                            {"sigmoid", kSigmoid},
                                                            {"gelu_tanh", kGelu},
                                                            {"gelu_erf", {Kind::GeluErf}},
                                                            {"softcap", {Kind::Softcap, 3}},
                                                            {"clamped_swiglu", kClampedSwiglu}};
  for (const auto& [name, activation] : activations) {
    const auto write = [activation](Sketch& b) {
      const Value x = b.input("x", 263), up = b.input("up", 300);
      if (activation.kind != Kind::ClampedSwiglu) b.output("plain", b.activate(x, activation));
      b.output("gated", b.activate(x, activation, up.columns(7, 263)));
      b.output("slices", b.activate(up.columns(0, 128), activation, up.columns(128, 128)));
    };
    // Large enough to overflow a careless exponential.
    const auto spread = [](const InputRow& row) {
      const float deviations[] = {1, 4, 100, 1e5F};
      row.random.fill(row.values, deviations[row.place.position % 4]);
    };
    add_float_case(cases, str("activate_{}", name), write, spread);
  }
  const auto combine = [](Sketch& b) {
    const Value x = b.input("x", 131), y = b.input("y", 140).columns(9, 131);
    b.output("sum", b.add(x, y));
    b.output("scaled sum", b.add(y, y, 0.7F));
    b.output("product", b.multiply(x, y, -2));
    b.output("scaled", b.scale(y, 3));
    b.output("slice", b.add(x, y).columns(30, 41));
  };
  add_float_case(cases, "combine", combine, plant_outliers);
  add_float_case(cases, "combine_one_column", [](Sketch& b) {
    const Value x = b.input("x", 131), y = b.input("y", 1028), column = b.input("column", 1);
    b.output("by a buffer", b.multiply(x, column));
    b.output("by a slice", b.multiply(y, x.columns(7, 1), -2));
    b.output("one by one", b.multiply(y.columns(5, 1), column));
    b.output("then added", b.add(x, b.multiply(b.rms_norm(x), b.activate(column, kSigmoid))));
  });
  add_float_case(cases, "pick_rows", [](Sketch& b) {
    const Value x = b.input("x", 100);
    const Value picked = b.pick_rows(x.columns(3, 45));
    b.output("picked", picked);
    b.output("after", b.rms_norm(b.add(picked, b.pick_rows(x).columns(50, 45))));
  });
}

// What is pooled depends on a step's chunks, so these have no invariance to them.
void add_pool_cases(Cases& cases) {
  for (const bool first : {false, true}) {
    cases.push_back({first ? "pool_at_first_rows" : "pool", 0, [first] {
                       Sketch b;
                       const Value x = b.input("x", 1100);
                       b.output("whole", b.pool(x));
                       b.output("after", b.rms_norm(b.pool(x.columns(3, 45))));
                       Schedule schedule = row_counts();
                       schedule.push_back({{0, 7}, {1, 30, 0}, {2, 1}, {3, 129, 2}, {4, 2}});
                       schedule.push_back({{0, 5, 0}});
                       return Scenario{.program = std::move(b).finish(),
                                       .schedule = std::move(schedule),
                                       .picks_first_rows = first};
                     }});
  }
}

void add_rope_cases(Cases& cases) {
  for (const int first_position : {0, 130000}) {
    cases.push_back({str("rope_from_{}", first_position), kInvariance, [first_position] {
                       Sketch b;
                       const Value x = b.input("x", 1024);
                       b.output("whole", b.rope(x.columns(0, 384), 128, b.rope_spec(64)));
                       b.output("partial", b.rope(x.columns(3, 75), 25, b.rope_spec(7, 1.35F)));
                       b.output("picked", b.rope(b.pick_rows(x), 512, b.rope_spec(256)));
                       return Scenario{.program = std::move(b).finish(),
                                       .schedule = row_counts(),
                                       .first_position = first_position};
                     }});
  }
}

}  // namespace

void add_row_cases(Cases& cases) {
  add_embed_cases(cases);
  add_norm_cases(cases);
  add_elementwise_cases(cases);
  add_pool_cases(cases);
  add_rope_cases(cases);
}

}  // namespace lanner::suite
