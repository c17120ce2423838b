#include "base/half.h"

#include <gtest/gtest.h>

#include <cmath>

namespace lanner {
namespace {

// IEEE 754's definition, for a positive number.
float defined_value(int bits, int fraction_bits, int bias) {
  const int exponent = bits >> fraction_bits, fraction = bits & ((1 << fraction_bits) - 1);
  const int leading = exponent > 0 ? 1 << fraction_bits : 0;
  return std::ldexp(static_cast<float>(leading + fraction),
                    std::max(exponent, 1) - bias - fraction_bits);
}

void check_every_value(float (*widen)(uint16_t), uint16_t (*narrow)(float), int fraction_bits,
                       int bias) {
  const int infinity = (2 * bias + 1) << fraction_bits;
  for (int bits = 0; bits < infinity; ++bits) {
    const float value = defined_value(bits, fraction_bits, bias);
    ASSERT_EQ(widen(bits), value);
    ASSERT_EQ(widen(bits | 0x8000), -value);
    ASSERT_EQ(narrow(value), bits);
    ASSERT_EQ(narrow(-value), bits | 0x8000);
    const int exponent = std::max(bits >> fraction_bits, 1) - bias;
    const float halfway = value + std::ldexp(0.5F, exponent - fraction_bits);
    ASSERT_EQ(narrow(std::nextafter(halfway, 0.0F)), bits);
    ASSERT_EQ(narrow(halfway), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(halfway, INFINITY)), bits + 1);
  }
  EXPECT_EQ(widen(infinity), INFINITY);
  EXPECT_EQ(narrow(INFINITY), infinity);
  EXPECT_TRUE(std::isnan(widen(narrow(NAN))));
}

TEST(Half, F16RoundsToNearestEven) { check_every_value(f16_to_float, float_to_f16, 10, 15); }
TEST(Half, Bf16RoundsToNearestEven) { check_every_value(bf16_to_float, float_to_bf16, 7, 127); }

}  // namespace
}  // namespace lanner
