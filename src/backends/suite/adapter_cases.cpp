#include <array>
#include <cmath>

#include "backends/suite/cases.h"
#include "base/error.h"

namespace lanner::suite {
namespace {

constexpr int kSuiteAdapters = 3;
using AdapterRanks = std::array<int, kSuiteAdapters>;  // 0 leaves the projection alone

// Each adapter adds about as much as the weight gives. Its values are exact in bf16.
Value adapted(Sketch& b, Value x, Encoding encoding, int outputs, const AdapterRanks& ranks,
              bool bias = false) {
  Projection projection = b.projection(encoding, outputs, x.width, bias);
  const auto matrix = [&](int rows, int cols, int terms) {
    return b.matrix(Format::BF16, rows, cols, 1 / std::sqrt(static_cast<float>(terms)));
  };
  for (int adapter = 0; adapter < kSuiteAdapters; ++adapter) {
    if (const int rank = ranks[adapter]) {
      projection.low_ranks.push_back(
          {adapter, matrix(rank, x.width, x.width), matrix(rank, outputs, rank)});
    }
  }
  return b.linear(x, projection);
}

Value adapted_gate(Sketch& b, Value x, Encoding encoding, int outputs, const AdapterRanks& of_gate,
                   const AdapterRanks& of_up, const Activation& activation = {}) {
  const Value gate = adapted(b, x, encoding, outputs, of_gate);
  return b.activate(gate, activation, adapted(b, x, encoding, outputs, of_up));
}

Case adapter_case(std::string name, int traits, Encoding encoding, float depth,
                  std::function<void(Sketch&)> write) {
  Case result = simple_case(std::move(name), traits, product_of(encoding), depth, std::move(write));
  result.make = [make = result.make] {
    Scenario scenario = make();
    scenario.adapters = kSuiteAdapters;
    // A row alone, with each other adapter and with none.
    for (int sequence = 1; sequence <= kSuiteAdapters; ++sequence) {
      scenario.schedule.push_back({{sequence, 1}});
    }
    return scenario;
  };
  return result;
}

void add_adapted_patterns(Cases& cases, Format format, int width) {
  const auto add = [&](std::string_view pattern, float depth, std::function<void(Sketch&)> write) {
    cases.push_back(adapter_case(str("adapters_{}_{}", pattern, info(format).name), kInvariance,
                                 format, depth, std::move(write)));
  };
  add("parts", 1, [=](Sketch& b) {
    const Value x = b.rms_norm(b.input("x", width));
    b.output("q", adapted(b, x, format, 131, {16, 3, 0}, true));
    b.output("k", b.project(x, format, 62));
    b.output("v", adapted(b, x, format, 45, {0, 40, 1}, true));
  });
  add("residual", 1.5, [=](Sketch& b) {
    const Value x = b.input("x", width + 9), residual = b.input("residual", 100);
    const Value sum =
        b.add(residual.columns(1, 99), adapted(b, x.columns(5, width), format, 99, {8, 0, 17}));
    b.output("sum", sum);
    b.output("next", adapted(b, b.pick_rows(sum), Format::F16, 70, {4, 4, 0}));
    b.output("normed", adapted(b, b.rms_norm(sum), Format::F16, 70, {4, 4, 0}));
  });
  add("activations", 2.5, [=](Sketch& b) {
    const Value x = b.input("x", width), up = b.input("up", 200);
    b.output("gated", adapted_gate(b, b.rms_norm(x), format, 141, {16, 0, 5}, {33, 7, 0}));
    b.output("only_up", adapted_gate(b, x, format, 64, {}, {2, 2, 2}, {Activation::Kind::GeluErf}));
    b.output("gelu", b.activate(adapted(b, x, format, 130, {4, 8, 0}, true), kGelu));
    b.output("up", b.activate(adapted(b, x, format, 129, {0, 8, 8}), {}, up.columns(3, 129)));
  });
}

}  // namespace

void add_adapter_cases(Cases& cases) {
  add_adapted_patterns(cases, Format::F16, 203);
  add_adapted_patterns(cases, Format::Q8_0, 224);
  const std::pair<const char*, Encoding> kLargeFormats[] = {
      {"q4_k", Format::Q4_K}, {"iq3_s", Format::IQ3_S}, {"fp8", kFp8WithInputs}};
  for (const auto& [name, encoding] : kLargeFormats) {
    const auto write = [format = encoding](Sketch& b) {
      const Value x = b.input("x", 256);
      const Value hidden = adapted_gate(b, b.rms_norm(x), format, 2304, {16, 64, 0}, {16, 8, 8});
      const Value sum = b.add(x, adapted(b, hidden, format, 256, {16, 0, 24}));
      // A norm lies between two adapted products, and then before a plain one.
      const Value next = b.add(sum, adapted(b, b.rms_norm(sum), format, 256, {16, 4, 0}));
      b.output("y", b.project(b.rms_norm(next), format, 128));
    };
    cases.push_back(
        adapter_case(str("adapters_large_mlp_{}", name), kLarge | kVariant, encoding, 3, write));
  }
  cases.push_back(
      adapter_case("adapters_large_sums", kLarge | kInvariance, Format::Q8_0, 1, [](Sketch& b) {
        b.output("long", adapted(b, b.input("x", 18944), Format::Q8_0, 40, {16, 2, 0}));
        b.output("head", adapted(b, b.pick_rows(b.input("y", 64)), Format::Q8_0, 40001, {8, 0, 8}));
        b.output("rank", adapted(b, b.input("z", 64), Format::Q8_0, 64, {1, 512, 0}));
      }));
}

}  // namespace lanner::suite
