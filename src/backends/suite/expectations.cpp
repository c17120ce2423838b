#include "backends/suite/expectations.h"

#include <algorithm>

#include "program/op_description.h"

namespace lanner::suite {

Tolerances tolerances_of(const DeviceInfo& device) {
  if (device.name.starts_with("cuda")) {
    return device.description.ends_with("int8 products") ? kCudaInt8 : kCuda;
  }
  return device.name.starts_with("vulkan") ? kVulkan : kCpu;
}

bool can_run(const DeviceInfo& device, const Program& program) {
  const auto lacks_format = [&](const Weight& weight) {
    return std::ranges::count(device.missing_formats, weight.format) > 0;
  };
  const auto lacks_op = [&](const Op& op) {
    return std::ranges::count(device.missing_ops, describe_op(op).name) > 0;
  };
  return std::ranges::none_of(program.weights, lacks_format) &&
         std::ranges::none_of(program.ops, lacks_op);
}

Trace expected_of(Device& reference, const Scenario& scenario, KvType kv_type) {
  if (kv_type != KvType::FP8) kv_type = KvType::F32;
  // Where logits are rounded, they tell which other tokens are as good.
  return play(reference, scenario.program, scenario, scenario.schedule, kv_type,
              scenario.return_logits || scenario.arithmetic != Arithmetic::Float32);
}

}  // namespace lanner::suite
