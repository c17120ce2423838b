#include "offload/offloaded_program.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "offload/split_executor.h"
#include "program/printer.h"

namespace lanner {
namespace {

// Where the CPU sets the pace of a step, more rows than this would take GPU memory for no gain.
constexpr int kMostStepRows = 1024;

SizedProgram size_part(const Part& part, const Device& device, Limits limits) {
  if (part.program.states.empty()) limits.state_slots = 0;
  return device.size(part.program, limits);
}

}  // namespace

OffloadedProgram::OffloadedProgram(const Program& whole, const Offload& offload, Device& gpu,
                                   Device& cpu)
    : offload_(offload),
      gpu_(gpu),
      cpu_(cpu),
      split_(split_program(whole, offload)),
      buffers_(whole.buffers),
      groups_(whole.groups.size()),
      has_states_(!whole.states.empty()) {
  split_.middle.program = fuse(std::move(split_.middle.program), gpu.info().fusions);
  if (split_.tail) split_.tail->program = fuse(std::move(split_.tail->program), cpu.info().fusions);
}

int OffloadedProgram::page_tokens() const {
  return std::lcm(gpu_.info().page_tokens, cpu_.info().page_tokens);
}

DeviceInfo OffloadedProgram::info() const {
  DeviceInfo info = gpu_.info();
  info.description += "; with " + cpu_.info().description;
  info.page_tokens = page_tokens();
  info.step_rows =
      offload_.streamed_rows > 0 ? offload_.streamed_rows : std::min(info.step_rows, kMostStepRows);
  return info;
}

Footprint OffloadedProgram::part_footprint(const Part& part, const Device& device,
                                           const Limits& limits) const {
  Footprint footprint = size_part(part, device, limits).footprint;
  const int pages_in_page = page_tokens() / device.info().page_tokens;
  std::vector<int64_t> page_bytes(groups_);
  for (size_t group = 0; group < part.groups.size(); ++group) {
    page_bytes[part.groups[group]] = footprint.page_bytes[group] * pages_in_page;
  }
  footprint.page_bytes = std::move(page_bytes);
  return footprint;
}

Footprint OffloadedProgram::gpu_footprint(const Limits& limits) const {
  Footprint footprint = part_footprint(split_.middle, gpu_, limits);
  // Steps need state slots even if the CPU has all the states.
  if (has_states_) footprint.state_bytes = std::max<int64_t>(footprint.state_bytes, 1);
  return footprint;
}

// The CPU's parts run one at a time, so they all share one scratch.
Footprint OffloadedProgram::cpu_footprint(const Limits& limits) const {
  Footprint total{.page_bytes = std::vector<int64_t>(groups_)};
  if (split_.tail) total = part_footprint(*split_.tail, cpu_, limits);
  for (const auto& experts : split_.experts) total.add(experts->size(cpu_, limits).footprint);
  if (split_.lookups) {
    total.scratch.make_room_for(size_part(*split_.lookups, cpu_, limits).footprint.scratch);
  }
  return total;
}

std::vector<const Program*> OffloadedProgram::cpu_programs() const {
  std::vector<const Program*> programs;
  for (const auto& experts : split_.experts) programs.push_back(&experts->program());
  if (split_.tail) programs.push_back(&split_.tail->program);
  return programs;
}

std::unique_ptr<Executor> OffloadedProgram::load(const Limits& limits, std::span<const int> pages,
                                                 ModelMemory& memory,
                                                 ScratchSpace& gpu_scratch) const {
  ScratchSpace& cpu_scratch = memory.add_scratch(cpu_, cpu_footprint(limits).scratch);
  const auto load_part = [&](const Part& part, Device& device, ScratchSpace& scratch) {
    const int pages_in_page = page_tokens() / device.info().page_tokens;
    std::vector<int> own_pages;
    for (const int group : part.groups) own_pages.push_back(pages[group] * pages_in_page);
    return Stage(part, pages_in_page,
                 memory.load(device, size_part(part, device, limits), own_pages, scratch));
  };
  LoadedSplit loaded;
  // First, since a GPU that streams them pins their memory and times them.
  for (const auto& experts : split_.experts) {
    loaded.experts.push_back(memory.load(cpu_, experts->size(cpu_, limits), {}, cpu_scratch));
    experts->run_on(*loaded.experts.back(), memory.last_weights());
  }
  if (split_.lookups) loaded.stages.push_back(load_part(*split_.lookups, cpu_, cpu_scratch));
  loaded.gpu_stage = loaded.stages.size();
  loaded.stages.push_back(load_part(split_.middle, gpu_, gpu_scratch));
  if (split_.tail) loaded.stages.push_back(load_part(*split_.tail, cpu_, cpu_scratch));
  return make_split_executor(std::move(loaded), buffers_, limits);
}

std::string OffloadedProgram::print() const {
  const auto print_part = [](const Part& part, const Device& device) {
    return str("on {}:\n{}", device.info().name, print_program(part.program));
  };
  return (split_.lookups ? print_part(*split_.lookups, cpu_) + '\n' : "") +
         print_part(split_.middle, gpu_) +
         (split_.tail ? '\n' + print_part(*split_.tail, cpu_) : "");
}

}  // namespace lanner
