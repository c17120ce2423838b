#include "measure/kernel_checks.h"

#include "backends/reference/reference_backend.h"
#include "backends/suite/compare.h"
#include "base/error.h"
#include "engine/options.h"

namespace lanner {

std::vector<CheckGroup> choose_checks(const CheckChoice& choice) {
  std::vector<CheckGroup> groups;
  for (const auto& [name, add_cases] : suite::kCaseGroups) {
    suite::Cases cases;
    add_cases(cases);
    CheckGroup group{name};
    const auto offer = [&](PlannedCheck check) {
      if (check.name.find(choice.only) != std::string::npos) group.checks.push_back(check);
    };
    for (const suite::Case& test : cases) {
      if (!choice.full && (test.traits & (suite::kLarge | suite::kVariant))) continue;
      if (!choice.full || !(test.traits & suite::kEveryKvType)) {
        offer({test.name, test});
        continue;
      }
      for (size_t type = 0; type < kKvTypeNames.size(); ++type) {
        offer({str("{}_kv_{}", test.name, kKvTypeNames[type]), test, static_cast<KvType>(type)});
      }
    }
    if (!group.checks.empty()) groups.push_back(std::move(group));
  }
  return groups;
}

KernelChecker::KernelChecker(Device& device, int threads)
    : device_(device),
      info_(device.info()),
      reference_(make_reference_device({.threads = threads})) {}

KernelCheck KernelChecker::run(const PlannedCheck& planned) {
  const suite::Scenario scenario = planned.test.make();
  if (!suite::can_run(info_, scenario.program)) return {.name = planned.name, .skipped = true};
  const KvType kv_type = planned.kv_type.value_or(info_.kv_type);
  const suite::Trace expected = suite::expected_of(*reference_, scenario, kv_type);
  KernelCheck check{
      .name = planned.name,
      .allowed = scenario.depth * suite::tolerances_of(info_).of(scenario.arithmetic, kv_type)};
  try {
    const suite::Trace got = suite::play(device_, fuse(scenario.program, info_.fusions), scenario,
                                         scenario.schedule, kv_type, scenario.return_logits);
    suite::Comparison comparison = suite::compare(got, expected, check.allowed);
    check.error = comparison.worst;
    check.faults = std::move(comparison.faults);
  } catch (const Error& error) {
    check.faults = str("  {}\n", error.what());
  }
  return check;
}

}  // namespace lanner
