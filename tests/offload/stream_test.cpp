// Experts that are streamed from the CPU's copy, against the same GPU holding them itself.

#include <gtest/gtest.h>

#include <algorithm>

#include "backends/suite/compare.h"
#include "base/os/process.h"
#include "engine/load/devices.h"
#include "offload/offloaded_program.h"

namespace lanner::suite {
namespace {

constexpr int kVocabulary = 200, kExperts = 19;  // in pieces of three, and a last one of one

// Both layers route by a table, so that no rounding changes a choice. The first has gates, biases
// and sizes that need padding wherever the format allows them. The second runs on picked rows.
Scenario two_layers(const Encoding& encoding, Schedule schedule) {
  const int block = std::max(info(encoding.format).block_weights, 8);
  const int width = block == 256 ? 256 : 3 * std::max(block, 24), hidden = block;
  Sketch b;
  const Value x = b.embed(b.matrix(Format::BF16, kVocabulary, width, 1));
  const Value logits = b.embed(b.matrix(Format::BF16, kVocabulary, kExperts, 1));
  b.output("gated",
           b.experts(x, logits, b.experts_spec(encoding, width, hidden, kExperts, 4, true)));
  ExpertsSpec plain = b.experts_spec(encoding, width, hidden, kExperts, 4, false);
  plain.up.reset();
  plain.activation = {Activation::Kind::ReluSquared};
  const Value picked = b.pick_rows(x);
  b.output("plain", b.experts(picked, b.pick_rows(logits), plain));
  return {
      .program = std::move(b).finish(), .schedule = std::move(schedule), .vocabulary = kVocabulary};
}

class StreamedExperts : public testing::TestWithParam<std::tuple<std::string, NamedEncoding>> {
 protected:
  // An emulated device is slow, so it counts only where its driver is named: see test_offload.py.
  void SetUp() override {
    const auto& [device, named] = GetParam();
    const bool emulated = device == "vulkan" && has_environment_variable("VK_DRIVER_FILES");
    if (!emulated && std::ranges::count(list_devices(), device + ":0") == 0) {
      GTEST_SKIP() << "no GPU";
    }
    set_environment_variable("LANNER_STREAM_ROWS", "20");
    gpu_ = open_device(device, {.threads = 2});
  }
  void TearDown() override { set_environment_variable("LANNER_STREAM_ROWS", ""); }

  Trace run(const Offload& offload, const Scenario& scenario) {
    const OffloadedProgram split(scenario.program, offload, *gpu_, *cpu_);
    const auto load = [&](const Limits& limits, std::span<const int> pages, ModelMemory& memory) {
      return split.load(limits, pages, memory,
                        memory.add_scratch(*gpu_, split.gpu_footprint(limits).scratch));
    };
    return play(load, split.info().page_tokens, scenario.program, scenario, scenario.schedule,
                split.info().kv_type, false);
  }

  std::unique_ptr<Device> gpu_, cpu_ = open_device("cpu", {.threads = 2});
};

// A long step has the bits that the GPU gives, and a short one those that the CPU does.
TEST_P(StreamedExperts, KeepTheBitsOfTheDeviceThatRunsThem) {
  const Encoding& encoding = std::get<1>(GetParam()).encoding;
  const Scenario scenario =
      two_layers(encoding, {{{0, 110, 25}}, {{0, 3, 1}}, {{0, 24, 2}}, {{1, 19, 19}}});
  if (!gpu_->can_stream(encoding)) {
    EXPECT_EQ(encoding.format, Format::TQ1_0);
    EXPECT_TRUE(list_streaming_offloads(scenario.program, {.expert_layers = 1}, *gpu_).empty());
    return;
  }
  Trace expected = run({}, scenario);
  const Trace on_cpu = run({.expert_layers = 2}, scenario);
  for (auto& [name, rows] : expected.values) {
    for (auto& [place, row] : rows) {
      const bool is_long = row.step == 0 || (row.step == 2 && name == "gated");
      if (!is_long) row = on_cpu.values.at(name).at(place);
    }
  }
  EXPECT_EQ(compare_bits(run({.expert_layers = 2, .streamed_rows = 128}, scenario), expected), "");
}

INSTANTIATE_TEST_SUITE_P(, StreamedExperts,
                         testing::Combine(testing::Values("cuda", "vulkan"),
                                          testing::ValuesIn(every_encoding())),
                         [](const auto& test) {
                           return std::get<0>(test.param) + "_" + std::get<1>(test.param).name;
                         });

}  // namespace
}  // namespace lanner::suite
