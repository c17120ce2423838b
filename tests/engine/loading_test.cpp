// What an engine takes of its device, and what it refuses to load.

#include <gtest/gtest.h>

#include "engine/engine_parts.h"
#include "engine/load/devices.h"
#include "engine/scripted_backend.h"
#include "engine/tiny_model.h"

namespace lanner {
namespace {

EngineOptions tiny_on(const std::string& device, EngineOptions options = {}) {
  options.model = tiny_model_folder();
  options.device = device;
  options.threads = 1;
  return options;
}

TEST(Loading, AnEngineHoldsExactlyWhatItPlanned) {
  for (const char* device : {"reference", "cpu"}) {
    for (const std::string& draft : {std::string(), tiny_model_folder()}) {
      Engine engine(tiny_on(device, {.draft = draft}));
      const MemoryPlan& plan = engine.memory();
      EXPECT_EQ(engine.parts().plan.placement.device->budget().held_bytes(),
                plan.footprint.weight_bytes + plan.footprint.scratch_bytes() + plan.kv_bytes);
    }
  }
}

TEST(Loading, ADraftModelNeedsNoScratchOfItsOwn) {
  const Footprint alone =
      plan_model(tiny_on("cpu", {.draft = "ngram", .draft_tokens = 3})).memory.footprint;
  const Footprint both =
      plan_model(tiny_on("cpu", {.draft = tiny_model_folder(), .draft_tokens = 3}))
          .memory.footprint;
  EXPECT_EQ(both.weight_bytes, 2 * alone.weight_bytes);
  EXPECT_EQ(both.scratch.bytes(), alone.scratch.bytes());
}

// The first engine touches none of its cache, so the system still calls that memory free. The
// margins are wide because other processes change the free memory too.
TEST(Loading, ASecondEngineDoesNotPlanWithTheCacheOfTheFirst) {
  const EngineOptions options = tiny_on("cpu");
  const auto free_bytes = [&] { return plan_model(options).memory.free_bytes; };
  const int64_t before = free_bytes();
  auto first = std::make_unique<Engine>(tiny_on("cpu", {.kv_memory_bytes = before / 2}));
  const auto reserved = static_cast<double>(first->memory().kv_bytes);
  EXPECT_NEAR(Engine(options).memory().free_bytes, before - reserved, reserved / 2);
  first.reset();
  EXPECT_NEAR(free_bytes(), before, reserved / 2);
}

TEST(Loading, OwnersCountAgainstOneBudgetWhileTheyLive) {
  const auto device = open_device("cpu", {.threads = 1}), other = open_device("reference", {});
  const Model model = read_model(ModelFiles(tiny_model_folder()), {});
  const SizedProgram sized = device->size(model.program, {8, 1, 1, 64, KvType::F16});
  device->budget().set_limit(sized.footprint.weight_bytes * 3 / 2);
  auto weights = device->load_weights(sized);
  EXPECT_EQ(device->free_bytes(), sized.footprint.weight_bytes / 2);
  EXPECT_THROW(device->load_weights(sized), Error);
  weights.reset();
  EXPECT_EQ(device->budget().held_bytes(), 0);

  device->budget().set_limit(INT64_MAX);
  weights = device->load_weights(sized);
  const auto kv = device->make_kv_store(sized, std::vector{2, 2});
  EXPECT_THROW(device->compile(sized, *weights, *kv, *device->make_scratch({{1}})), Error);
  EXPECT_THROW(device->compile(sized, *weights, *kv, *other->make_scratch(sized.footprint.scratch)),
               Error);
}

TEST(Loading, ACardsDefaultBatchFollowsItsMemory) {
  struct Card : ScriptedBackend {
    using ScriptedBackend::ScriptedBackend;
    Footprint footprint(const Program& program, const Limits& limits) const override {
      return {.scratch = {{int64_t{limits.sequences} << 20}},
              .page_bytes = std::vector(program.groups.size(), kPageBytes)};
    }
  };
  for (const auto& [gibibytes, batch] : {std::pair{4, 256}, {12, 512}, {16, 1024}, {99, 1024}}) {
    Script script;
    script.host_memory = false, script.free_bytes = int64_t{gibibytes} << 30;
    const Engine engine({.model = tiny_model_folder(), .workload = Workload::Many},
                        std::make_unique<Card>(script));
    EXPECT_EQ(engine.memory().limits.sequences, batch);
  }
}

TEST(Loading, AModelThatSharesACardLeavesHalfOfIt) {
  Script script;
  script.host_memory = false;
  const auto plan_with = [&](int64_t free_bytes, int context) {
    script.free_bytes = free_bytes;
    return Engine({.model = tiny_model_folder(), .context = context, .workload = Workload::Shared},
                  std::make_unique<ScriptedBackend>(script))
        .memory();
  };
  const MemoryPlan first = plan_with(int64_t{1} << 40, 0);
  const MemoryPlan tight = plan_with(first.least_free_bytes, first.limits.context);
  EXPECT_EQ(tight.kv_bytes, first.least_kv_bytes);
  const MemoryPlan roomy = plan_with(8 * first.least_free_bytes, 0);
  EXPECT_GT(roomy.kv_bytes, 2 * first.least_kv_bytes);
  EXPECT_LE(roomy.kv_bytes, roomy.free_bytes / 2);
}

std::string refusal(const std::function<void(DeviceInfo&)>& change) {
  struct Lacking : ScriptedBackend {
    using ScriptedBackend::ScriptedBackend;
    DeviceInfo info() const override { return changed; }
    DeviceInfo changed = ScriptedBackend::info();
  };
  Script script;
  auto device = std::make_unique<Lacking>(script);
  change(device->changed);
  try {
    Engine({.model = tiny_model_folder(), .quantize = "q8_0"}, std::move(device));
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(Loading, WhatTheDeviceLacksIsRefusedByName) {
  EXPECT_EQ(refusal([](DeviceInfo& info) { info.missing_ops = {"delta_rule"}; }), "");
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "scripted lacks the op rope",
                      refusal([](DeviceInfo& info) { info.missing_ops = {"rope"}; }));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "scripted lacks the format q8_0",
                      refusal([](DeviceInfo& info) { info.missing_formats = {Format::Q8_0}; }));
}

}  // namespace
}  // namespace lanner
