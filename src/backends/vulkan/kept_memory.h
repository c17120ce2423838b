#pragma once

#include "backends/common/kept_rows.h"
#include "backends/vulkan/runtime/memory.h"

namespace lanner::vulkan {

// What Keep has stored. Shaders get each place's address, as they do a page's.
struct KeptMemory {
  KeptMemory(const Program& program, const Limits& limits) : layout(program, limits, kPageTokens) {}

  void allocate(const LogicalDevice& device, std::span<const int> pages) {
    memory = Memory(device, Where::Device, std::vector(layout.places(pages), layout.row_bytes()),
                    "a draft head's rows");
  }
  Address address(int32_t place) const {
    return place == RowPlaces::kNowhere ? 0 : memory[place].address;
  }

  KeptLayout layout;
  Memory memory;
};

}  // namespace lanner::vulkan
