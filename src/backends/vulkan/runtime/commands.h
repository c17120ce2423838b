#pragma once

#include <functional>

#include "backends/vulkan/runtime/memory.h"
#include "backends/vulkan/runtime/pipelines.h"
#include "program/backend.h"

namespace lanner::vulkan {

// What a backend's executors share.
struct Context {
  Context(VkPhysicalDevice physical, bool plain, const DeviceOptions& backend_options)
      : device(physical, plain), pipelines(device), options(backend_options) {}

  LogicalDevice device;
  Pipelines pipelines;
  DeviceOptions options;
};

struct Grid {
  uint32_t x = 1, y = 1, z = 1;
};

// A dispatch's line in the profile, and what it adds to a submission.
struct Work {
  std::string_view name;
  double bytes = 0, operations = 0;
  // Parts of the grid may run as dispatches of their own: the shader never reads the grid's size.
  bool divisible = false;
};

// Commands, which can be submitted again once they have finished. Each command sees the
// results of all that were recorded or submitted before it.
//
// Drivers reset a device that spends seconds on one submission, so long work is cut into several,
// which are queued together.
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
  void copy_rows(const Place& from, int64_t from_stride_bytes, const Place& to,
                 int64_t to_stride_bytes, int64_t row_bytes, int rows);
  void clear(const Place& place, int64_t bytes);
  // Starts a line of the profile, as each dispatch does.
  void stamp(const Work& work);

  // The host will do `work` when the commands so far are done, and before the next ones start.
  using HostWork = std::function<void(const Step&)>;
  void pause(HostWork work);

  // Submits the commands as far as the first pause.
  void submit();
  // After submit(): does the host's work at each pause, and submits what follows it.
  void resume(const Step& step);
  // As submit(), with no pauses, but wait() must follow. It returns when all that was submitted so
  // far is done, and the host can read what that wrote.
  void submit_to_wait();
  void wait();

  // Once profiled commands are done: adds their times to `kernels`.
  void add_profile(std::vector<KernelProfile>& kernels) const;

 private:
  enum class Last : uint8_t { Unknown, Dispatch, Transfer };
  struct Submission {
    VkCommandBuffer buffer;
    HostWork then;  // if a pause follows it
  };

  void dispatch(const Kernel& kernel, Grid grid, std::span<const std::byte> arguments,
                const Work& work);
  void make_room(double load);
  void barrier(Last next);
  void open_buffer();
  void close_buffer();
  void submit_from(size_t first, bool fenced);

  Context& context_;
  Owned<VkCommandPool> pool_;
  Owned<VkFence> fence_;
  std::vector<VkCommandBuffer> buffers_;  // all that were ever allocated
  std::vector<Submission> submissions_;
  size_t last_submitted_ = 0;
  VkCommandBuffer buffer_ = nullptr;  // being recorded
  double load_ = 0;                   // of that buffer, where 1 is a full submission
  Last last_ = Last::Unknown;
  bool overlaps_ = false;

  Owned<VkQueryPool> stamps_;  // if profiled: one before each entry of the log, and one after all
  std::vector<Work> log_;
};

}  // namespace lanner::vulkan
