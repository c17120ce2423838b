#include "backends/vulkan/vulkan_backend.h"

#include <algorithm>
#include <cmath>

#include "backends/common/hosted_experts.h"
#include "backends/common/switches.h"
#include "backends/vulkan/costs.h"
#include "backends/vulkan/executor.h"
#include "backends/vulkan/matrix_layout.h"
#include "backends/vulkan/offload/repacking.h"
#include "base/error.h"

namespace lanner {
namespace vulkan {
namespace {

std::vector<VkPhysicalDevice> devices_or_none() {
  try {
    return physical_devices();
  } catch (const Error&) {
    return {};
  }
}

VkPhysicalDevice device_at(int index) {
  const std::vector<VkPhysicalDevice> devices = physical_devices();
  if (index >= std::ssize(devices)) {
    fail("the Vulkan drivers see {} devices, so there is no vulkan:{}", devices.size(), index);
  }
  return devices[index];
}

// Adapters add to a product's finished result, which must then be linear.
constexpr Fusions vulkan_fusions() {
  Fusions fusions = Fusions::all();
  fusions.adapted_activation = false;
  return fusions;
}

class VulkanDevice final : public Device {
 public:
  explicit VulkanDevice(const DeviceOptions& options)
      : context_(device_at(options.device_index), is_switched_on("LANNER_VULKAN_PLAIN"), options) {
    context_.device.set_layout(probe_matrix_layout(context_));
    const bool is_large = system_free_bytes() > kCosts.large_card_bytes;
    if (abilities().fragment == 16) {
      step_rows_ = is_large ? kCosts.large_card_step_rows : kCosts.step_rows;
    } else {
      const bool is_card = !abilities().integrated && !abilities().emulated;
      step_rows_ = is_large && is_card ? kCosts.large_plain_step_rows : kCosts.plain_step_rows;
    }
  }

  DeviceInfo info() const override {
    const bool on_matrices = abilities().fragment != 0 && !context_.options.deterministic;
    return {.name = str("vulkan:{}", context_.options.device_index),
            .description = str(
                "{}, subgroups of {}{}{}{}, driver {}", context_.device.properties().deviceName,
                abilities().lanes, abilities().fragment != 0 ? ", cooperative matrices" : "",
                abilities().layout ? " of a known layout" : "",
                abilities().integer_dot ? ", integer dot products" : "", context_.device.driver()),
            .host_memory = false,
            .page_tokens = kPageTokens,
            .step_rows = step_rows_,
            .kv_type = KvType::F16,
            .fusions = vulkan_fusions(),
            .speeds = on_matrices ? kCosts.matrix_speeds : kCosts.plain_speeds,
            .integrated = abilities().integrated};
  }

  int64_t system_free_bytes() const override { return context_.device.free_bytes(); }

  // The CPU and the device round differently, so with streaming a row's bits depend on its step.
  bool can_stream(const Encoding& encoding) const override {
    return !context_.options.deterministic && can_repack(encoding.format) && may_stream_experts();
  }

  Ceilings measure_ceilings() override {
    constexpr uint32_t kThreads = 256, kChains = 8;
    const uint32_t fragment = abilities().fragment, cores = abilities().cores;
    const int64_t bytes =
        std::min({free_bytes() / 2, int64_t{cores} << 24, abilities().largest_buffer_bytes / 2});
    const Memory memory(context_.device, Where::Device, bytes, "a bandwidth test");
    const Kernel kernel{
        fragment != 0 ? "probe.COOPERATIVE" : "probe", kThreads, {kChains, fragment}};
    const Grid grid{16 * cores};
    const uint32_t rounds = fragment == 16 ? 1024 : 128;
    const double products = fragment != 0 ? std::pow(fragment, 3) / abilities().lanes : 1;
    const double reading =
        fastest(kernel, grid, {memory[0].address, static_cast<uint>(bytes / 16), 0}, memory, bytes);
    const double multiplying = fastest(kernel, grid, {memory[0].address, 0, rounds}, memory, 0);
    return {static_cast<double>(bytes) / reading,
            2 * products * kChains * rounds * kThreads * grid.x / multiplying};
  }

 private:
  Footprint footprint(const Program& program, const Limits& limits) const override {
    return footprint_of(program, limits);
  }

  std::unique_ptr<WeightSet> new_weights(const SizedProgram& sized) override {
    auto weights = std::make_unique<Weights>(sized.program);
    weights->upload(context_, sized.program);
    return weights;
  }

  std::unique_ptr<KvStore> new_kv_store(const SizedProgram& sized,
                                        std::span<const int> pages) override {
    auto kv = std::make_unique<VulkanKvStore>(sized.program, sized.limits);
    kv->context = &context_;
    kv->cache.allocate(context_.device, pages);
    kv->states.allocate(context_.device, sized.limits.state_slots);
    kv->kept.allocate(context_.device, pages);
    return kv;
  }

  std::unique_ptr<ScratchSpace> new_scratch(const ScratchSize& size) override {
    return std::make_unique<VulkanScratch>(context_.device, size);
  }

  std::unique_ptr<Executor> new_executor(const SizedProgram& sized, const WeightSet& weights,
                                         KvStore& kv, ScratchSpace& scratch) override {
    return make_executor(context_, sized, static_cast<const Weights&>(weights),
                         static_cast<VulkanKvStore&>(kv), static_cast<VulkanScratch&>(scratch));
  }

  const Abilities& abilities() const { return context_.device.abilities(); }

  // The seconds of the fastest of a few probes. Memory that was never written may not be real yet.
  double fastest(const Kernel& kernel, Grid grid, const ProbeArguments& arguments,
                 const Memory& memory, int64_t bytes) {
    constexpr std::string_view kRuns[] = {"1", "2", "3", "4", "5"};
    Commands commands(context_);
    commands.begin(true);
    commands.clear(memory[0], bytes / 4 * 4);
    for (const std::string_view run : kRuns) commands.dispatch(kernel, grid, arguments, {run});
    commands.end();
    commands.submit_to_wait();
    commands.wait();
    std::vector<KernelProfile> runs;
    commands.add_profile(runs);
    return std::ranges::min(runs, {}, &KernelProfile::seconds).seconds;
  }

  Context context_;
  int step_rows_ = 0;
};

}  // namespace
}  // namespace vulkan

int count_vulkan_devices() { return static_cast<int>(vulkan::devices_or_none().size()); }

int count_vulkan_gpus() {
  return static_cast<int>(std::ranges::count_if(vulkan::devices_or_none(), vulkan::is_gpu));
}

std::unique_ptr<Device> make_vulkan_device(const DeviceOptions& options) {
  return std::make_unique<vulkan::VulkanDevice>(options);
}

}  // namespace lanner
