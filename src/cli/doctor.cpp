#include "base/json.h"
#include "base/os/machine.h"
#include "base/progress.h"
#include "cli/options.h"
#include "cli/output.h"
#include "engine/load/devices.h"
#include "measure/kernel_checks.h"

namespace lanner {
namespace {

constexpr size_t kFaultsShown = 5;

// What a report says before the checks, so that it is there even if one of them hangs.
struct Machine {
  DeviceInfo device;
  int64_t free_bytes;
  Ceilings ceilings;

  std::string text() const {
    std::vector<TableRow> rows = {
        {"lanner", LANNER_VERSION},
        {"host", str("{}, {} cores, {}", processor_name(), usable_cores(),
                     format_bytes(physical_memory_bytes()))},
        {"device", str("{} ({})", device.name, device.description)},
        {"free memory", format_bytes(free_bytes)},
        {"ceilings", str("{:.1f} GB/s, {:.0f} Gop/s", ceilings.bytes_per_second / 1e9,
                         ceilings.operations_per_second / 1e9)}};
    return format_table(rows, 2);
  }

  Json json() const {
    return {{"version", LANNER_VERSION},
            {"processor", processor_name()},
            {"device", device.name},
            {"description", device.description},
            {"free_bytes", free_bytes},
            {"bytes_per_second", ceilings.bytes_per_second},
            {"operations_per_second", ceilings.operations_per_second}};
  }
};

std::string outcome_of(const std::vector<KernelCheck>& checks) {
  int failed = 0, skipped = 0;
  double nearest = 0;
  for (const KernelCheck& check : checks) {
    failed += check.failed();
    skipped += check.skipped;
    if (!check.failed() && !check.skipped) nearest = std::max(nearest, check.share_of_tolerance());
  }
  const int64_t passed = std::ssize(checks) - failed - skipped;
  return str("{} passed{}{}{}", passed,
             passed > 0 ? str(", within {:.0f}% of the error allowed", 100 * nearest) : "",
             failed > 0 ? str("; {} FAILED", failed) : "",
             skipped > 0 ? str("; {} need what this backend lacks", skipped) : "");
}

Json json_of(const KernelCheck& check) {
  return {{"name", check.name},
          {"result", check.skipped    ? "skipped"
                     : check.failed() ? "failed"
                                      : "passed"},
          {"error", check.error},
          {"allowed", check.allowed},
          {"faults", check.faults}};
}

class Doctor final : public Command {
 public:
  Doctor()
      : Command("doctor", "Check a device's kernels against the reference, and print a report",
                {"lanner doctor", "lanner doctor --device vulkan --full",
                 "lanner doctor --only q4_k --json"}) {
    add({loading_option("device", options_),
         loading_option("threads", options_),
         loading_option("deterministic", options_),
         {"--only", "TEXT", "Run only the checks with this in their names", any_text(only_)},
         {"--full", "", "Add large shapes, and each op in every weight format and cache type",
          flag(full_)},
         json_flag(json_)});
  }

  void run() override {
    const CheckChoice choice{.only = only_.value_or(""), .full = full_ || only_.has_value()};
    const std::vector<CheckGroup> groups = choose_checks(choice);
    if (groups.empty()) fail<UsageError>("no check has '{}' in its name", choice.only);
    const std::unique_ptr<Device> device = open_device(
        options_.device, {.threads = options_.threads, .deterministic = options_.deterministic});
    const Machine machine{device->info(), device->free_bytes(), device->measure_ceilings()};
    if (!json_) print(machine.text() + "\n");

    KernelChecker checker(*device, options_.threads);
    Json checks = Json::array();
    std::vector<KernelCheck> failures;
    for (const CheckGroup& group : groups) {
      if (!json_) print(str("{:<13}", group.name));
      std::vector<KernelCheck> done;
      for (const PlannedCheck& planned : group.checks) {
        const KernelCheck& check = done.emplace_back(checker.run(planned));
        checks.push_back(json_of(check));
        if (check.failed()) failures.push_back(check);
      }
      if (!json_) print(outcome_of(done) + "\n");
    }
    if (json_) {
      Json report = machine.json();
      report["checks"] = checks;
      print_json(report);
    } else {
      for (size_t i = 0; i < failures.size(); ++i) {
        const KernelCheck& check = failures[i];
        print(i < kFaultsShown ? str("\n{} failed:\n{}", check.name, check.faults)
                               : str("{} failed too\n", check.name));
      }
    }
    if (!failures.empty()) {
      fail("{} of {} checks failed on {}; please put this report in a bug", failures.size(),
           checks.size(), machine.device.name);
    }
  }

 private:
  EngineOptions options_;
  std::optional<std::string> only_;
  bool full_ = false, json_ = false;
};

}  // namespace

std::unique_ptr<Command> doctor_command() { return std::make_unique<Doctor>(); }

}  // namespace lanner
