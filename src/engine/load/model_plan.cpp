#include "engine/load/model_plan.h"

#include <algorithm>
#include <utility>

#include "backends/cpu/cpu_backend.h"
#include "base/log.h"
#include "base/option_name.h"
#include "base/os/machine.h"
#include "base/os/memory.h"
#include "engine/load/devices.h"
#include "engine/load/speculation.h"
#include "engine/load/tensor_parallel.h"
#include "hub/hub.h"

namespace lanner {
namespace {

void limit_gpu_memory(Device& device, const EngineOptions& options) {
  if (options.gpu_memory_bytes == 0) return;
  const DeviceInfo info = device.info();
  if (is_gpu(info)) {
    device.budget().set_limit(std::max<int64_t>(options.gpu_memory_bytes - driver_bytes(info), 0));
  } else {
    log_warning(
        str("{} has no effect, since the device is {}", option_name("gpu_memory"), info.name));
  }
}

void fuse_for_device(Model& model, const Device& device) {
  model.program = fuse(std::move(model.program), device.info().fusions);
}

// Places the model by the first of `offloads` that fits. They take less and less of the GPU. If
// none fits, the result is false and the last one stays.
bool take_first_fit(ModelPlan& plan, const EngineOptions& options,
                    const std::vector<Offload>& offloads) {
  Placement& placement = plan.placement;
  const auto try_out = [&](const Offload& offload) {
    placement.offloaded.emplace(plan.model.program, offload, *placement.device, *placement.cpu);
  };
  const auto first_fit = std::ranges::partition_point(offloads, [&](const Offload& offload) {
    try_out(offload);
    return !leaves_room(plan.model, placement, options, plan.draft_model());
  });
  try_out(first_fit == offloads.end() ? offloads.back() : *first_fit);
  return first_fit != offloads.end();
}

// Leaves as little of the model on the CPU as will let the rest fit on the GPU, and then a little
// more if that makes room to stream it. False if not even one layer fits; the GPU is then given
// just one.
bool offload_to_fit(ModelPlan& plan, const EngineOptions& options) {
  Placement& placement = plan.placement;
  const Program& program = plan.model.program;
  placement.cpu = make_cpu_device({.threads = options.threads});
  if (!take_first_fit(plan, options, list_offloads(program))) return false;
  const Offload least = placement.offloaded->offload();
  for (const auto& offloads : list_streaming_offloads(program, least, *placement.device)) {
    if (take_first_fit(plan, options, offloads)) return true;
  }
  return take_first_fit(plan, options, {least});
}

// No head gains as much as a model loses by leaving its card. Beside a model that is split anyway
// it moves more to the CPU, or slows its prompts, and so it stays only if it was asked for.
void drop_head_unless_it_fits(ModelPlan& plan, const EngineOptions& options) {
  std::optional<Program> headless = std::exchange(plan.headless, std::nullopt);
  const Placement& placement = plan.placement;
  if (!headless || placement.ranks) return;
  const auto fits = [&](Model model) {
    fuse_for_device(model, *placement.device);
    if (!leaves_room(model, placement, options, nullptr)) return false;
    if (options.kv_memory_bytes == 0 || !options.has_auto_draft()) return true;
    try {
      plan_memory(model, placement, options, nullptr);  // a head needs some of that cache
      return true;
    } catch (const Error&) {
      return false;
    }
  };
  if (fits(plan.model)) return;
  Model alone = plan.model;
  alone.program = *headless;
  alone.head.reset();
  const bool is_split = is_gpu(placement.info()) && !fits(std::move(alone));
  if (is_split && !options.has_auto_draft()) return;
  log_info(str("the {} draft head is left out, since {} has no room for it beside the model{}",
               plan.model.head->name, placement.info().name,
               is_split ? str("; to keep it, name it with {}", option_name("draft")) : ""));
  plan.model.program = std::move(*headless);
  plan.model.head.reset();
}

void place(ModelPlan& plan, const EngineOptions& options) {
  Placement& placement = plan.placement;
  Model& model = plan.model;
  if (placement.ranks) {
    if (plan.draft) fuse_for_device(*plan.draft, *placement.device);
    model.program = fuse(std::move(model.program), {});
    placement.shards = placement.ranks->shards_of(model.program);
    return;
  }
  const DeviceInfo device = placement.device->info();
  Program unfused = model.program;
  std::optional<Model> unfused_draft = plan.draft;
  const auto fuse_both = [&] {
    fuse_for_device(model, *placement.device);
    if (plan.draft) fuse_for_device(*plan.draft, *placement.device);
  };
  fuse_both();
  if (!is_gpu(device) || model.task != Task::Generate ||
      leaves_room(model, placement, options, plan.draft_model())) {
    return;
  }
  model.program = fuse(std::move(unfused), {});
  // Where nothing fits on a GPU that was named, the memory plan cuts the context, or says why not.
  if (offload_to_fit(plan, options) || options.device != "auto") return;

  log_warning(
      str("using the CPU, since {} has no room for even one layer and its cache", device.name));
  placement.offloaded.reset();
  placement.device = std::move(placement.cpu);
  plan.draft = std::move(unfused_draft);
  fuse_both();
}

Placement open_devices(const EngineOptions& options, decltype(start_ranks) with_ranks) {
  check_options(options);
  share_heaps_if_address_space_is_limited();
  if (uses_ranks(options)) return with_ranks(options);
  return {open_device(options.device,
                      {.threads = options.threads, .deterministic = options.deterministic})};
}

}  // namespace

Placement open_devices(const EngineOptions& options) { return open_devices(options, start_ranks); }

BuildOptions build_options(const EngineOptions& options) {
  return {.mix = options.quantize,
          .threads = options.threads > 0 ? options.threads : usable_cores(),
          .context = options.context,
          .image_tokens = options.vision ? options.image_tokens : 0,
          .mmproj = options.mmproj};
}

EngineOptions with_adapters_located(EngineOptions options) {
  for (NamedAdapter& adapter : options.adapters) {
    adapter.source = locate_model(adapter.source, Fetch::Adapter).string();
  }
  return options;
}

Model read_model(const ModelFiles& files, const EngineOptions& options, bool with_adapters) {
  BuildOptions build = build_options(options);
  if (with_adapters) {
    const EngineOptions located = with_adapters_located(options);
    for (const NamedAdapter& adapter : located.adapters)
      build.adapters.emplace_back(adapter.source);
  }
  Model model = build_model(files, build);
  if (!options.vision)
    model.why_no_tower = option_name("no_vision") + " has left any vision tower out";
  return model;
}

void read_models(ModelPlan& plan, const ModelFiles& files, const EngineOptions& options) {
  plan.model = read_model(files, options, /*with_adapters=*/true);
  if (plan.model.task == Task::Generate) return read_drafter(plan, files, options);
  const bool names_draft = !options.has_auto_draft() && options.draft != kNoDraft;
  if (names_draft || options.draft_tokens > 0 || options.gpu_memory_bytes > 0) {
    fail("{} and {} are only for models that generate text", option_name("draft"),
         option_name("gpu_memory"));
  }
}

void fit_to_memory(ModelPlan& plan, const EngineOptions& options) {
  limit_gpu_memory(*plan.placement.device, options);
  drop_head_unless_it_fits(plan, options);
  place(plan, options);
  place_tower(plan, options);
  plan.memory = plan_memory(plan.model, plan.placement, options, plan.draft_model());
  count_tower(plan);
}

ModelPlan plan_model(const EngineOptions& options) {
  ModelPlan plan{open_devices(options, imagine_ranks)};
  read_models(plan, ModelFiles(locate_model(options.model)), options);
  fit_to_memory(plan, options);
  return plan;
}

}  // namespace lanner
