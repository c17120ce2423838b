#pragma once

#include <filesystem>
#include <map>

#include "backends/vulkan/runtime/device.h"

namespace lanner::vulkan {

inline constexpr uint32_t kMaxArgumentBytes = 128;

// A shader, and the values of its specialization constants.
struct Kernel {
  std::string_view shader;  // as shader_code takes it
  uint32_t threads;
  std::vector<uint32_t> constants;  // from constant_id 3; common.glsl has those before
  bool in_parts = false;            // a dispatch may start inside the grid

  auto operator<=>(const Kernel&) const = default;
};

// Compiles each kernel when it is first needed. The driver's work is kept on disk for the next run.
class Pipelines {
 public:
  explicit Pipelines(const LogicalDevice& device);

  VkPipelineLayout layout() const { return layout_.get(); }
  VkPipeline get(const Kernel& kernel);
  // Does nothing if there is nothing new, or nowhere to put it.
  void save() noexcept;

 private:
  Owned<VkPipeline> compile(const Kernel& kernel) const;

  const LogicalDevice& device_;
  std::filesystem::path path_;
  size_t saved_bytes_ = 0;
  Owned<VkPipelineLayout> layout_;
  Owned<VkPipelineCache> cache_;
  std::map<Kernel, Owned<VkPipeline>> pipelines_;
  std::mutex mutex_;
};

}  // namespace lanner::vulkan
