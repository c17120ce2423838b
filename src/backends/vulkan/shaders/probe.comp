#version 460
// Measures a ceiling: reads `quads` of memory, or does `rounds` of kChains independent products.

#include "common.glsl"

layout(push_constant) uniform Arguments { ProbeArguments p; };
layout(constant_id = 3) const uint kChains = 8;
layout(constant_id = 4) const uint kFragment = 16;

void main() {
  const uint threads = gl_NumWorkGroups.x * kThreads;
  uvec4 bits = uvec4(0);
  for (uint i = gl_GlobalInvocationID.x; i + 3 * threads < p.quads; i += 4 * threads) {
    UNROLLED for (uint j = 0; j < 4; ++j) bits ^= Quads(p.memory).at[i + j * threads];
  }
  const float seed = float((bits.x ^ bits.y ^ bits.z ^ bits.w) % 3) / 4;
  float total = 0;
#ifdef COOPERATIVE
  const FRAGMENT(float16_t, A) a = FRAGMENT(float16_t, A)(seed);
  const FRAGMENT(float16_t, B) b = FRAGMENT(float16_t, B)(seed);
  FRAGMENT(float, Accumulator) sums[kChains];
  UNROLLED for (uint j = 0; j < kChains; ++j) sums[j] = FRAGMENT(float, Accumulator)(float(j));
  for (uint i = 0; i < p.rounds; ++i) {
    UNROLLED for (uint j = 0; j < kChains; ++j) sums[j] = coopMatMulAdd(a, b, sums[j]);
  }
  UNROLLED for (uint j = 0; j < kChains; ++j) {
    UNROLLED for (int e = 0; e < sums[0].length(); ++e) total += sums[j][e];
  }
#else
  float sums[kChains];
  UNROLLED for (uint j = 0; j < kChains; ++j) sums[j] = float(j);
  for (uint i = 0; i < p.rounds; ++i) {
    UNROLLED for (uint j = 0; j < kChains; ++j) sums[j] = fma(sums[j], seed, seed);
  }
  UNROLLED for (uint j = 0; j < kChains; ++j) total += sums[j];
#endif
  if (total + seed < 0) Floats(p.memory).at[0] = total;  // never, but the compiler cannot tell
}
