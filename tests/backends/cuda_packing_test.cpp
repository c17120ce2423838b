// The sizes of CUDA's packings, which need no card.

#include <gtest/gtest.h>

#include "backends/cuda/kernels/weights/packings.h"
#include "backends/suite/sketch.h"

namespace lanner::cuda {
namespace {

constexpr int kPackedColumns = 4096;

double share_of_file(const Encoding& encoding, bool compact) {
  const Packing packing = packing_for(encoding, compact);
  const int chunks = kPackedColumns / kChunkColumns;
  const int tile = chunks * packing.chunk_bytes + packing.blocks(chunks) * 32 * packing.block_words;
  return tile / static_cast<double>(kTileRows * encoding.row_bytes(kPackedColumns));
}

TEST(Packing, IsCompactOnRequestAndAlwaysBelowFourBits) {
  for (const auto& [name, encoding] : suite::every_encoding()) {
    EXPECT_LE(share_of_file(encoding, true), 1.05) << name;
    if (encoding.row_bytes(kPackedColumns) < kPackedColumns / 2) {
      EXPECT_LE(share_of_file(encoding, false), 1.05) << name;
    }
  }
}

TEST(Packing, FourBitIntegersShareTheTunedLoops) {
  EXPECT_EQ(packing_for({Format::INT4, {128, Format::BF16}}, false).layout,
            packing_for(Format::Q4_0, false).layout);
  EXPECT_EQ(packing_for({Format::INT4, {128, Format::F16, true}}, false).layout,
            packing_for(Format::Q4_1, false).layout);
}

}  // namespace
}  // namespace lanner::cuda
