#version 460
// One subgroup writes which elements of multiply_direct's two matrices each of its threads holds.

#include "common.glsl"
#include "product_interface.h"

layout(push_constant) uniform Arguments { ProbeArguments p; };
POINTER(HeldElementLists, HeldElements, 4);

// 16 rows of 16 numbers in f16, each of which is its own place.
shared uvec4 places[32];

void main() {
  const vec4 first = vec4(8 * THREAD) + vec4(0, 1, 2, 3);
  places[THREAD] = to_f16(Piece(first, first + 4));
  barrier();
  coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA> weights;
  coopmat<float16_t, gl_ScopeSubgroup, 16, kDirectRows, gl_MatrixUseB> inputs;
  coopMatLoad(weights, places, 0, 2, kByRows);
  coopMatLoad(inputs, places, 0, 2, kByColumns);
  HeldElementLists lists = HeldElementLists(p.memory);
  const uint own = 2 * gl_SubgroupInvocationID;
  lists.at[own].count = weights.length();
  lists.at[own + 1].count = inputs.length();
  UNROLLED for (int e = 0; e < weights.length(); ++e) {
    lists.at[own].places[e % kMostHeld] = uint(float(weights[e]));
  }
  UNROLLED for (int e = 0; e < inputs.length(); ++e) {
    lists.at[own + 1].places[e % kMostHeld] = uint(float(inputs[e]));
  }
}
