#pragma once

#include "backends/cpu/kernels/simd.h"

namespace lanner::cpu::LANNER_ISA {

// Adding this rounds a small float to an integer, which then sits in the sum's low bits.
inline constexpr float kRounder = 0x1.8p23F;

LANNER_INLINE Floats abs(Floats x) { return as<Floats>(as<Words>(x) & 0x7fffffff); }
LANNER_INLINE Floats clamp(Floats x, float limit) {
  return min(splat(limit), max(splat(-limit), x));
}

// For x up to 88, within 3e-7 of the result. It is 0 below -80, so that no product with it is
// subnormal, which some processors take a hundred cycles over.
LANNER_INLINE Floats exp(Floats x) {
  const Floats rounded = mul_add(x, splat(1.44269504F), splat(kRounder));
  const Floats twos = rounded - kRounder;
  const Floats rest = mul_add(twos, splat(2.12194440e-4F), mul_add(twos, splat(-0.693359375F), x));
  constexpr float kSeries[] = {1.F / 120, 1.F / 24, 1.F / 6, 0.5F, 1, 1};
  Floats sum = splat(1.F / 720);
  LANNER_UNROLL for (const float term : kSeries) sum = mul_add(sum, rest, splat(term));
  return x < -80 ? Floats{} : sum * as<Floats>((as<Words>(rounded) + 127) << 23);
}

LANNER_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(min(splat(80.F), -x))); }

LANNER_INLINE Floats softcap(Floats x, float limit) {
  const Floats t = x * (1 / limit), square = t * t;
  // Near 0, the form with exp would lose its digits to cancellation.
  const Floats series =
      mul_add(mul_add(splat(-17.F / 315), square, splat(2.F / 15)), square, splat(-1.F / 3));
  return square < 0.03F ? mul_add(x * square, series, x) : (2 * sigmoid(2 * t) - 1) * limit;
}

// The normal distribution's, by formula 7.1.26 of Abramowitz and Stegun: within 1e-7.
LANNER_INLINE Floats cumulative_normal(Floats x) {
  const Floats z = abs(x) * 0.70710678F, t = 1 / mul_add(z, splat(0.3275911F), splat(1.F));
  constexpr float kTerms[] = {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F};
  Floats sum = splat(1.061405429F);
  LANNER_UNROLL for (const float term : kTerms) sum = mul_add(sum, t, splat(term));
  const Floats tail = 0.5F * sum * t * exp(-z * z);
  return x < 0 ? tail : 1 - tail;
}

LANNER_INLINE void store_bf16(Floats value, void* to) {
  using Narrow [[gnu::vector_size(kLanes * 2)]] = uint16_t;
  const auto bits = as<Words>(value);
  store(__builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Narrow), to);
}

// A group of columns, of which those from `count` on are zero.
struct Group {
  static constexpr int kVectors = kGroupColumns / kLanes;
  Floats vectors[kVectors];

  LANNER_INLINE Group(const float* from, int count) {
    LANNER_UNROLL for (int v = 0; v < kVectors; ++v) {
      vectors[v] = load_up_to(from + v * kLanes, count - v * kLanes);
    }
  }

  // Rounds to multiples of the scale that it returns, from -127 to 127.
  LANNER_INLINE float quantize(Ints (&codes)[kVectors]) const {
    Floats largest = splat(1e-30F);
    LANNER_UNROLL for (const Floats vector : vectors) largest = max(largest, abs(vector));
    const float reach = max_lane(largest);
    LANNER_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats rounded = mul_add(vectors[v], splat(127 / reach), splat(kRounder));
      codes[v] = as<Ints>(as<Words>(rounded) - as<uint32_t>(kRounder));
    }
    return reach * (1.F / 127);
  }
};

}  // namespace lanner::cpu::LANNER_ISA
