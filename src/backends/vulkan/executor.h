#pragma once

#include "backends/common/page_pieces.h"
#include "backends/vulkan/kept_memory.h"
#include "backends/vulkan/kv_cache.h"
#include "backends/vulkan/state_slots.h"
#include "backends/vulkan/weights.h"

namespace lanner::vulkan {

// It has no memory until its members allocate theirs.
struct VulkanKvStore final : KvStore, PageCopier {
  VulkanKvStore(const Program& program, const Limits& limits)
      : cache(program, limits.kv_type), states(program), kept(program, limits) {}

  void copy_pages(CopyTo to, std::span<const PageCopy> copies) override;

  KvCache cache;
  StateSlots states;
  KeptMemory kept;
  Context* context = nullptr;                 // on whose device they have allocated
  std::unique_ptr<PageStager<Place>> stager;  // made by the first copy
};

struct VulkanScratch final : ScratchSpace {
  // The sampler's arenas come last.
  enum Arena : uint8_t { kBuffers, kWorkspace, kStepTables, kSampling };

  VulkanScratch(const LogicalDevice& device, const ScratchSize& size)
      : arenas(device, Where::Device, size.arenas, "working memory") {}

  Memory arenas;
};

Footprint footprint_of(const Program& program, const Limits& limits);

std::unique_ptr<Executor> make_executor(Context& context, const SizedProgram& sized,
                                        const Weights& weights, VulkanKvStore& kv,
                                        VulkanScratch& scratch);

}  // namespace lanner::vulkan
