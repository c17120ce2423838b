#include "backends/vulkan/offload/piece_copier.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace lanner::vulkan {
namespace {

constexpr size_t kImportedBlockBytes = size_t{1} << 30;
// A decoded token takes a submission for each offloaded layer, so none may take this much longer.
constexpr double kMostAddedSubmitSeconds = 100e-6;

double submit_seconds(Context& context) {
  Commands commands(context);
  commands.begin();
  commands.end();
  return least_seconds(8, [&] {
    commands.submit_to_wait();
    commands.wait();
  });
}

}  // namespace

PieceCopier::PieceCopier(Context& context, std::span<const HostedStack> stacks, int64_t slot_bytes)
    : context_(context) {
  const LogicalDevice& device = context.device;
  const std::vector<int64_t> sizes(kPiecesInFlight, slot_bytes);
  const std::string_view what = "streamed experts", doing = "preparing to stream experts";
  on_device_ = Memory(device, Where::BothQueues, sizes, what);
  import(stacks);
  if (imported_.empty()) staging_ = Memory(device, Where::Host, sizes, what);
  for (Slot& slot : slots_) {
    slot.pool = device.make(vk().CreateCommandPool, vk().DestroyCommandPool,
                            {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                             .queueFamilyIndex = device.copy_family()},
                            doing);
    const VkCommandBufferAllocateInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                           .commandPool = slot.pool.get(),
                                           .commandBufferCount = 1};
    check(vk().AllocateCommandBuffers(device.handle(), &info, &slot.commands), doing);
    slot.fence = device.make(vk().CreateFence, vk().DestroyFence,
                             {VK_STRUCTURE_TYPE_FENCE_CREATE_INFO}, doing);
  }
}

// A driver may check every imported page at each submission, which would slow decoding.
void PieceCopier::import(std::span<const HostedStack> stacks) {
  if (!context_.device.abilities().imports_memory) return;
  const double before = submit_seconds(context_);
  try {
    for (std::span<const std::byte> rest : host_allocations(stacks)) {
      while (!rest.empty()) {
        const auto block = rest.first(std::min(rest.size(), kImportedBlockBytes));
        imported_.emplace(block.data() + block.size(), Memory(context_.device, block));
        rest = rest.subspan(block.size());
      }
    }
  } catch (const Error& error) {
    imported_.clear();
    log_warning(str("long prompts are slower, since {}", error.what()));
  }
  if (submit_seconds(context_) > before + kMostAddedSubmitSeconds) imported_.clear();
}

// Each copy has a thread, since one alone could not fill the buffers as fast as the link reads.
void PieceCopier::start(size_t slot, const ExpertPiece& piece) {
  slots_[slot].copied = std::async(std::launch::async, &PieceCopier::copy, this, slot, piece);
}

void PieceCopier::copy(size_t slot, const ExpertPiece& piece) {
  const std::string_view doing = "streaming experts";
  const Slot& own = slots_[slot];
  VkDevice device = context_.device.handle();
  check(vk().ResetCommandPool(device, own.pool.get(), 0), doing);
  const VkCommandBufferBeginInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  check(vk().BeginCommandBuffer(own.commands, &info), doing);
  int64_t done = 0;
  for (int source = 0; source < piece.stack->sources; ++source) {
    const std::byte *next = piece.source(source), *end = next + piece.source_bytes();
    while (next < end) {
      int64_t bytes = end - next;
      Place from;
      if (imported_.empty()) {
        from = staging_[slot] + done;
        std::copy(next, end, from.mapped);
      } else {
        const auto& [block_end, block] = *imported_.upper_bound(next);
        bytes = std::min<int64_t>(bytes, block_end - next);
        from = block[0] + (next - block[0].mapped);
      }
      const VkBufferCopy region{static_cast<VkDeviceSize>(from.offset),
                                static_cast<VkDeviceSize>(place(slot).offset + done),
                                static_cast<VkDeviceSize>(bytes)};
      vk().CmdCopyBuffer(own.commands, from.buffer, place(slot).buffer, 1, &region);
      next += bytes, done += bytes;
    }
  }
  check(vk().EndCommandBuffer(own.commands), doing);
  VkFence fence = own.fence.get();
  context_.device.submit_copies(own.commands, fence);
  check(vk().WaitForFences(device, 1, &fence, true, UINT64_MAX), doing);
  check(vk().ResetFences(device, 1, &fence), doing);
}

}  // namespace lanner::vulkan
