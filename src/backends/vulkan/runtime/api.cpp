#include "backends/vulkan/runtime/api.h"

#include <algorithm>

#include "base/error.h"
#include "base/option_name.h"
#include "base/os/shared_library.h"

namespace lanner::vulkan {
namespace {

PFN_vkGetInstanceProcAddr open_loader() {
  const std::vector<std::string> names = vulkan_library_names();
  for (const std::string& name : names) {
    try {
      return reinterpret_cast<PFN_vkGetInstanceProcAddr>(
          SharedLibrary(name).address_of("vkGetInstanceProcAddr"));
    } catch (const Error&) {
      continue;
    }
  }
  fail("the Vulkan loader is not installed ({} was not found)", names[0]);
}

Api load_api() {
  const auto find = open_loader();
  const auto list_extensions = reinterpret_cast<PFN_vkEnumerateInstanceExtensionProperties>(
      find(nullptr, "vkEnumerateInstanceExtensionProperties"));
  const auto create = reinterpret_cast<PFN_vkCreateInstance>(find(nullptr, "vkCreateInstance"));

  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                      .pApplicationName = "lanner",
                                      .apiVersion = VK_API_VERSION_1_2};
  VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                            .pApplicationInfo = &application};
  // MoltenVK is hidden from those who do not ask for drivers that fall short of the standard.
  const char* portability = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
  if (has_extension(enumerate(VkExtensionProperties{}, list_extensions, nullptr), portability)) {
    info.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
    info.enabledExtensionCount = 1;
    info.ppEnabledExtensionNames = &portability;
  }
  Api api{};
  check(create(&info, nullptr, &api.instance), "starting Vulkan");
#define LANNER_LOAD(name) api.name = reinterpret_cast<PFN_vk##name>(find(api.instance, "vk" #name));
  LANNER_VULKAN_FUNCTIONS(LANNER_LOAD)
#undef LANNER_LOAD
  if (!api.GetBufferDeviceAddress) fail("the Vulkan loader is older than version 1.2: update it");
  return api;
}

}  // namespace

const Api& vk() {
  static const Api api = load_api();
  return api;
}

void check(VkResult result, std::string_view doing) {
  switch (result) {
    case VK_SUCCESS: return;
    case VK_ERROR_INCOMPATIBLE_DRIVER: fail("no Vulkan driver is installed");
    case VK_ERROR_OUT_OF_DEVICE_MEMORY: fail("the GPU ran out of memory while {}", doing);
    case VK_ERROR_OUT_OF_HOST_MEMORY: fail("the host ran out of memory while {}", doing);
    case VK_ERROR_DEVICE_LOST:
      fail(
          "the GPU was lost while {}: its driver reset it, or ended a step that took too long. "
          "Start lanner again; a smaller {} makes steps shorter",
          doing, option_name("prefill_chunk"));
    default: fail("Vulkan gave error {} while {}", static_cast<int>(result), doing);
  }
}

bool has_extension(const std::vector<VkExtensionProperties>& extensions, std::string_view name) {
  return std::ranges::any_of(extensions, [&](const auto& e) { return name == e.extensionName; });
}

}  // namespace lanner::vulkan
