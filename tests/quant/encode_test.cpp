#include "quant/encode.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

namespace lanner {
namespace {

using Floats = std::vector<float>;

// The root-mean-square error of the best uniform grid for a normal distribution, as a share of its
// spread (Max, 1960). Scales that adapt to each group must beat it.
const std::pair<Format, double> kBounds[] = {
    {Format::Q8_0, 0.0094}, {Format::Q6_K, 0.0323},   {Format::Q5_0, 0.0591},
    {Format::Q5_1, 0.0591}, {Format::Q5_K, 0.0591},   {Format::Q4_0, 0.1075},
    {Format::Q4_K, 0.1075}, {Format::IQ4_NL, 0.1075}, {Format::IQ4_XS, 0.1075},
};

Floats normal_values(int count, float spread) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, spread);
  Floats values(count);
  for (float& value : values) value = normal(random);
  return values;
}

std::vector<std::byte> encoded(Format format, std::span<const float> values) {
  std::vector<std::byte> blocks(bytes_for(format, std::ssize(values)), std::byte{0xff});
  encode(format, values, blocks);
  return blocks;
}

Floats round_trip(Format format, const Floats& values) {
  Floats decoded(values.size());
  decode(format, encoded(format, values), decoded);
  return decoded;
}

double relative_error(Format format, const Floats& values) {
  const Floats decoded = round_trip(format, values);
  double error = 0, total = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    error += std::pow(decoded[i] - values[i], 2);
    total += std::pow(values[i], 2);
  }
  return std::sqrt(error / total);
}

TEST(Encode, BeatsTheBestFixedGridAtAnySpread) {
  for (const auto& [format, bound] : kBounds) {
    for (const float spread : {1e-4F, 0.02F, 1e4F}) {
      EXPECT_LT(relative_error(format, normal_values(2048, spread)), bound)
          << info(format).name << " " << spread;
    }
  }
}

TEST(Encode, KeepsAwkwardBlocks) {
  Floats spike(256), one_sided = normal_values(256, 1);
  spike[77] = kLargestEncodable;
  for (float& value : one_sided) value = std::abs(value);
  for (const auto& [format, bound] : kBounds) {
    SCOPED_TRACE(info(format).name);
    EXPECT_EQ(round_trip(format, Floats(256)), Floats(256));
    for (const float value : round_trip(format, Floats(256, 1e-40F)))
      ASSERT_LT(std::abs(value), 1e-7F);
    for (const Floats& values : {spike, one_sided, Floats(256, 0.3F), Floats(256, -0.3F)}) {
      EXPECT_LT(relative_error(format, values), bound);
    }
  }
}

TEST(Encode, GivesABlockTheSameBytesAloneAsAmongOthers) {
  const Floats values = normal_values(5 * 256, 1);
  for (const auto& [format, bound] : kBounds) {
    std::vector<std::byte> one_by_one;
    for (size_t first = 0; first < values.size(); first += info(format).block_weights) {
      const auto block =
          encoded(format, std::span(values).subspan(first, info(format).block_weights));
      one_by_one.insert(one_by_one.end(), block.begin(), block.end());
    }
    EXPECT_EQ(one_by_one, encoded(format, values)) << info(format).name;
  }
}

TEST(Encode, NeverWritesMinus128InQ8) {
  const auto blocks = encoded(Format::Q8_0, normal_values(8192, 1));
  for (size_t i = 0; i < blocks.size(); ++i)
    ASSERT_TRUE(i % 34 < 2 || blocks[i] != std::byte{0x80});
}

}  // namespace
}  // namespace lanner
