// The op suite checks what packed weights decode to. This checks the room that they take.

#include "backends/vulkan/packing.h"

#include <gtest/gtest.h>

#include "backends/suite/sketch.h"
#include "backends/vulkan/shaders/product_interface.h"

namespace lanner::vulkan {
namespace {

TEST(VulkanPacking, AddsAtMostATwentiethToTheFile) {
  for (const auto& [name, encoding] : suite::every_encoding()) {
    for (const int columns : {512, 4096}) {
      const Planes planes = encoding.planes(columns);
      // A checkpoint has four bits for a zero of four bits, where a row has a byte.
      const bool half_zeros = encoding.format == Format::INT4 && encoding.scaling.has_zeros;
      const int64_t row_bytes = half_zeros ? planes.zeros_at + planes.groups / 2 : planes.row_bytes;
      EXPECT_LE(100 * band_bytes(encoding, columns), 105 * row_bytes * kBandRows) << name;
    }
  }
}

}  // namespace
}  // namespace lanner::vulkan
