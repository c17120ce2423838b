#include "backends/vulkan/matrix_layout.h"

#include <gtest/gtest.h>

namespace lanner::vulkan {
namespace {

// The operands of PTX's mma.m16n8k16.
std::vector<HeldElements> nvidia_layout() {
  std::vector<HeldElements> held;
  for (uint lane = 0; lane < 32; ++lane) {
    const uint at = lane / 4 * 16 + lane % 4 * 2;
    held.push_back({8, {at, at + 1, at + 128, at + 129, at + 8, at + 9, at + 136, at + 137}});
    held.push_back({4, {at, at + 1, at + 8, at + 9}});
  }
  return held;
}

TEST(VulkanMatrixLayout, GivesTheOrderOfAThreadsElements) {
  EXPECT_EQ(layout_from(nvidia_layout(), 8), (MatrixLayout{8, 0x76325410, 0x3210}));
}

TEST(VulkanMatrixLayout, IsUnknownIfOneThreadDiffers) {
  std::vector<HeldElements> held = nvidia_layout();
  std::swap(held[21].places[0], held[21].places[2]);
  EXPECT_FALSE(layout_from(held, 8));
}

TEST(VulkanMatrixLayout, IsUnknownIfAThreadHasAWholeRow) {
  std::vector<HeldElements> held(64, {16, {}});
  for (uint i = 0; i < 64; ++i) {
    for (uint e = 0; e < 16; ++e) held[i].places[e] = i / 2 % 16 * 16 + e;
  }
  EXPECT_FALSE(layout_from(held, 16));
}

}  // namespace
}  // namespace lanner::vulkan
