#include "backends/vulkan/runtime/commands.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/vulkan/costs.h"
#include "base/error.h"
#include "base/option_name.h"

namespace lanner::vulkan {
namespace {

constexpr uint32_t kMaxStamps = 8192;
constexpr VkPipelineStageFlags kCompute = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
constexpr VkPipelineStageFlags kOurStages = kCompute | VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr VkAccessFlags kOurWrites = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;

void record_barrier(VkCommandBuffer buffer, VkPipelineStageFlags before, VkAccessFlags written,
                    VkPipelineStageFlags after, VkAccessFlags accessed) {
  const VkMemoryBarrier memory{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, written, accessed};
  vk().CmdPipelineBarrier(buffer, before, after, 0, 1, &memory, 0, nullptr, 0, nullptr);
}

// The work's share of what one submission may hold.
double load_of(const Context& context, const Work& work) {
  const Abilities& abilities = context.device.abilities();
  const bool on_matrices = abilities.fragment != 0 && !context.options.deterministic;
  const SubmissionLimit& most = abilities.emulated     ? kCosts.emulated_submission
                                : abilities.integrated ? kCosts.integrated_submission
                                : on_matrices          ? kCosts.matrix_submission
                                                       : kCosts.plain_submission;
  return work.bytes / most.bytes + work.operations / most.operations;
}

}  // namespace

Commands::Commands(Context& context) : context_(context) {
  const LogicalDevice& device = context.device;
  const std::string_view doing = "making a command buffer";
  pool_ = device.make(vk().CreateCommandPool, vk().DestroyCommandPool,
                      {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                       .queueFamilyIndex = device.queue_family()},
                      doing);
  fence_ = device.make(vk().CreateFence, vk().DestroyFence, {VK_STRUCTURE_TYPE_FENCE_CREATE_INFO},
                       doing);
}

void Commands::open_buffer() {
  if (buffers_.size() == submissions_.size()) {
    const VkCommandBufferAllocateInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                           .commandPool = pool_.get(),
                                           .commandBufferCount = 1};
    check(vk().AllocateCommandBuffers(context_.device.handle(), &info, &buffer_),
          "making a command buffer");
    buffers_.push_back(buffer_);
  }
  buffer_ = buffers_[submissions_.size()];
  submissions_.push_back({buffer_, {}});
  load_ = 0;
  const VkCommandBufferBeginInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  check(vk().BeginCommandBuffer(buffer_, &info), "recording commands");
  last_ = Last::Unknown;
}

void Commands::close_buffer() {
  record_barrier(buffer_, kOurStages, kOurWrites, VK_PIPELINE_STAGE_HOST_BIT,
                 VK_ACCESS_HOST_READ_BIT);
  check(vk().EndCommandBuffer(buffer_), "recording commands");
}

void Commands::begin(bool profiled) {
  const LogicalDevice& device = context_.device;
  check(vk().ResetCommandPool(device.handle(), pool_.get(), 0), "recording commands");
  submissions_.clear();
  open_buffer();
  log_.clear();
  if (!profiled) return stamps_.reset();
  if (!stamps_) {
    stamps_ = device.make(vk().CreateQueryPool, vk().DestroyQueryPool,
                          {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                           .queryType = VK_QUERY_TYPE_TIMESTAMP,
                           .queryCount = kMaxStamps},
                          "starting a profile");
  }
  vk().CmdResetQueryPool(buffer_, stamps_.get(), 0, kMaxStamps);
}

void Commands::end() {
  if (stamps_)
    vk().CmdWriteTimestamp(buffer_, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, stamps_.get(),
                           log_.size());
  close_buffer();
}

void Commands::pause(HostWork work) {
  close_buffer();
  submissions_.back().then = std::move(work);
  open_buffer();
}

void Commands::make_room(double load) {
  if (load_ > 0 && load_ + load > 1) {
    check(vk().EndCommandBuffer(buffer_), "recording commands");
    open_buffer();
  }
  load_ += load;
}

void Commands::stamp(const Work& work) {
  if (!stamps_) return;
  if (!overlaps_ && log_.size() + 1 < kMaxStamps) {
    vk().CmdWriteTimestamp(buffer_, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, stamps_.get(),
                           log_.size());
    log_.push_back(work);
  } else {
    log_.back().bytes += work.bytes;
    log_.back().operations += work.operations;
  }
}

// The barrier between dispatches names nothing else, since there are hundreds in a step.
void Commands::barrier(Last next) {
  constexpr VkAccessFlags kByShaders = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT;
  if (std::exchange(last_, next) == Last::Dispatch && next == Last::Dispatch) {
    record_barrier(buffer_, kCompute, VK_ACCESS_SHADER_WRITE_BIT, kCompute, kByShaders);
  } else {
    record_barrier(buffer_, kOurStages, kOurWrites, kOurStages,
                   kOurWrites | kByShaders | VK_ACCESS_TRANSFER_READ_BIT);
  }
}

void Commands::dispatch(const Kernel& kernel, Grid grid, std::span<const std::byte> arguments,
                        const Work& work) {
  const auto& most = context_.device.properties().limits.maxComputeWorkGroupCount;
  if (grid.x > most[0] || grid.y > most[1] || grid.z > most[2]) {
    fail("a step is too large for the device to {}: use a smaller {}", work.name,
         option_name("prefill_chunk"));
  }
  stamp(work);
  if (!std::exchange(overlaps_, false)) barrier(Last::Dispatch);

  std::array<std::byte, kMaxArgumentBytes> padded{};
  std::ranges::copy(arguments, padded.begin());

  // A dispatch that would overfill a submission by itself is cut along its longest side.
  std::array sides = {grid.x, grid.y, grid.z};
  const auto axis = std::ranges::max_element(sides) - sides.begin();
  const uint64_t length = sides[axis];
  const double load = load_of(context_, work);
  const uint64_t parts =
      work.divisible ? std::clamp<uint64_t>(std::llround(std::ceil(load)), 1, length) : 1;
  // An emulated device compiles slowly, so it has only the kind of pipeline that does both.
  Kernel variant = kernel;
  variant.in_parts = parts > 1 || context_.device.abilities().emulated;
  VkPipeline pipeline = context_.pipelines.get(variant);
  for (uint64_t part = 0; part < parts; ++part) {
    std::array<uint32_t, 3> base{};
    base[axis] = length * part / parts;
    sides[axis] = length * (part + 1) / parts - base[axis];
    make_room(load / static_cast<double>(parts));
    vk().CmdBindPipeline(buffer_, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    vk().CmdPushConstants(buffer_, context_.pipelines.layout(), VK_SHADER_STAGE_COMPUTE_BIT, 0,
                          padded.size(), padded.data());
    if (parts == 1) return vk().CmdDispatch(buffer_, grid.x, grid.y, grid.z);
    vk().CmdDispatchBase(buffer_, base[0], base[1], base[2], sides[0], sides[1], sides[2]);
  }
}

void Commands::copy(const Place& from, const Place& to, int64_t bytes) {
  if (bytes == 0) return;
  barrier(Last::Transfer);
  const VkBufferCopy region{static_cast<VkDeviceSize>(from.offset),
                            static_cast<VkDeviceSize>(to.offset), static_cast<VkDeviceSize>(bytes)};
  vk().CmdCopyBuffer(buffer_, from.buffer, to.buffer, 1, &region);
}

void Commands::copy_rows(const Place& from, int64_t from_stride_bytes, const Place& to,
                         int64_t to_stride_bytes, int64_t row_bytes, int rows) {
  if (from_stride_bytes == row_bytes && to_stride_bytes == row_bytes) {
    return copy(from, to, rows * row_bytes);
  }
  std::vector<VkBufferCopy> regions;
  for (int row = 0; row < rows; ++row) {
    regions.push_back({static_cast<VkDeviceSize>(from.offset + row * from_stride_bytes),
                       static_cast<VkDeviceSize>(to.offset + row * to_stride_bytes),
                       static_cast<VkDeviceSize>(row_bytes)});
  }
  barrier(Last::Transfer);
  vk().CmdCopyBuffer(buffer_, from.buffer, to.buffer, regions.size(), regions.data());
}

void Commands::clear(const Place& place, int64_t bytes) {
  if (bytes == 0) return;
  barrier(Last::Transfer);
  vk().CmdFillBuffer(buffer_, place.buffer, place.offset, bytes, 0);
}

// Goes as far as the next pause, which gets the fence, or to the end.
void Commands::submit_from(size_t first, bool fenced) {
  for (last_submitted_ = first;; ++last_submitted_) {
    const auto& [buffer, then] = submissions_[last_submitted_];
    const bool is_last = last_submitted_ + 1 == submissions_.size();
    context_.device.submit(buffer, then || (is_last && fenced) ? fence_.get() : nullptr);
    if (then || is_last) return;
  }
}

void Commands::submit() { submit_from(0, false); }

void Commands::resume(const Step& step) {
  while (const HostWork& work = submissions_[last_submitted_].then) {
    wait();
    work(step);
    submit_from(last_submitted_ + 1, false);
  }
}

void Commands::submit_to_wait() { submit_from(0, true); }

void Commands::wait() {
  VkFence fence = fence_.get();
  check(vk().WaitForFences(context_.device.handle(), 1, &fence, true, UINT64_MAX),
        "running its work");
  check(vk().ResetFences(context_.device.handle(), 1, &fence), "running its work");
}

// A dispatch's time includes the barrier before it, so the times add up to the step's.
void Commands::add_profile(std::vector<KernelProfile>& kernels) const {
  if (!stamps_) return;
  std::vector<uint64_t> ticks(log_.size() + 1);
  check(vk().GetQueryPoolResults(context_.device.handle(), stamps_.get(), 0, ticks.size(),
                                 8 * ticks.size(), ticks.data(), 8,
                                 VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
        "reading the profile");
  const double tick_seconds = 1e-9 * context_.device.properties().limits.timestampPeriod;
  for (size_t i = 0; i < log_.size(); ++i) {
    const double seconds = tick_seconds * static_cast<double>(ticks[i + 1] - ticks[i]);
    add_to_profile(kernels,
                   {std::string(log_[i].name), 1, seconds, log_[i].bytes, log_[i].operations});
  }
}

}  // namespace lanner::vulkan
