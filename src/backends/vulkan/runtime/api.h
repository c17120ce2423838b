#pragma once

#include <vulkan/vulkan_core.h>

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

namespace lanner::vulkan {

// clang-format off
#define LANNER_VULKAN_FUNCTIONS(F)                                                                 \
  F(EnumeratePhysicalDevices) F(EnumerateDeviceExtensionProperties) F(GetPhysicalDeviceProperties) \
  F(GetPhysicalDeviceProperties2) F(GetPhysicalDeviceFeatures2)                                    \
  F(GetPhysicalDeviceMemoryProperties2) F(GetPhysicalDeviceQueueFamilyProperties)                  \
  F(GetPhysicalDeviceCooperativeMatrixPropertiesKHR)                                               \
  F(CreateDevice) F(DestroyDevice) F(GetDeviceQueue) F(QueueSubmit) F(QueueWaitIdle)               \
  F(CreateBuffer) F(DestroyBuffer) F(GetBufferMemoryRequirements) F(GetBufferDeviceAddress)        \
  F(AllocateMemory) F(FreeMemory) F(BindBufferMemory) F(MapMemory)                                 \
  F(CreateShaderModule) F(DestroyShaderModule) F(CreatePipelineLayout) F(DestroyPipelineLayout)    \
  F(CreatePipelineCache) F(DestroyPipelineCache) F(GetPipelineCacheData)                           \
  F(CreateComputePipelines) F(DestroyPipeline)                                                     \
  F(CreateCommandPool) F(DestroyCommandPool) F(ResetCommandPool) F(AllocateCommandBuffers)         \
  F(BeginCommandBuffer) F(EndCommandBuffer) F(CmdBindPipeline) F(CmdPushConstants) F(CmdDispatch)  \
  F(CmdDispatchBase) F(CmdPipelineBarrier) F(CmdCopyBuffer) F(CmdFillBuffer)                       \
  F(CreateFence) F(DestroyFence) F(WaitForFences) F(ResetFences)                                   \
  F(CreateQueryPool) F(DestroyQueryPool) F(CmdResetQueryPool) F(CmdWriteTimestamp)                 \
  F(GetQueryPoolResults) F(GetMemoryHostPointerPropertiesEXT)
// clang-format on

// The process's one instance, and the functions that we call, without their prefix.
struct Api {
  VkInstance instance;
#define LANNER_DECLARE(name) PFN_vk##name name;
  LANNER_VULKAN_FUNCTIONS(LANNER_DECLARE)
#undef LANNER_DECLARE
};

// Made on first use. Throws if there is no loader or no driver.
const Api& vk();

// Throws an Error that names the cause, and what we were `doing`.
void check(VkResult result, std::string_view doing);

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

// Calls a function that gives a count and then that many things.
template <class T, class Function, class... Arguments>
std::vector<T> enumerate(const T& blank, Function function, Arguments... arguments) {
  uint32_t count = 0;
  function(arguments..., &count, nullptr);
  std::vector<T> things(count, blank);
  function(arguments..., &count, things.data());
  things.resize(count);
  return things;
}

bool has_extension(const std::vector<VkExtensionProperties>& extensions, std::string_view name);

}  // namespace lanner::vulkan
