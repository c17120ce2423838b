#pragma once

#include "backends/vulkan/memory.h"
#include "backends/vulkan/pipelines.h"
#include "program/backend.h"

namespace lanner::vulkan {

// What a backend's executors share.
struct Context {
  Context(VkPhysicalDevice physical, bool plain, const BackendOptions& backend_options)
      : device(physical, plain), pipelines(device), options(backend_options) {}

  Device device;
  Pipelines pipelines;
  BackendOptions options;
};

struct Grid {
  uint32_t x = 1, y = 1, z = 1;
};

// A dispatch's line in the profile.
struct Work {
  std::string_view name;
  double bytes = 0, operations = 0;
};

// A command buffer, which can be submitted again once it has finished. Each command sees the
// results of all that were recorded or submitted before it.
class Commands {
 public:
  explicit Commands(Context& context);

  // Forgets what was recorded.
  void begin(bool profiled = false);
  void end();

  template <class Arguments>
  void dispatch(const Kernel& kernel, Grid grid, const Arguments& arguments, const Work& work) {
    static_assert(sizeof(arguments) <= kMaxArgumentBytes);
    dispatch(kernel, grid, std::as_bytes(std::span(&arguments, 1)), work);
  }
  // Lets the next dispatch run beside the last one.
  void overlap() { overlaps_ = true; }
  void copy(const Place& from, const Place& to, int64_t bytes);
  void clear(const Place& place, int64_t bytes);

  void submit();
  // As submit(), but wait() must follow. It returns when all that was submitted so far is done, and
  // the host can read what that wrote.
  void submit_to_wait();
  void wait();

  // Once profiled commands are done: adds their times to `kernels`.
  void add_profile(std::vector<KernelProfile>& kernels) const;

 private:
  enum class Last : uint8_t { Unknown, Dispatch, Transfer };

  void dispatch(const Kernel& kernel, Grid grid, std::span<const std::byte> arguments,
                const Work& work);
  void barrier(Last next);

  Context& context_;
  Owned<VkCommandPool> pool_;
  Owned<VkFence> fence_;
  VkCommandBuffer buffer_ = nullptr;
  Last last_ = Last::Unknown;
  bool overlaps_ = false;

  Owned<VkQueryPool> stamps_;  // if profiled: one before each entry of the log, and one after all
  std::vector<Work> log_;
};

}  // namespace lanner::vulkan
