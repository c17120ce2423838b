#pragma once

#include <cmath>
#include <cstdint>

#include "base/portable.h"

// Sampling noise is a hash of (seed, position, token), so it does not depend on the batch, and
// tokens can be visited in any order.

namespace lanner {

LANNER_PORTABLE uint64_t mix_bits(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// `position` is that of the row whose logits are sampled.
LANNER_PORTABLE uint64_t noise_key(uint64_t seed, int position) {
  return mix_bits(mix_bits(seed) + 0x9e3779b97f4a7c15 * (static_cast<uint64_t>(position) + 1));
}

// The seed whose noise at any position is that of `seed` so many positions later.
inline uint64_t shifted_seed(uint64_t seed, int positions) {
  uint64_t x = mix_bits(seed) + 0x9e3779b97f4a7c15 * static_cast<uint64_t>(int64_t{positions});
  // Undoes mix_bits, with the inverses of its factors.
  x = (x ^ x >> 31 ^ x >> 62) * 0x319642b2d24d8ec3;
  x = (x ^ x >> 27 ^ x >> 54) * 0x96de1b173f119089;
  return x ^ x >> 30 ^ x >> 60;
}

LANNER_PORTABLE uint32_t noise_bits(uint64_t key, int token) {
  return static_cast<uint32_t>(mix_bits(key + static_cast<uint64_t>(token)) >> 32);
}

// Standard Gumbel noise, within (-2.9, kMaxNoise). The large values decide which token wins, so
// they come from the uniform numbers near 0, where floats are dense.
inline constexpr float kMaxNoise = 23;
LANNER_PORTABLE float gumbel_noise(uint64_t key, int token) {
  const uint32_t bits = noise_bits(key, token);
  const float uniform = fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 0x1.fffffep-1F);
  return -logf(-log1pf(-uniform));
}

}  // namespace lanner
