#include "backends/vulkan/matrix_layout.h"

#include <gtest/gtest.h>

namespace lanner::vulkan {
namespace {

// As an H200 reports it.
std::vector<HeldElements> nvidia_layout() {
  std::vector<HeldElements> held;
  for (uint lane = 0; lane < 32; ++lane) {
    const uint at = lane / 4 * 16 + lane % 4 * 2;
    held.push_back({8, {at, at + 1, at + 8, at + 9, at + 128, at + 129, at + 136, at + 137}});
    held.push_back({4, {at, at + 1, at + 8, at + 9}});
  }
  return held;
}

TEST(VulkanMatrixLayout, GivesTheOrderOfAThreadsElements) {
  std::vector<HeldElements> held = nvidia_layout();
  EXPECT_EQ(layout_from(held), (MatrixLayout{0x76543210, 0x3210}));
  for (size_t i = 0; i < held.size(); i += 2) {
    std::swap(held[i].places[2], held[i].places[4]);
  }
  EXPECT_EQ(layout_from(held), (MatrixLayout{0x76523410, 0x3210}));
}

TEST(VulkanMatrixLayout, IsUnknownIfOneThreadDiffers) {
  std::vector<HeldElements> held = nvidia_layout();
  std::swap(held[21].places[0], held[21].places[2]);
  EXPECT_FALSE(layout_from(held));
}

TEST(VulkanMatrixLayout, IsUnknownIfAThreadHasAWholeRow) {
  std::vector<HeldElements> held(64, {16, {}});
  for (uint i = 0; i < 64; ++i) {
    for (uint e = 0; e < kMostHeld; ++e) held[i].places[e] = i / 2 % 16 * 16 + e;
  }
  EXPECT_FALSE(layout_from(held));
}

}  // namespace
}  // namespace lanner::vulkan
