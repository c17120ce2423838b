// How a VulkanKvStore's pages go to and from the host.

#include "backends/vulkan/executor.h"

namespace lanner::vulkan {
namespace {

class VulkanStager final : public PageStager<Place> {
 public:
  explicit VulkanStager(Context& context)
      : buffers_(context.device, Where::Host, std::array{kBufferBytes, kBufferBytes},
                 "copying pages"),
        commands_{Commands(context), Commands(context)} {}

 private:
  std::byte* memory_of(int buffer) override { return buffers_[buffer].mapped; }

  void start(CopyTo to, int buffer, std::span<const Staged> pieces) override {
    Commands& commands = commands_[buffer];
    commands.begin();
    for (const auto& [piece, at] : pieces) {
      const Place staged = buffers_[buffer] + at;
      to == CopyTo::Host ? commands.copy(piece.device, staged, piece.bytes)
                         : commands.copy(staged, piece.device, piece.bytes);
    }
    commands.end();
    commands.submit_to_wait();
  }

  void finish(int buffer) override { commands_[buffer].wait(); }

  Memory buffers_;
  std::array<Commands, 2> commands_;
};

}  // namespace

void VulkanKvStore::copy_pages(CopyTo to, std::span<const PageCopy> copies) {
  if (!stager) stager = std::make_unique<VulkanStager>(*context);
  stager->copy(to, pieces_of<Place>(copies, [&](const PageCopy& copy, const auto& add) {
                 if (copy.pool == std::ssize(cache.page_bytes())) {
                   return add(states.place(copy.page), states.slot_bytes());
                 }
                 add(cache.place(copy.pool, copy.page), cache.page_bytes()[copy.pool]);
                 const int32_t row = kept.layout.place_of_page(copy.pool, copy.page);
                 if (row != RowPlaces::kNowhere) add(kept.memory[row], kept.layout.row_bytes());
               }));
}

}  // namespace lanner::vulkan
