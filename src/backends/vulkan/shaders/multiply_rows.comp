#version 460
// Products for a few rows, which are bound by reading the weights once. A workgroup has `height`
// outputs, and `slices` threads for each, which take its chunks in turns and keep kDepth of them
// in flight. The first are asked for before anything else, and arrive while the rows are staged in
// shared memory: times the norm's gain, and with kInBytes, as int8 with a scale for each
// chunk. The norm's factor is applied to the sums.
//
// A thread adds its chunks in order, then the slices are added in order. Neither depends on kRows,
// so a row has the same bits in any batch.

#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#include "common.glsl"
#include "product.glsl"

layout(constant_id = 7) const uint kRows = 1;  // at most 4
layout(constant_id = 8) const uint kDepth = 2;  // at most 2: on an H200, 4 was slower
layout(constant_id = 9) const uint kStagedChunks = 128;  // of each row; at least kDepth * slices
layout(constant_id = 10) const bool kInBytes = true;       // only for quantized weights

const uint kQuadsInChunk = kInBytes ? 2 : 8;
shared uvec4 staged[kRows * kStagedChunks * kQuadsInChunk];
// The scale of a chunk's integers, and the sums of its halves.
shared vec4 staged_scales[kInBytes ? kRows * kStagedChunks : 1];
shared vec4 subgroup_squares[kSubgroups];
shared float partial_sums[kThreads], totals[kThreads];

int add_byte_dot(int sum, uint a, uint b) {
#ifdef INTEGER_DOT
  return sum + dotPacked4x8EXT(int(a), int(b));
#else
  const ivec4 products = signed_bytes(a) * signed_bytes(b);
  return sum + products.x + products.y + products.z + products.w;
#endif
}

// Four neighbouring threads stage one chunk, which is the `place`-th in shared memory.
void stage(Piece x, uint place) {
  const uint piece = THREAD % 4;
  if (!kInBytes) {
    staged[8 * place + 2 * piece] = floatBitsToUint(x[0]);
    staged[8 * place + 2 * piece + 1] = floatBitsToUint(x[1]);
    return;
  }
  float largest = largest_magnitude(x);
  largest = max(largest, subgroupShuffleXor(largest, 1));
  largest = max(largest, subgroupShuffleXor(largest, 2));
  precise const float scale = largest * (1.0 / 127), inverse = 127 / max(largest, 1e-30);
  // Adding 1.5 * 2^23 rounds, and leaves the integer in the low bits.
  const Piece rounded = add_scaled(kZeros + 12582912.0, x, inverse);
  const uvec2 bytes = uvec2(pack_bytes(floatBitsToInt(rounded[0].xzyw)),
                            pack_bytes(floatBitsToInt(rounded[1].xzyw)));
  const uvec2 next = subgroupShuffleXor(bytes, 1);
  int sum = add_byte_dot(add_byte_dot(0, bytes.x, 0x01010101u), bytes.y, 0x01010101u);
  sum += subgroupShuffleXor(sum, 1);
  const int other_sum = subgroupShuffleXor(sum, 2);
  if (piece % 2 == 0) staged[2 * place + piece / 2] = uvec4(bytes, next);
  if (piece == 0) staged_scales[place] = vec4(scale, scale * vec2(sum, other_sum), 0);
}

void add_floats(Chunk chunk, Scales scales, uint index, inout vec4 sums) {
  UNROLLED for (uint i = 0; i < 4; ++i) {
    const Piece weights = floats_of(chunk, scales, i);
    UNROLLED for (uint r = 0; r < kRows; ++r) {
      const uint at = 8 * (r * kStagedChunks + index) + 2 * i;
      const Piece x = Piece(uintBitsToFloat(staged[at]), uintBitsToFloat(staged[at + 1]));
      sums[r] = add_dot(sums[r], weights, x);
    }
  }
}

void add_bytes(Chunk chunk, Scales scales, uint index, inout vec4 sums) {
  const uvec4 bytes[2] = {uvec4(bytes_of(chunk, 0), bytes_of(chunk, 1)),
                          uvec4(bytes_of(chunk, 2), bytes_of(chunk, 3))};
  precise const vec2 offset = fma(scales.scale, vec2(float(kZero)), scales.offset);
  const bool has_offset = kZero != 0 || kScales == kF16ScaleAndMinimum || kTwoLevels;
  UNROLLED for (uint r = 0; r < kRows; ++r) {
    const uint place = r * kStagedChunks + index;
    const vec4 x_scales = staged_scales[place];
    precise float sum = sums[r];
    int products = 0;
    UNROLLED for (uint side = 0; side < 2; ++side) {
      const uvec4 x = staged[2 * place + side];
      UNROLLED for (uint i = 0; i < 4; ++i) products = add_byte_dot(products, bytes[side][i], x[i]);
      if (kScalesByHalves || side == 1) {
        sum = fma(float(products), scales.scale[side] * x_scales.x, sum);
        products = 0;
      }
      if (has_offset) sum = fma(-offset[side], x_scales[1 + side], sum);
    }
    sums[r] = sum;
  }
}

void main() {
  const uint first_row = gl_WorkGroupID.x * kRows, first_output = gl_WorkGroupID.y * p.height;
  const uint rows = kRows == 1 ? 1 : min(kRows, p.rows - first_row);
  uint expert = 0;
  if (p.routing != 0) {
    expert = Words(p.routing).at[first_row + first_row / p.experts_per_row * p.experts_per_row];
    if (expert == kAbsentExpert) return;
  }
  const uint chunks = chunk_count(), slice = THREAD / p.height;
  const uint own_output = first_output + THREAD % p.height;
  const WeightRow weights = output_row(expert, own_output);

  uint next = slice < p.slices && own_output < p.outputs ? slice : chunks;
  Chunk in_flight[2];
  UNROLLED for (uint d = 0; d < kDepth; ++d) {
    if (next + d * p.slices < chunks) load_chunk(weights, next + d * p.slices, in_flight[d]);
  }

  const uint turn = kDepth * p.slices, segment = kStagedChunks / turn * turn;
  vec4 sums = vec4(0), squares = vec4(0);
  uint piece = THREAD;
  for (uint start = 0; start < chunks; start += segment) {
    const uint end = min(start + segment, chunks);
    if (start != 0) barrier();
    for (; piece < 4 * end; piece += kThreads) {
      const Piece gain = load_gain(p.gain, 8 * piece);
      ROLLED for (uint r = 0; r < rows; ++r) {
        const uint row = (first_row + r) / p.source_repeats;
        const Piece x = load_piece(row_at(p.source, row, p.source_stride), 8 * piece, p.inputs);
        squares += mix(vec4(0), vec4(add_dot(0, x, x)), equal(uvec4(r), uvec4(0, 1, 2, 3)));
        precise const Piece scaled = matrixCompMult(x, gain);
        stage(scaled, r * kStagedChunks + piece / 4 - start);
      }
    }
    barrier();
    for (; next < end; next += turn) {
      UNROLLED for (uint d = 0; d < kDepth; ++d) {
        const uint index = next + d * p.slices;
        if (index < chunks) {
          const Scales scales = scales_of(in_flight[d], weights);
          if (kInBytes) {
            add_bytes(in_flight[d], scales, index - start, sums);
          } else {
            add_floats(in_flight[d], scales, index - start, sums);
          }
        }
        if (index + turn < chunks) load_chunk(weights, index + turn, in_flight[d]);
      }
    }
  }

  if (p.epsilon != kNoNorm) {
    UNROLLED for (uint r = 0; r < kRows; ++r) squares[r] = subgroupAdd(squares[r]);
    if (gl_SubgroupInvocationID == 0) subgroup_squares[gl_SubgroupID] = squares;
  }
  ROLLED for (uint r = 0; r < rows; ++r) {
    partial_sums[THREAD] = sums[r];
    barrier();
    if (gl_SubgroupID * kLanes < p.height) {
      precise float total = 0, square = 0;
      for (uint s = 0; s < p.slices; ++s) total += partial_sums[s * p.height + THREAD % p.height];
      if (p.epsilon != kNoNorm) {
        for (uint i = gl_SubgroupInvocationID; i < kSubgroups; i += kLanes) {
          square += subgroup_squares[i][r];
        }
        total *= inversesqrt(subgroupAdd(square) / float(p.inputs) + p.epsilon);
      }
      totals[THREAD] = total;
    }
    barrier();
    if (8 * THREAD < p.height) {
      Piece y;
      UNROLLED for (uint i = 0; i < 8; ++i) y[i / 4][i % 4] = totals[8 * THREAD + i];
      finish(first_row + r, expert, first_output + 8 * THREAD, y);
    }
  }
}
