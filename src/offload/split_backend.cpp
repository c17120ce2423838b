#include "offload/split_backend.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "offload/split_executor.h"
#include "program/printer.h"

namespace lanner {
namespace {

// The CPU sets the pace of a step, so longer ones would take the GPU's memory for no gain.
constexpr int kMostStepRows = 1024;

}  // namespace

DeviceInfo SplitBackend::info() const {
  DeviceInfo info = device_->info();
  info.description += "; with " + host_->info().description;
  info.page_tokens = page_tokens();
  info.step_rows = std::min(info.step_rows, kMostStepRows);
  info.fusions = {};
  return info;
}

Footprint SplitBackend::footprint(const Program& program, const Limits& limits) const {
  Footprint footprint = part_footprint(program, fused_split(program).middle, *device_, limits);
  // Steps need state slots even if the CPU has all the states.
  if (!program.states.empty()) footprint.state_bytes = std::max<int64_t>(footprint.state_bytes, 1);
  return footprint;
}

Footprint SplitBackend::host_footprint(const Program& program, const Limits& limits) const {
  const Split split = fused_split(program);
  Footprint total{.page_bytes = std::vector<int64_t>(program.groups.size())};
  if (split.tail) total = part_footprint(program, *split.tail, *host_, limits);
  int64_t shared_scratch_bytes = 0;
  for (const auto& experts : split.experts) {
    const Footprint own = experts->footprint(*host_, limits);
    total.weight_bytes += own.weight_bytes;
    shared_scratch_bytes = std::max(shared_scratch_bytes, own.scratch_bytes);
  }
  total.scratch_bytes += shared_scratch_bytes;
  return total;
}

std::unique_ptr<Executor> SplitBackend::compile(const Program& program, const Limits& limits,
                                                std::span<const int> pages) {
  return make_split_executor(program, fused_split(program), *device_, *host_, limits, page_tokens(),
                             pages);
}

std::string SplitBackend::print(const Program& program) const {
  const Split split = fused_split(program);
  const auto print_part = [](const Part& part, const Backend& backend) {
    return str("on {}:\n{}", backend.info().name, print_program(part.program));
  };
  return (split.lookups ? print_part(*split.lookups, *host_) + '\n' : "") +
         print_part(split.middle, *device_) +
         (split.tail ? '\n' + print_part(*split.tail, *host_) : "");
}

int SplitBackend::page_tokens() const {
  return std::lcm(device_->info().page_tokens, host_->info().page_tokens);
}

Split SplitBackend::fused_split(const Program& program) const {
  Split split = split_program(program, placement);
  split.middle.program = fuse(std::move(split.middle.program), device_->info().fusions);
  if (split.tail) split.tail->program = fuse(std::move(split.tail->program), host_->info().fusions);
  return split;
}

Footprint SplitBackend::part_footprint(const Program& whole, const Part& part,
                                       const Backend& backend, const Limits& limits) const {
  Footprint footprint = backend.footprint(part.program, part_limits(part, limits));
  const int pages_in_page = page_tokens() / backend.info().page_tokens;
  std::vector<int64_t> page_bytes(whole.groups.size());
  for (size_t group = 0; group < part.groups.size(); ++group) {
    page_bytes[part.groups[group]] = footprint.page_bytes[group] * pages_in_page;
  }
  footprint.page_bytes = std::move(page_bytes);
  return footprint;
}

const Backend& bare_device(const Backend& backend) {
  const auto* split = dynamic_cast<const SplitBackend*>(&backend);
  return split ? split->device() : backend;
}

Backend& bare_device(Backend& backend) {
  auto* split = dynamic_cast<SplitBackend*>(&backend);
  return split ? split->device() : backend;
}

}  // namespace lanner
