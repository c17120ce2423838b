#include "server/models/loader.h"

#include <algorithm>

#include "base/os/memory.h"
#include "engine/load/devices.h"

namespace lanner {
namespace {

// On the host, an engine's threads and tokenizer take some memory before it plans.
constexpr int64_t kHostBytesBeforePlanning = 48 << 20;

}  // namespace

ModelLoader::ModelLoader(const EngineOptions& options, int64_t limit_bytes, bool is_shared) {
  check_options(options);
  page_store_ = PageStore::open(options);
  if (limit_bytes == 0 && !is_shared) return;
  gauge_ = open_device(options.device, {.threads = 1});
  const DeviceInfo device = gauge_->info();
  if (limit_bytes > 0) limit_bytes_ = limit_bytes;
  if (options.gpu_memory_bytes > 0 && is_gpu(device)) {
    limit_bytes_ =
        std::clamp<int64_t>(options.gpu_memory_bytes - driver_bytes(device), 0, limit_bytes_);
  }
  first_free_bytes_ = free_bytes(0);
}

int64_t ModelLoader::free_bytes(int64_t held_bytes) const {
  if (!gauge_) return INT64_MAX;
  trim_heaps();  // or what an unloaded model's tokenizer took would still count
  const int64_t spare_bytes = gauge_->info().host_memory ? kHostBytesBeforePlanning : 0;
  return std::min(gauge_->free_bytes() - spare_bytes, limit_bytes_ - held_bytes);
}

std::unique_ptr<Device> ModelLoader::open(const EngineOptions& options) const {
  return open_device(gauge_->info().name,
                     {.threads = options.threads, .deterministic = options.deterministic});
}

ModelNeed ModelLoader::need_of(const EngineOptions& options, int64_t all_bytes) const {
  if (options.workload != Workload::Shared) return {.context = options.context};
  ModelPlan alone{{.device = open(options), .assumed_free_bytes = all_bytes}};
  read_models(alone, ModelFiles(options.model), options);
  fit_to_memory(alone, options);
  // A model that the device cannot hold whole should have all of it.
  const bool takes_all = alone.placement.offloaded || alone.memory.context_was_cut;
  return {takes_all ? all_bytes : alone.memory.least_free_bytes, alone.memory.limits.context,
          takes_all};
}

std::unique_ptr<Engine> ModelLoader::load(const EngineOptions& options, int64_t held_bytes) const {
  if (!gauge_) return std::make_unique<Engine>(options);
  std::unique_ptr<Device> device = open(options);
  device->budget().set_limit(std::max<int64_t>(limit_bytes_ - held_bytes, 0));
  EngineOptions within = options;
  within.gpu_memory_bytes = 0;
  return std::make_unique<Engine>(within, std::move(device));
}

int64_t bytes_of_plan(const MemoryPlan& plan) {
  return plan.footprint.weight_bytes + plan.footprint.scratch_bytes() + plan.kv_bytes;
}

}  // namespace lanner
