#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/suite/cases.h"
#include "backends/suite/expectations.h"

// What `lanner doctor` computes: the op suite's cases on one device, against the reference.

namespace lanner {

struct CheckChoice {
  std::string only;   // a part of the names that are wanted
  bool full = false;  // or else each kernel, but not in each of its variants
};

struct PlannedCheck {
  std::string name;
  suite::Case test;
  std::optional<KvType> kv_type;  // or else the device's default
};

struct CheckGroup {
  std::string_view name;
  std::vector<PlannedCheck> checks;
};

// No group is empty.
std::vector<CheckGroup> choose_checks(const CheckChoice& choice);

struct KernelCheck {
  std::string name;
  bool skipped = false;           // the backend lacks one of its ops or formats
  double error = 0, allowed = 0;  // relative, in the worst row
  std::string faults;             // which rows were wrong, or the error that stopped it

  bool failed() const { return !faults.empty(); }
  double share_of_tolerance() const { return allowed > 0 ? error / allowed : 0; }
};

class KernelChecker {
 public:
  // The reference backend gets `threads`.
  KernelChecker(Device& device, int threads);

  // An Error of the device is a fault of this check, so that the others still run.
  KernelCheck run(const PlannedCheck& planned);

 private:
  Device& device_;
  DeviceInfo info_;
  std::unique_ptr<Device> reference_;
};

}  // namespace lanner
