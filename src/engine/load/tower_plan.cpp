#include "engine/load/tower_plan.h"

#include <utility>

#include "base/log.h"
#include "base/option_name.h"
#include "base/progress.h"
#include "base/sizes.h"
#include "engine/load/devices.h"
#include "engine/load/model_plan.h"
#include "engine/load/model_text.h"
#include "models/vision/tower.h"

namespace lanner {
namespace {

// A host executor has two results, and the encoder joins them in a third.
constexpr int kCopiesOfRows = 3;

TowerPlan size_tower(const Tower& tower, const Device& device) {
  const DeviceInfo info = device.info();
  const int patches = tower.most_patches();
  TowerPlan plan{.program = fuse(tower.program, info.fusions),
                 .limits = {.rows = patches,
                            .sequences = 1,
                            .outputs = tower.most_rows,
                            .context = patches,
                            .kv_type = info.kv_type},
                 .device_name = info.name};
  plan.pages.assign(plan.program.groups.size(), ceil_div(patches, info.page_tokens));
  const Footprint footprint = device.size(plan.program, plan.limits).footprint;
  plan.weight_bytes = footprint.weight_bytes;
  plan.bytes =
      footprint.weight_bytes + footprint.scratch_bytes() + footprint.cache_bytes(plan.pages, 0);
  if (info.host_memory) {
    const int64_t floats = int64_t{kCopiesOfRows} * tower.most_rows * tower.row_floats() +
                           int64_t{patches} * plan.program.inputs[0].value.width;
    plan.bytes += floats * int64_t{sizeof(float)};
  }
  return plan;
}

TowerPlan size_tower_on_host(const Tower& tower, const std::string& name, int threads) {
  std::unique_ptr<Device> cpu = open_device(name, {.threads = threads});
  TowerPlan plan = size_tower(tower, *cpu);
  plan.cpu = std::move(cpu);
  return plan;
}

// What a split model leaves of the host, with half of that for its cache and for requests.
int64_t spare_host_bytes(const ModelPlan& plan, const EngineOptions& options, const Device& cpu) {
  int64_t bytes = cpu.free_bytes();
  if (plan.placement.offloaded) {
    const Footprint rest =
        plan_memory(plan.model, plan.placement, options, plan.draft_model()).host->footprint;
    bytes -= rest.weight_bytes + rest.scratch_bytes();
  }
  return bytes / 2;
}

}  // namespace

void place_tower(ModelPlan& plan, const EngineOptions& options) {
  if (!plan.model.tower) return;
  const Tower& tower = *plan.model.tower;
  Placement& placement = plan.placement;
  const DeviceInfo device = placement.device->info();
  plan.tower = is_gpu(device) ? size_tower(tower, *placement.device)
                              : size_tower_on_host(tower, device.name, options.threads);
  placement.tower_bytes = plan.tower->bytes;
  if (!placement.offloaded && leaves_room(plan.model, placement, options, plan.draft_model()))
    return;
  placement.tower_bytes = 0;

  if (is_gpu(device)) {
    plan.tower = size_tower_on_host(tower, "cpu", options.threads);
    if (plan.tower->bytes <= spare_host_bytes(plan, options, *plan.tower->cpu)) {
      return log_info(str("the vision tower does not fit on {}, so the CPU runs it", device.name));
    }
  }
  plan.model.why_no_tower =
      str("the vision tower takes {}, and does not fit beside the model; a lower {} or {} may make "
          "room",
          format_bytes(plan.tower->bytes), option_name("image_tokens"), option_name("context"));
  log_info("images are off: " + plan.model.why_no_tower);
  plan.tower.reset();
  plan.model.tower.reset();
}

void count_tower(ModelPlan& plan) {
  const int64_t bytes = std::exchange(plan.placement.tower_bytes, 0);
  if (bytes == 0) return;
  MemoryPlan& memory = plan.memory;
  memory.footprint.weight_bytes += plan.tower->weight_bytes;
  memory.footprint.executor_bytes += bytes - plan.tower->weight_bytes;
  memory.free_bytes += bytes;
  memory.least_free_bytes += bytes;
}

void introduce_tower(const Model& model, ModelText& text) {
  text.why_no_images = model.why_no_tower;
  if (!model.tower) return;
  std::vector<std::string> needed = model.tower->framing_tokens;
  needed.insert(needed.end(), {model.tower->placeholder, model.tower->row_token});
  for (const std::string& token : needed) {
    if (text.tokenizer.find(token)) continue;
    text.why_no_images = str("the tokenizer lacks {}, which the vision tower needs", token);
    return log_info("images are off: " + text.why_no_images);
  }
  text.tower = model.tower;
}

std::unique_ptr<Executor> load_tower(const ModelPlan& plan, ModelMemory& memory) {
  if (!plan.tower) return nullptr;
  const TowerPlan& tower = *plan.tower;
  Device& device = tower.cpu ? *tower.cpu : *plan.placement.device;
  return memory.load(device, device.size(tower.program, tower.limits), tower.pages);
}

}  // namespace lanner
