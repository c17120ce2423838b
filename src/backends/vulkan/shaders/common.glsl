// What every shader starts with. Memory is reached through addresses, with no descriptors.
// Workgroups are one-dimensional and made of full subgroups, of any size from 4.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#ifdef COOPERATIVE
#define F16_ARITHMETIC
#endif
#ifdef F16_ARITHMETIC
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif
#ifdef COOPERATIVE
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_vote : require
#endif

#include "interface.h"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint kThreads = 64;
layout(constant_id = 2) const uint kLanes = 32;
const uint kSubgroups = kThreads / kLanes;
#define THREAD gl_LocalInvocationIndex
#define UNROLLED [[unroll]]
#define ROLLED [[dont_unroll]]

#define POINTER(Name, Type, alignment) \
  layout(buffer_reference, std430, buffer_reference_align = alignment) buffer Name { Type at[]; }
POINTER(Floats, float, 4);
POINTER(Words, uint, 4);
POINTER(WordPairs, uvec2, 8);
POINTER(Quads, uvec4, 16);
POINTER(Vectors, vec4, 16);
POINTER(Addresses, Address, 8);
POINTER(RowInfos, RowInfo, 8);

#define INFINITY uintBitsToFloat(0x7f800000u)

#ifdef COOPERATIVE
#define FRAGMENT(Type, use) coopmat<Type, gl_ScopeSubgroup, kFragment, kFragment, gl_MatrixUse##use>
const int kByRows = gl_CooperativeMatrixLayoutRowMajor;
const int kByColumns = gl_CooperativeMatrixLayoutColumnMajor;

// Subgroups of 8 with these matrices are lavapipe's. They are one vector, which needs no barrier,
// and it would take a subgroup's barrier for the whole workgroup's.
void sync_subgroup() {
  if (kLanes > 8) {
    subgroupBarrier();
  } else {
    subgroupMemoryBarrierShared();
  }
}
#endif

uint ceil_div(uint value, uint divisor) { return (value + divisor - 1) / divisor; }

Address row_at(Address first, uint row, uint stride) { return first + Address(row) * (4 * stride); }

// Eight consecutive floats of a row: what a thread usually handles.
#define Piece mat2x4
const Piece kZeros = Piece(vec4(0), vec4(0));

// The columns from `first`, a multiple of 8. Those from `width` on read as 0 and are not written.
Piece load_piece(Address row, uint first, uint width) {
  if (first + 8 <= width && (uint(row) & 15) == 0) {
    Vectors vectors = Vectors(row + 4 * first);
    return Piece(vectors.at[0], vectors.at[1]);
  }
  Piece piece = kZeros;
  ROLLED for (uint i = first; i < min(first + 8, width); ++i) {
    const vec4 x = vec4(Floats(row).at[i]);
    piece[0] = mix(piece[0], x, equal(uvec4(i - first), uvec4(0, 1, 2, 3)));
    piece[1] = mix(piece[1], x, equal(uvec4(i - first), uvec4(4, 5, 6, 7)));
  }
  return piece;
}

// The same of a norm's gain, which is aligned and padded, or ones if there is none.
Piece load_gain(Address gain, uint first) {
  if (gain == 0) return kZeros + 1;
  return Piece(Vectors(gain).at[first / 4], Vectors(gain).at[first / 4 + 1]);
}

void store_four(Address row, uint first, uint width, vec4 four) {
  if (first + 4 <= width && (uint(row) & 15) == 0) {
    Vectors(row + 4 * first).at[0] = four;
  } else {
    ROLLED for (uint i = first; i < min(first + 4, width); ++i) Floats(row).at[i] = four[i % 4];
  }
}

void store_piece(Address row, uint first, uint width, Piece piece) {
  store_four(row, first, width, piece[0]);
  store_four(row, first + 4, width, piece[1]);
}

// sum + a.b, in an order that no compiler may change.
float add_dot(float sum, vec4 a, vec4 b) {
  precise float result = fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
  return result;
}

float add_dot(float sum, Piece a, Piece b) { return add_dot(add_dot(sum, a[0], b[0]), a[1], b[1]); }

Piece add_scaled(Piece sum, Piece piece, float factor) {
  precise Piece result =
      Piece(fma(piece[0], vec4(factor), sum[0]), fma(piece[1], vec4(factor), sum[1]));
  return result;
}

float largest_magnitude(Piece piece) {
  const vec4 four = max(abs(piece[0]), abs(piece[1]));
  return max(max(four.x, four.y), max(four.z, four.w));
}

// Lavapipe makes a load that all lanes share even when none of them is active, as in a loop with no
// turns. So its index must be in range then too.
int last_before(int end) { return max(end - 1, 0); }

const float kLargestF16 = 65504;

uvec4 to_f16(Piece x) {
  return uvec4(packHalf2x16(x[0].xy), packHalf2x16(x[0].zw), packHalf2x16(x[1].xy),
               packHalf2x16(x[1].zw));
}

uvec4 to_f16_saturating(Piece x) {
  return to_f16(
      Piece(clamp(x[0], -kLargestF16, kLargestF16), clamp(x[1], -kLargestF16, kLargestF16)));
}

Piece from_f16(uvec4 bits) {
  return Piece(unpackHalf2x16(bits.x), unpackHalf2x16(bits.y), unpackHalf2x16(bits.z),
               unpackHalf2x16(bits.w));
}

Piece from_bf16(uvec4 bits) {
  const vec4 even = uintBitsToFloat(bits << 16), odd = uintBitsToFloat(bits & 0xffff0000u);
  return Piece(even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w);
}

uint pack_bytes(ivec4 four) {
  const uvec4 bytes = uvec4(four) & 255;
  return bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
}

ivec4 signed_bytes(uint word) { return ivec4(uvec4(word) << uvec4(24, 16, 8, 0)) >> 24; }

// The built-in one may overflow, or have only 11 good bits.
vec4 exact_tanh(vec4 x) { return 1 - 2 / (exp(2 * clamp(x, -20, 20)) + 1); }
