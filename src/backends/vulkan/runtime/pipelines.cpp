#include "backends/vulkan/runtime/pipelines.h"

#include <cstring>

#include "backends/vulkan/shader_code.h"
#include "base/error.h"
#include "base/os/input_file.h"
#include "base/os/output_file.h"
#include "base/os/process.h"

namespace lanner::vulkan {
namespace {

// A cache gathers the shaders of every version of lanner, so one that has grown starts afresh.
constexpr int64_t kMaxCacheBytes = 128 << 20;

// Drivers trust what they are given, so the file starts with a hash of the rest.
std::string hash_line(std::string_view data) {
  return str("{:016x}\n", std::hash<std::string_view>{}(data));
}

std::string read_cache(const std::filesystem::path& path) {
  try {
    const std::string file = read_file(path, kMaxCacheBytes);
    std::string data = file.substr(file.find('\n') + 1);
    if (file.starts_with(hash_line(data))) return data;
  } catch (const Error&) {
    return {};
  }
  return {};
}

// The user's folder for lanner's caches, or an empty path.
std::filesystem::path cache_folder() {
  using Path = std::filesystem::path;
  const Path cache = environment_variable("XDG_CACHE_HOME"), home = home_folder();
  if (!cache.empty()) return cache / "lanner";
  return home.empty() ? home : home / ".cache" / "lanner";
}

}  // namespace

Pipelines::Pipelines(const LogicalDevice& device) : device_(device), path_(cache_folder()) {
  const VkPushConstantRange arguments{VK_SHADER_STAGE_COMPUTE_BIT, 0, kMaxArgumentBytes};
  layout_ = device.make(vk().CreatePipelineLayout, vk().DestroyPipelineLayout,
                        {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                         .pushConstantRangeCount = 1,
                         .pPushConstantRanges = &arguments},
                        "making a pipeline layout");
  std::string data;
  if (!path_.empty()) {
    path_ /= str("vulkan-{:x}-{:x}", device.properties().vendorID, device.properties().deviceID);
    data = read_cache(path_);
  }
  saved_bytes_ = data.size();
  cache_ = device.make(vk().CreatePipelineCache, vk().DestroyPipelineCache,
                       {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                        .initialDataSize = data.size(),
                        .pInitialData = data.data()},
                       "reading the pipeline cache");
}

VkPipeline Pipelines::get(const Kernel& kernel) {
  const std::scoped_lock lock(mutex_);
  Owned<VkPipeline>& pipeline = pipelines_[kernel];
  if (!pipeline) pipeline = compile(kernel);
  return pipeline.get();
}

Owned<VkPipeline> Pipelines::compile(const Kernel& kernel) const {
  const std::string doing = str("compiling the shader {}", kernel.shader);
  const std::span<const uint32_t> code = shader_code(kernel.shader);
  const auto module = device_.make(vk().CreateShaderModule, vk().DestroyShaderModule,
                                   {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                    .codeSize = code.size_bytes(),
                                    .pCode = code.data()},
                                   doing);
  const Abilities& abilities = device_.abilities();
  if (kernel.threads % abilities.lanes != 0) {
    fail("the shader {} has {} threads, which do not fill subgroups of {}", kernel.shader,
         kernel.threads, abilities.lanes);
  }
  std::vector<uint32_t> values = {kernel.threads, kernel.threads, abilities.lanes};
  for (const uint32_t constant : kernel.constants) values.push_back(constant);
  std::vector<VkSpecializationMapEntry> entries(values.size());
  for (uint32_t i = 0; i < entries.size(); ++i) entries[i] = {i, 4 * i, 4};
  const VkSpecializationInfo constants{static_cast<uint32_t>(entries.size()), entries.data(),
                                       4 * values.size(), values.data()};
  const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo lanes{
      .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
      .requiredSubgroupSize = abilities.lanes};
  VkComputePipelineCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .flags = kernel.in_parts ? VkPipelineCreateFlags{VK_PIPELINE_CREATE_DISPATCH_BASE_BIT} : 0,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .module = module.get(),
                .pName = "main",
                .pSpecializationInfo = &constants},
      .layout = layout()};
  if (abilities.sets_lanes) {
    if (abilities.lanes_vary) info.stage.pNext = &lanes;
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  }
  VkPipeline pipeline = nullptr;
  VkDevice device = device_.handle();
  check(vk().CreateComputePipelines(device, cache_.get(), 1, &info, nullptr, &pipeline), doing);
  return {pipeline, [device](VkPipeline old) { vk().DestroyPipeline(device, old, nullptr); }};
}

void Pipelines::save() noexcept {
  try {
    const std::scoped_lock lock(mutex_);
    size_t bytes = 0;
    vk().GetPipelineCacheData(device_.handle(), cache_.get(), &bytes, nullptr);
    if (path_.empty() || bytes == saved_bytes_) return;
    saved_bytes_ = bytes;
    std::string data(bytes, '\0');
    check(vk().GetPipelineCacheData(device_.handle(), cache_.get(), &bytes, data.data()),
          "saving the pipeline cache");
    data.resize(bytes);
    OutputFile file(path_.string() + ".part");
    if (!file.lock(false)) return;
    file.clear();
    file.append(hash_line(data) + data);
    file.publish(path_);
  } catch (const std::exception&) {
    return;  // the next run will compile its shaders again
  }
}

}  // namespace lanner::vulkan
