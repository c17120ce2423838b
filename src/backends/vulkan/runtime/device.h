#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "backends/vulkan/runtime/api.h"

namespace lanner::vulkan {

// The devices of every driver, best first.
std::vector<VkPhysicalDevice> physical_devices();
bool is_gpu(VkPhysicalDevice device);

// The side of lavapipe's matrices. Its compiler's time grows with the square of their number in a
// shader.
inline constexpr uint32_t kEmulatedFragment = 8;

// The constants of multiply_direct that say how its matrices lie in registers.
struct MatrixLayout {
  uint32_t weight_order, input_order;

  bool operator==(const MatrixLayout&) const = default;
};

// What the choice and shape of shaders depend on.
struct Abilities {
  uint32_t lanes = 0;                  // in a subgroup
  bool sets_lanes = false;             // a pipeline can insist on full subgroups of that many
  bool lanes_vary = false;             // if it does not
  uint32_t fragment = 0;               // the side of its square cooperative matrices, or 0 for none
  bool narrow_fragments = false;       // it also multiplies 16 by 16 by 8
  std::optional<MatrixLayout> layout;  // if it suits multiply_direct
  bool integer_dot = false, f16_arithmetic = false;
  bool imports_memory = false;       // of the host, to copy from
  uint32_t large_workgroup = 256;    // threads that any of our shaders can have
  uint32_t shared_bytes = 32 << 10;  // that such a workgroup can have
  uint32_t cores = 0;                // how many such workgroups keep it busy
  int64_t largest_buffer_bytes = 0;
  bool integrated = false, emulated = false;  // either way, its memory is the host's
};

// An open device, and its queues.
class LogicalDevice {
 public:
  // With `plain`, it uses no cooperative matrices, integer dot products or imported memory.
  LogicalDevice(VkPhysicalDevice physical, bool plain);

  VkDevice handle() const { return device_.get(); }
  const VkPhysicalDeviceProperties& properties() const { return properties_; }
  const std::string& driver() const { return driver_; }  // its name and version
  const Abilities& abilities() const { return abilities_; }
  void set_layout(std::optional<MatrixLayout> layout) { abilities_.layout = layout; }
  uint32_t queue_family() const { return queue_family_; }
  // The same as that, unless the device has a queue that only copies.
  uint32_t copy_family() const { return copy_family_; }
  const VkPhysicalDeviceMemoryProperties& memory() const { return memory_; }
  int64_t free_bytes() const;

  // Any thread may call these.
  void submit(VkCommandBuffer commands, VkFence fence) { submit_to(queue_, commands, fence); }
  void submit_copies(VkCommandBuffer commands, VkFence fence) {
    submit_to(copy_queue_, commands, fence);
  }
  void wait_until_idle();

  template <class Handle, class Info>
  Owned<Handle> make(VkResult (*create)(VkDevice, const Info*, const VkAllocationCallbacks*,
                                        Handle*),
                     void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*),
                     const std::type_identity_t<Info>& info, std::string_view doing) const {
    Handle made{};
    check(create(handle(), &info, nullptr, &made), doing);
    return {made, [device = handle(), destroy](Handle old) { destroy(device, old, nullptr); }};
  }

 private:
  bool has(std::string_view extension) const { return has_extension(extensions_, extension); }
  void read_properties();
  void open(bool plain);
  void submit_to(VkQueue queue, VkCommandBuffer commands, VkFence fence);

  VkPhysicalDevice physical_;
  std::vector<VkExtensionProperties> extensions_;
  VkPhysicalDeviceProperties properties_{};
  VkPhysicalDeviceMemoryProperties memory_{};
  std::string driver_;
  Abilities abilities_;
  Owned<VkDevice> device_;
  uint32_t queue_family_ = 0, copy_family_ = 0;
  VkQueue queue_ = nullptr, copy_queue_ = nullptr;
  std::mutex queue_mutex_;
};

}  // namespace lanner::vulkan
