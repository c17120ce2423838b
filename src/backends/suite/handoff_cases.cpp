#include <utility>

#include "backends/common/host_memory.h"
#include "backends/suite/cases.h"
#include "base/error.h"
#include "program/partner.h"

namespace lanner::suite {
namespace {

using Exchange = std::function<void(const Step&, int, std::span<const float>, std::span<float>)>;

class ScriptedPartner final : public Partner {
 public:
  explicit ScriptedPartner(Exchange exchange) : exchange_(std::move(exchange)) {}

  std::string name() const override { return "script"; }
  void run(const Step& step, int rows, std::span<const float> in, std::span<float> out) override {
    exchange_(step, rows, in, out);
  }

 private:
  Exchange exchange_;
};

// Holds a layer's experts in strips for a GPU to stream. Other devices ignore it.
class StripHolder final : public ExpertHost {
 public:
  StripHolder(const Program& program, const Experts& op) {
    for (const Projection& stack : {op.gate, op.up.value(), op.down}) {
      matrices_.push_back(hold(program.weights[stack.weight], op.experts));
    }
  }

  std::string name() const override { return "strips"; }
  HostMatrix matrix(int part) const override { return matrices_[part]; }
  bool runs_experts() const override { return false; }
  void run(const Step&, int, std::span<const float>, std::span<float>) override {
    fail("experts that are only streamed were handed off");
  }

 private:
  static constexpr int kLanes = 8;
  static constexpr size_t kBytes = 4 << 20;

  // Its rows and columns need no padding.
  HostMatrix hold(const Weight& weight, int experts) {
    const StripLayout layout(weight.encoding(), weight.cols);
    const int64_t row_bytes = weight.row_bytes();
    std::byte* data = memory_.data() + std::exchange(used_, used_ + weight.bytes());
    if (used_ > kBytes) fail("{} is too large to hold", weight.name);
    std::vector<std::byte> row(row_bytes);
    for (int64_t r = 0; r < weight.rows; ++r) {
      weight.read(r, row);
      rearrange_for_strips(weight.format, std::span(row).first(layout.planes.scales_at));
      std::byte* strip = data + r / kLanes * kLanes * row_bytes;
      for (int at = 0; at < row_bytes; ++at) {
        const auto [first, bytes] = layout.field_at(at);
        strip[int64_t{first} * (kLanes - 1) + r % kLanes * bytes + at] = row[at];
      }
    }
    return {{memory_.data(), kBytes}, data, kLanes, static_cast<int>(weight.rows / experts)};
  }

  HostMemory memory_{kBytes};
  size_t used_ = 0;
  std::vector<HostMatrix> matrices_;
};

Case streamed_case(Format format) {
  Case test = simple_case(
      str("streamed_experts_{}", info(format).name), 0, Arithmetic::QuantizedProduct, 3,
      [=](Sketch& b) {
        const int width = std::max(info(format).block_weights, 96);
        const Value x = b.input("x", width), logits = b.input("router", 11);
        b.output("y", b.experts(x, logits, b.experts_spec(format, width, width, 11, 3, true)));
      });
  test.make = [make = test.make] {
    Scenario scenario = make();
    Program& program = scenario.program;
    auto& op = std::get<Experts>(program.ops.back());
    op.hosted = {{program.inputs[0].value, program.inputs[1].value},
                 std::make_shared<StripHolder>(program, op)};
    return scenario;
  };
  return test;
}

std::vector<int> positions(const Step& step, Rows rows) {
  std::vector<int> all, picked;
  for (const StepSequence& sequence : step.sequences) {
    for (int i = 0; i < sequence.rows; ++i) all.push_back(sequence.position + i);
  }
  for (const StepOutput& output : step.outputs) picked.push_back(all[output.row]);
  return rows == Rows::All ? all : picked;
}

// Every input column reaches the result, as does the row's position, which shows whether the
// partner was given the right one of the two steps in flight.
Value fold(Sketch& b, std::vector<Value> values, size_t width) {
  size_t in_width = 0;
  for (const Value value : values) in_width += value.width;
  const auto exchange = [=, kind = b.rows(values[0])](const Step& step, int rows, auto in,
                                                      auto out) {
    const std::vector<int> at = positions(step, kind);
    if (rows == 0 || rows != std::ssize(at) || in.size() != rows * in_width ||
        out.size() != rows * width) {
      fail("a partner got {} rows of {}, with {} floats in and {} out", rows, at.size(), in.size(),
           out.size());
    }
    for (size_t row = 0; row < at.size(); ++row) {
      const std::span<float> y = out.subspan(row * width, width);
      std::ranges::fill(y, static_cast<float>(at[row] % 7));
      for (size_t i = 0; i < std::max(width, in_width); ++i) {
        y[i % width] += in[row * in_width + i % in_width] * static_cast<float>(1 + i % 3);
      }
    }
  };
  return b.hand_off(std::move(values), std::make_shared<ScriptedPartner>(exchange),
                    static_cast<int>(width));
}

// Nothing in the program ties the second handoff to the first, so only their order can.
void write_ordered_pair(Sketch& b) {
  const auto kept = std::make_shared<std::vector<float>>();
  const auto keep = [kept](const Step&, int, auto in, auto out) {
    kept->assign(in.begin(), in.end());
    std::ranges::fill(out, 0.0F);
  };
  const auto recall = [kept](const Step&, int, auto, auto out) {
    if (kept->size() != out.size()) fail("the partners were called out of order");
    std::ranges::copy(std::exchange(*kept, {}), out.begin());
  };
  const Value x = b.input("x", 70);
  b.hand_off({b.rms_norm(x)}, std::make_shared<ScriptedPartner>(keep), 1);
  b.output("y", b.hand_off({x.columns(0, 1)}, std::make_shared<ScriptedPartner>(recall), 70));
}

// Steps of one shape come again, since a device may replay what it recorded for them.
Schedule with_and_without_outputs() {
  Schedule schedule = {{{0, 5, 0}}, {{0, 33, 4}, {1, 2, 0}}, {{1, 1, 0}}, {{2, 130, 70}}};
  for (const int rows : {1, 1, 1, 3, 3, 1, 9, 9}) schedule.push_back(decodes(0, rows));
  schedule.push_back({{1, 1, 0}});
  return schedule;
}

}  // namespace

void add_handoff_cases(Cases& cases) {
  const auto add = [&](std::string name, float depth, std::function<void(Sketch&)> write) {
    cases.push_back({std::move(name), kInvariance, [=] {
                       Sketch b;
                       write(b);
                       return Scenario{.program = std::move(b).finish(),
                                       .schedule = with_and_without_outputs(),
                                       .depth = depth};
                     }});
  };
  add("handoff_alone", 1, [](Sketch& b) { b.output("y", fold(b, {b.input("x", 256)}, 256)); });
  add("handoff_slices", 1, [](Sketch& b) {
    const Value x = b.input("x", 131), y = b.rms_norm(b.input("y", 1024));
    const Value folded = fold(b, {x.columns(3, 45), y, x.columns(130, 1), y.columns(7, 64)}, 77);
    b.output("folded", folded);
    b.output("after", b.add(folded.columns(5, 60), x.columns(1, 60)));
  });
  add("handoff_picked", 1, [](Sketch& b) {
    const Value picked = b.pick_rows(b.input("x", 100));
    b.output("y", b.rms_norm(fold(b, {picked.columns(50, 45), b.rms_norm(picked)}, 300)));
  });
  add("handoff_chain", 3, [](Sketch& b) {
    Value x = b.input("x", 96);
    for (int layer = 0; layer < 5; ++layer) {
      if (layer == 3) x = b.pick_rows(x);
      x = b.add(x, b.rms_norm(fold(b, {fold(b, {b.rms_norm(x)}, 200), x}, 96)));
      b.output(str("layer {}", layer), x);
    }
  });
  add("handoff_order", 1, write_ordered_pair);
  for (const Format format : {Format::MXFP4, Format::Q4_K}) cases.push_back(streamed_case(format));
}

Scenario failing_handoff(const std::string& message) {
  const auto exchange = [message](const Step& step, int, auto in, auto out) {
    if (step.sequences[0].position == 3) fail("{}", message);
    std::ranges::copy(in, out.begin());
  };
  Sketch b;
  const Value x = fold(b, {b.rms_norm(b.input("x", 64))}, 64);
  const Value y = b.hand_off({x}, std::make_shared<ScriptedPartner>(exchange), 64);
  b.output("y", b.rms_norm(fold(b, {b.rms_norm(y)}, 64)));
  return {.program = std::move(b).finish(), .schedule = Schedule(6, decodes(0, 1))};
}

}  // namespace lanner::suite
