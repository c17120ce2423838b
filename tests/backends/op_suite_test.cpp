// Every case of the op suite on every backend, against the reference. Tests are named BACKEND.CASE:
//
//   backends_test --gtest_filter='cuda.attend_*'

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/reference/reference_backend.h"
#include "backends/suite/cases.h"
#include "backends/suite/compare.h"
#include "backends/suite/expectations.h"
#include "backends/suite/toy_models.h"
#include "backends/vulkan/vulkan_backend.h"
#include "base/error.h"
#include "base/os/machine.h"
#include "base/os/process.h"
#include "program/printer.h"

namespace lanner::suite {
namespace {

struct Target {
  const char* name;
  std::unique_ptr<Device> (*make)(const DeviceOptions&);
  bool deterministic;  // and so held to the same bits in any batch
  bool (*available)() = [] { return true; };
  const char* variable = nullptr;  // set in the environment while the backend is made and used
  const char* value = nullptr;
  const char* only = "";  // the start of the names of the cases that it takes

  // A card may choose its own arithmetic.
  Tolerances tolerances(const Device& device) const {
    return make == make_reference_device ? Tolerances{} : tolerances_of(device.info());
  }
};

#ifdef LANNER_WITH_CUDA
bool has_card() { return count_cuda_devices() > 0; }
#endif
#ifdef LANNER_WITH_VULKAN
// An emulated device is slow, so it counts only where its driver is named: see test_vulkan.py.
bool has_vulkan() {
  return (std::getenv("VK_DRIVER_FILES") ? count_vulkan_devices() : count_vulkan_gpus()) > 0;
}
#endif

const Target kTargets[] = {
    {"reference", make_reference_device, true},
#ifdef __x86_64__
    {"cpu_avx512", make_cpu_device, true, [] { return __builtin_cpu_supports("avx512vnni") != 0; },
     "LANNER_CPU", "avx512"},
    {"cpu_avxvnni", make_cpu_device, true, [] { return __builtin_cpu_supports("avxvnni") != 0; },
     "LANNER_CPU", "avxvnni"},
    {"cpu_avx2", make_cpu_device, true, [] { return __builtin_cpu_supports("avx2") != 0; },
     "LANNER_CPU", "avx2"},
#elif defined(__aarch64__)
    {"cpu_neon", make_cpu_device, true, has_arm_dot_product, "LANNER_CPU", "neon"},
#endif
    {"cpu_portable", make_cpu_device, true, [] { return true; }, "LANNER_CPU", "portable"},
#ifdef LANNER_WITH_CUDA
    {"cuda", make_cuda_device, false, has_card},
    {"cuda_portable", make_cuda_device, false, has_card, "LANNER_CUDA_PORTABLE", "bf16"},
    {"cuda_int8", make_cuda_device, false, has_card, "LANNER_CUDA_PORTABLE", "int8"},
    {"cuda_halves", make_cuda_device, false, has_card, "LANNER_CUDA_HALVES", "1", "model_"},
    {"cuda_deterministic", make_cuda_device, true, has_card},
#endif
#ifdef LANNER_WITH_VULKAN
    {"vulkan", make_vulkan_device, false, has_vulkan},
    {"vulkan_plain", make_vulkan_device, false, has_vulkan, "LANNER_VULKAN_PLAIN", "1"},
    {"vulkan_deterministic", make_vulkan_device, true, has_vulkan},
#endif
};

constexpr std::pair<const char*, KvType> kKvTypes[] = {{"f32", KvType::F32},
                                                       {"f16", KvType::F16},
                                                       {"bf16", KvType::BF16},
                                                       {"q8", KvType::Q8},
                                                       {"fp8", KvType::FP8}};

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

// A case and the reference's answer, made once for all backends.
struct Solved {
  Scenario scenario;
  Trace expected;
};

// The other types of cache share one answer.
const Solved& solve(const Case& test, KvType kv_type = KvType::F32) {
  if (kv_type != KvType::FP8) kv_type = KvType::F32;
  const std::pair key(test.name, kv_type);
  static const auto reference = make_reference_device({.threads = 2});
  static std::map<std::pair<std::string, KvType>, Solved> solved;
  if (!solved.contains(key)) {
    Scenario scenario = test.make();
    Trace expected = expected_of(*reference, scenario, kv_type);
    solved.emplace(key, Solved{std::move(scenario), std::move(expected)});
  }
  return solved.at(key);
}

Device& device_of(const Target& target, int threads) {
  // Never destroyed, since a device's runtime may shut down before static objects do.
  static auto& devices = *new std::map<std::pair<const Target*, int>, std::unique_ptr<Device>>;
  auto& device = devices[{&target, threads}];
  if (!device) device = target.make({.threads = threads, .deterministic = target.deterministic});
  return *device;
}

class TargetTest : public testing::Test {
 public:
  explicit TargetTest(const Target& target) : target_(target) {}

 protected:
  void SetUp() override {
    if (target_.variable) set_environment_variable(target_.variable, target_.value);
  }
  void TearDown() override {
    if (target_.variable) set_environment_variable(target_.variable, "");
  }

  const Target& target_;
};

class OpTest : public TargetTest {
 public:
  OpTest(const Target& target, const Case& test, std::optional<KvType> kv_type)
      : TargetTest(target), case_(test), kv_type_(kv_type) {}

 private:
  void TestBody() override {
    Device& device = device_of(target_, 2);
    if (!kv_type_) kv_type_ = device.info().kv_type;
    const Scenario& scenario = solve(case_).scenario;
    if (!can_run(device.info(), scenario.program)) GTEST_SKIP();
    expect_both_forms(device, scenario);
    // A backend that has two layouts for any of these weights runs the case with each.
    const auto weight_bytes = [&](bool compact) {
      const Limits limits{1, 1, 1, 1, *kv_type_, 1, compact};
      return device.size(scenario.program, limits).footprint.weight_bytes;
    };
    if (weight_bytes(true) == weight_bytes(false)) return;
    SCOPED_TRACE("with compact weights");
    compact_weights_ = true;
    expect_both_forms(device, scenario);
  }

  void expect_both_forms(const Device& device, const Scenario& scenario) const {
    const Program fused = fuse(scenario.program, device.info().fusions);
    const Trace trace = expect_agreement("fused", fused);
    if (print_program(fused) != print_program(scenario.program)) {
      expect_agreement("unfused", scenario.program);
    }
    if (!target_.deterministic || !(case_.traits & kInvariance)) return;
    if (!kSanitized)
      expect_same_bits("each row alone", fused, split(scenario.schedule, 1), 1, trace);
    expect_same_bits("in chunks of 23", fused, split(scenario.schedule, 23), 2, trace);
    expect_same_bits("on 3 threads", fused, scenario.schedule, 3, trace);
  }

  Trace run(const Program& program, const Schedule& schedule, int threads) const {
    const Scenario& scenario = solve(case_).scenario;
    return play(device_of(target_, threads), program, scenario, schedule, *kv_type_,
                scenario.return_logits, compact_weights_);
  }

  Trace expect_agreement(const char* form, const Program& program) const {
    const auto& [scenario, expected] = solve(case_, *kv_type_);
    Trace trace = run(program, scenario.schedule, 2);
    const Tolerances tolerances = target_.tolerances(device_of(target_, 2));
    const double tolerance = scenario.depth * tolerances.of(scenario.arithmetic, *kv_type_);
    const Comparison comparison = compare(trace, expected, tolerance);
    // For --gtest_output=json, to see how near each case comes to its tolerance.
    RecordProperty(form, str("{:.3g} of {:.3g}", comparison.worst, tolerance));
    report(str("{}, it differs from the reference", form), comparison.faults, program);
    return trace;
  }

  void expect_same_bits(const char* how, const Program& program, const Schedule& schedule,
                        int threads, const Trace& batched) const {
    report(str("{}, it differs from itself", how),
           compare_bits(run(program, schedule, threads), batched), program);
  }

  static void report(const std::string& heading, const std::string& faults,
                     const Program& program) {
    if (faults.empty()) return;
    const bool show_program = !HasFailure() && program.ops.size() <= 10;
    ADD_FAILURE() << heading << ":\n" << faults << (show_program ? print_program(program) : "");
  }

  const Case& case_;
  std::optional<KvType> kv_type_;
  bool compact_weights_ = false;
};

// The partner's error reaches the caller, and the executor is then destroyed without hanging.
class FailingPartnerTest : public TargetTest {
  using TargetTest::TargetTest;

  void TestBody() override {
    const Scenario scenario = failing_handoff("the partner is gone");
    Device& device = device_of(target_, 2);
    try {
      play(device, scenario.program, scenario, scenario.schedule, device.info().kv_type, false);
      ADD_FAILURE() << "the error was lost";
    } catch (const Error& error) {
      EXPECT_STREQ(error.what(), "the partner is gone");
    }
  }
};

// A model's fused and unfused programs take turns in one scratch, and each runs twice over the same
// weights, with a new cache and executor.
class SharingTest : public TargetTest {
 public:
  SharingTest(const Target& target, const Case& test) : TargetTest(target), case_(test) {}

 private:
  void TestBody() override {
    Device& device = device_of(target_, 2);
    const DeviceInfo info = device.info();
    const Scenario& scenario = solve(case_).scenario;
    const Program programs[] = {fuse(scenario.program, info.fusions), scenario.program};
    std::unique_ptr<ScratchSpace> scratch;
    std::unique_ptr<WeightSet> weights[2];
    std::unique_ptr<KvStore> kv;
    for (const int turn : {0, 1, 0, 1}) {
      const auto load = [&](const Limits& limits, std::span<const int> pages, ModelMemory&) {
        const SizedProgram sized = device.size(programs[turn], limits);
        Footprint both = device.size(programs[1 - turn], limits).footprint;
        both.add(sized.footprint);
        if (!scratch) scratch = device.make_scratch(both.scratch);
        if (!weights[turn]) weights[turn] = device.load_weights(sized);
        kv = device.make_kv_store(sized, pages);
        return device.compile(sized, *weights[turn], *kv, *scratch);
      };
      const Trace trace = play(load, info.page_tokens, programs[turn], scenario, scenario.schedule,
                               info.kv_type, scenario.return_logits);
      const double each = target_.tolerances(device).of(scenario.arithmetic, info.kv_type);
      EXPECT_EQ(compare(trace, solve(case_).expected, scenario.depth * each).faults, "");
    }
  }

  const Case& case_;
};

class Unavailable : public testing::Test {
  void TestBody() override { GTEST_SKIP() << "this machine cannot run the backend"; }
};

void add_test(const Target& target, const std::string& name, std::function<testing::Test*()> make) {
  testing::RegisterTest(target.name, name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
                        std::move(make));
}

void add_tests(const Target& target, const Cases& cases) {
  if (!target.available()) return add_test(target, "all", [] { return new Unavailable; });
  add_test(target, "handoff_fails", [&] { return new FailingPartnerTest(target); });
  const Case& model = *std::ranges::find(cases, "model_llama_bf16", &Case::name);
  add_test(target, "model_shares_memory", [&] { return new SharingTest(target, model); });
  // The reference is its own oracle, so only its invariance is in question.
  const bool is_reference = target.make == make_reference_device;
  for (const Case& test : cases) {
    if ((kSanitized || is_reference) && (test.traits & kLarge)) continue;
    if (is_reference && !(test.traits & kInvariance)) continue;
    if (!test.name.starts_with(target.only)) continue;
    if (is_reference || !(test.traits & kEveryKvType)) {
      add_test(target, test.name, [&] { return new OpTest(target, test, std::nullopt); });
      continue;
    }
    for (const auto& [name, kv_type] : kKvTypes) {
      if (kv_type == KvType::FP8 && (test.traits & kInexactKeys)) continue;
      add_test(target, str("{}_kv_{}", test.name, name),
               [&] { return new OpTest(target, test, kv_type); });
    }
  }
}

}  // namespace
}  // namespace lanner::suite

int main(int argc, char** argv) {
  using namespace lanner::suite;
  testing::InitGoogleTest(&argc, argv);
  Cases cases;
  for (const CaseGroup& group : kCaseGroups) group.add(cases);
  add_model_cases(cases);
  for (const Target& target : kTargets) {
    // The sanitizers instrument only the portable kernels.
    if (!kSanitized || !std::string_view(target.name).starts_with("cpu_avx")) {
      add_tests(target, cases);
    }
  }
  return RUN_ALL_TESTS();
}
