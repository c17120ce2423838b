#include "backends/vulkan/runtime/device.h"

#include <algorithm>
#include <optional>

#include "backends/common/host_memory.h"
#include "base/error.h"
#include "base/os/machine.h"

namespace lanner::vulkan {
namespace {

constexpr uint32_t kAmd = 0x1002, kNvidia = 0x10de;
// What the shaders need at most, with large workgroups or matrices of 16. Otherwise 32 KiB will do.
constexpr uint32_t kLargeSharedBytes = 48 << 10;

int rank_of(VkPhysicalDevice device) {
  VkPhysicalDeviceProperties properties;
  vk().GetPhysicalDeviceProperties(device, &properties);
  switch (properties.deviceType) {
    case VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: return 0;
    case VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: return 1;
    case VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: return 2;
    default: return 3;
  }
}

template <class Head, class Link>
void chain(Head& head, Link& link) {
  link.pNext = const_cast<void*>(head.pNext);
  head.pNext = &link;
}

// Whether it multiplies `side` by `side` by `columns` in f16, and adds in f32.
bool has_matrices(VkPhysicalDevice device, uint32_t side, uint32_t columns) {
  return std::ranges::any_of(
      enumerate(
          VkCooperativeMatrixPropertiesKHR{VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR},
          vk().GetPhysicalDeviceCooperativeMatrixPropertiesKHR, device),
      [&](const auto& shape) {
        return shape.MSize == side && shape.NSize == columns && shape.KSize == side &&
               shape.scope == VK_SCOPE_SUBGROUP_KHR &&
               shape.AType == VK_COMPONENT_TYPE_FLOAT16_KHR && shape.BType == shape.AType &&
               shape.CType == VK_COMPONENT_TYPE_FLOAT32_KHR && shape.ResultType == shape.CType;
      });
}

// A queue with no graphics runs beside the desktop's drawing, which then need not wait for a step.
uint32_t compute_family(VkPhysicalDevice device) {
  const auto families =
      enumerate(VkQueueFamilyProperties{}, vk().GetPhysicalDeviceQueueFamilyProperties, device);
  std::optional<uint32_t> first;
  for (uint32_t i = 0; i < families.size(); ++i) {
    const VkQueueFlags flags = families[i].queueFlags;
    if (!(flags & VK_QUEUE_COMPUTE_BIT)) continue;
    if (!(flags & VK_QUEUE_GRAPHICS_BIT) && families[i].timestampValidBits != 0) return i;
    if (!first) first = i;
  }
  if (!first) fail("the device cannot run compute shaders");
  return *first;
}

std::optional<uint32_t> transfer_family(VkPhysicalDevice device) {
  const auto families =
      enumerate(VkQueueFamilyProperties{}, vk().GetPhysicalDeviceQueueFamilyProperties, device);
  const auto found = std::ranges::find(families, VK_QUEUE_TRANSFER_BIT, [](const auto& family) {
    return family.queueFlags & ~VkQueueFlags{VK_QUEUE_SPARSE_BINDING_BIT | VK_QUEUE_PROTECTED_BIT};
  });
  if (found == families.end()) return std::nullopt;
  return static_cast<uint32_t>(found - families.begin());
}

}  // namespace

std::vector<VkPhysicalDevice> physical_devices() {
  auto devices = enumerate(VkPhysicalDevice{}, vk().EnumeratePhysicalDevices, vk().instance);
  std::ranges::stable_sort(devices, {}, rank_of);
  return devices;
}

bool is_gpu(VkPhysicalDevice device) { return rank_of(device) < 3; }

LogicalDevice::LogicalDevice(VkPhysicalDevice physical, bool plain)
    : physical_(physical),
      extensions_(enumerate(VkExtensionProperties{}, vk().EnumerateDeviceExtensionProperties,
                            physical, nullptr)),
      queue_family_(compute_family(physical)),
      copy_family_(transfer_family(physical).value_or(queue_family_)) {
  vk().GetPhysicalDeviceProperties(physical_, &properties_);
  if (properties_.apiVersion < VK_API_VERSION_1_2) {
    fail("the driver of {} has Vulkan 1.{}, and lanner needs 1.2: update it",
         properties_.deviceName, VK_API_VERSION_MINOR(properties_.apiVersion));
  }
  read_properties();
  open(plain);
}

void LogicalDevice::read_properties() {
  VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  VkPhysicalDeviceVulkan11Properties core{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
  VkPhysicalDeviceMaintenance4Properties buffers{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_4_PROPERTIES,
      .maxBufferSize = INT64_MAX};
  VkPhysicalDeviceSubgroupSizeControlProperties sizes{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES};
  VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV};
  VkPhysicalDeviceShaderCoreProperties2AMD amd{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD};
  VkPhysicalDeviceDriverProperties driver{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES};
  chain(all, core);
  chain(all, driver);
  if (has(VK_KHR_MAINTENANCE_4_EXTENSION_NAME)) chain(all, buffers);
  if (has(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME)) chain(all, sizes);
  if (has(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) chain(all, nvidia);
  if (has(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) chain(all, amd);
  vk().GetPhysicalDeviceProperties2(physical_, &all);
  driver_ = str("{} {}", driver.driverName, driver.driverInfo);

  constexpr uint32_t kOperations =
      VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
  const VkPhysicalDeviceLimits& limits = properties_.limits;
  if ((core.subgroupSupportedOperations & kOperations) != kOperations || core.subgroupSize < 4 ||
      core.subgroupSize > 64) {
    fail("{} lacks subgroups of 4 to 64 threads that add and shuffle", properties_.deviceName);
  }
  if (limits.maxComputeSharedMemorySize < 32 << 10 || limits.maxComputeWorkGroupInvocations < 256) {
    fail("{} lacks workgroups of 256 threads and 32 KiB", properties_.deviceName);
  }
  abilities_.integrated = properties_.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
  abilities_.emulated = !is_gpu(physical_);
  abilities_.lanes = core.subgroupSize;
  abilities_.sets_lanes = (sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0;
  abilities_.lanes_vary = sizes.minSubgroupSize != sizes.maxSubgroupSize;
  if (abilities_.sets_lanes && sizes.minSubgroupSize <= 32) {
    abilities_.lanes = std::min(abilities_.lanes, 32U);
  }
  // Elsewhere, how many threads a workgroup can have depends on the registers that they use.
  if ((properties_.vendorID == kNvidia || properties_.vendorID == kAmd) &&
      limits.maxComputeSharedMemorySize >= kLargeSharedBytes) {
    // With subgroups of 64, AMD's cards leave 1,024 threads too few registers.
    const uint32_t most = abilities_.lanes == 64 ? 512 : 1024;
    abilities_.large_workgroup = std::min(most, limits.maxComputeWorkGroupInvocations);
    abilities_.shared_bytes = kLargeSharedBytes;
  }
  abilities_.cores = nvidia.shaderSMCount + amd.activeComputeUnitCount;
  if (abilities_.cores == 0) abilities_.cores = abilities_.emulated ? usable_cores() : 128;
  abilities_.largest_buffer_bytes = static_cast<int64_t>(
      std::min({core.maxMemoryAllocationSize, buffers.maxBufferSize, VkDeviceSize{INT64_MAX}}));

  VkPhysicalDeviceMemoryProperties2 memory{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  vk().GetPhysicalDeviceMemoryProperties2(physical_, &memory);
  memory_ = memory.memoryProperties;
}

void LogicalDevice::open(bool plain) {
  VkPhysicalDeviceFeatures2 features{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceVulkan12Features core{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceSubgroupSizeControlFeatures sizes{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES};
  VkPhysicalDeviceShaderIntegerDotProductFeatures dots{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES};
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
  std::vector<const char*> enabled;
  const auto enable = [&](const char* extension) {
    if (has(extension)) enabled.push_back(extension);
    return has(extension);
  };
  chain(features, core);
  enable("VK_KHR_portability_subset");  // a driver that has it requires it
  enable(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  abilities_.imports_memory = !plain && enable(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);
  if (enable(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME)) chain(features, sizes);
  if (!plain && enable(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME)) chain(features, dots);
  if (!plain && enable(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME)) chain(features, matrices);
  vk().GetPhysicalDeviceFeatures2(physical_, &features);
  if (!core.bufferDeviceAddress || !features.features.shaderInt64) {
    fail("{} lacks the Vulkan feature {}", properties_.deviceName,
         core.bufferDeviceAddress ? "shaderInt64" : "bufferDeviceAddress");
  }
  abilities_.sets_lanes &= sizes.subgroupSizeControl && sizes.computeFullSubgroups;
  abilities_.integer_dot = dots.shaderIntegerDotProduct;
  abilities_.f16_arithmetic = core.shaderFloat16;
  const bool tiles_fit =
      abilities_.lanes == 8 || (abilities_.lanes <= 32 &&
                                properties_.limits.maxComputeSharedMemorySize >= kLargeSharedBytes);
  if (tiles_fit && matrices.cooperativeMatrix && core.shaderFloat16 && core.vulkanMemoryModel &&
      abilities_.sets_lanes) {
    const uint32_t side = abilities_.lanes == 8 ? kEmulatedFragment : 16;
    abilities_.fragment = has_matrices(physical_, side, side) ? side : 0;
    abilities_.narrow_fragments =
        abilities_.fragment == 16 && abilities_.lanes == 32 && has_matrices(physical_, 16, 8);
  }

  // Only what we use is turned on, since some features, such as bounds checks, cost time.
  features.features = {.shaderInt64 = true};
  core = {.sType = core.sType,
          .pNext = core.pNext,
          .shaderFloat16 = core.shaderFloat16,
          .bufferDeviceAddress = true,
          .vulkanMemoryModel = core.vulkanMemoryModel,
          .vulkanMemoryModelDeviceScope = core.vulkanMemoryModelDeviceScope};
  matrices.cooperativeMatrixRobustBufferAccess = false;
  const float priority = 1;
  const auto queue_of = [&](uint32_t family) {
    return VkDeviceQueueCreateInfo{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                   .queueFamilyIndex = family,
                                   .queueCount = 1,
                                   .pQueuePriorities = &priority};
  };
  const VkDeviceQueueCreateInfo queues[] = {queue_of(queue_family_), queue_of(copy_family_)};
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &features,
                                .queueCreateInfoCount = copy_family_ == queue_family_ ? 1U : 2U,
                                .pQueueCreateInfos = queues,
                                .enabledExtensionCount = static_cast<uint32_t>(enabled.size()),
                                .ppEnabledExtensionNames = enabled.data()};
  VkDevice device = nullptr;
  check(vk().CreateDevice(physical_, &info, nullptr, &device), "opening the device");
  device_ = {device, [](VkDevice old) { vk().DestroyDevice(old, nullptr); }};
  vk().GetDeviceQueue(device, queue_family_, 0, &queue_);
  vk().GetDeviceQueue(device, copy_family_, 0, &copy_queue_);
}

// Of the largest heap that is the device's own.
int64_t LogicalDevice::free_bytes() const {
  VkPhysicalDeviceMemoryProperties2 memory{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  if (has(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME)) chain(memory, budget);
  vk().GetPhysicalDeviceMemoryProperties2(physical_, &memory);
  int64_t free = 0, all_heaps = 0;
  for (uint32_t i = 0; i < memory_.memoryHeapCount; ++i) {
    all_heaps += static_cast<int64_t>(memory_.memoryHeaps[i].size);
    if (!(memory_.memoryHeaps[i].flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)) continue;
    const VkDeviceSize allowed = memory.pNext ? budget.heapBudget[i] : memory_.memoryHeaps[i].size;
    free = std::max(free, static_cast<int64_t>(allowed - budget.heapUsage[i]));
  }
  if (abilities_.emulated) return std::min(free, free_host_bytes());
  if (!abilities_.integrated) return free;
  // Heaps beyond the host's whole memory were set aside by the firmware, for the GPU alone.
  const int64_t set_aside = std::max<int64_t>(all_heaps - physical_memory_bytes(), 0);
  return std::min(free, free_host_bytes() + set_aside);
}

void LogicalDevice::submit_to(VkQueue queue, VkCommandBuffer commands, VkFence fence) {
  const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                          .commandBufferCount = 1,
                          .pCommandBuffers = &commands};
  const std::scoped_lock lock(queue_mutex_);
  check(vk().QueueSubmit(queue, 1, &info, fence), "starting its work");
}

void LogicalDevice::wait_until_idle() {
  const std::scoped_lock lock(queue_mutex_);
  vk().QueueWaitIdle(queue_);  // a lost device is idle too
}

}  // namespace lanner::vulkan
