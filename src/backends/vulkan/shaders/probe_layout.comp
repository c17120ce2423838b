#version 460
// One subgroup writes 1 if its threads hold the elements that multiply_direct expects, or else 0.

#include "common.glsl"

layout(push_constant) uniform Arguments { ProbeArguments p; };

// 16 by 16 numbers in f16, each of which is its own place.
shared uint places[128];

void main() {
  for (uint i = THREAD; i < 128; i += kThreads) places[i] = packHalf2x16(vec2(2 * i, 2 * i + 1));
  barrier();
  coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA> a;
  coopmat<float16_t, gl_ScopeSubgroup, 16, 8, gl_MatrixUseB> b;
  coopMatLoad(a, places, 0, 8, kByRows);
  coopMatLoad(b, places, 0, 8, kByColumns);
  const uint first = gl_SubgroupInvocationID / 4 * 16 + gl_SubgroupInvocationID % 4 * 2;
  bool expected = a.length() == 8 && b.length() == 4;
  UNROLLED for (int e = 0; e < a.length(); ++e) {
    expected = expected && uint(a[e]) == first + e % 2 + e / 2 % 2 * 128 + e / 4 * 8;
  }
  UNROLLED for (int e = 0; e < b.length(); ++e) {
    expected = expected && uint(b[e]) == first + e % 2 + e / 2 * 8;
  }
  expected = subgroupAll(expected);
  if (THREAD == 0) Words(p.memory).at[0] = expected ? 1 : 0;
}
