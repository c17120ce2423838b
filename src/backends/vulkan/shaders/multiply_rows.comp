#version 460
// Products for a few rows, which are bound by reading the weights once. A workgroup has `height`
// outputs, and `slices` threads for each, which take its chunks in turns and keep kDepth of them
// in flight. The first are asked for before anything else, and arrive while the rows are staged in
// shared memory: times the norm's gain, and with kInBytes, as int8 with a scale for each
// chunk. The norm's factor is applied to the sums. The rows are staged, added up and finished side
// by side, since each of those steps takes little but a load's latency.
//
// A thread adds its chunks in order, then the slices are added in order. Neither depends on kRows,
// nor does the order of the norm's sum, so a row has the same bits in any batch.

#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#include "common.glsl"
#include "product.glsl"

layout(constant_id = 10) const uint kRows = 1;
layout(constant_id = 11) const uint kStagedChunks = 128;  // of each row; at least kDepth * slices
layout(constant_id = 12) const bool kInBytes = true;      // only for weights that are integers

const uint kDepth = kInBytes ? 2 : 1;  // on an H200, 4 was slower
const uint kQuads = kInBytes ? kQuadsOfBytes : kQuadsOfFloats, kFours = (kRows + 3) / 4;
const uint kSlicesAtOnce = kRows == 1 ? 8 : 4;
const uint kStagedQuads = kStagedChunks * kRows * kQuads, kSumQuads = kFours * kThreads;

// [chunk][row]: a quad of the integers' scale, their sums and the sum of squares, then the values.
// In the end it holds the threads' sums instead: [four rows][thread].
shared uvec4 pool[kStagedQuads > kSumQuads ? kStagedQuads : kSumQuads];
shared float shares_of_squares[kRows * kSquareSharers];  // in the end, the first is the factor

// The last threads see to the norm, since they are the likeliest to have no slice.
#define SHARER (kThreads - 1 - THREAD)

uint first_row;
vec4 sums[kFours];

int add_byte_dot(int sum, uint a, uint b) {
#ifdef INTEGER_DOT
  return sum + dotPacked4x8EXT(int(a), int(b));
#else
  const ivec4 products = signed_bytes(a) * signed_bytes(b);
  return sum + products.x + products.y + products.z + products.w;
#endif
}

// Four neighbouring threads stage one chunk, which starts at the quad `at`.
void stage(Piece raw, Piece gain, uint at) {
  const uint piece = THREAD % 4;
  precise float squares = 0;
  if (p.epsilon != kNoNorm) {
    squares = add_dot(0, raw, raw);
    squares += subgroupShuffleXor(squares, 1);
    squares += subgroupShuffleXor(squares, 2);
  }
  precise const Piece x = matrixCompMult(raw, gain);
  if (!kInBytes) {
    if (piece == 0) pool[at] = floatBitsToUint(vec4(squares));
    pool[at + 1 + 2 * piece] = floatBitsToUint(x[0]);
    pool[at + 2 + 2 * piece] = floatBitsToUint(x[1]);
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
  if (piece % 2 == 0) pool[at + 1 + piece / 2] = uvec4(bytes, next);
  if (!kScalesByHalves) sum += other_sum;
  if (piece == 0) pool[at] = floatBitsToUint(vec4(scale, scale * vec2(sum, other_sum), squares));
}

// Rows past the last repeat it.
void stage_chunks(uint start, uint end) {
  ROLLED for (uint place = THREAD / 4; place < (end - start) * kRows; place += kThreads / 4) {
    const uint column = (start + place / kRows) * kChunkColumns + THREAD % 4 * 8;
    const uint row =
        kRows == 1 ? first_row / p.source_repeats : min(first_row + place % kRows, p.rows - 1);
    // First, since it comes from further away, and nothing may wait between the two loads.
    const Piece gain = load_gain(p.gain, column);
    stage(load_piece(row_at(p.source, row, p.source_stride), column, p.inputs), gain,
          place * kQuads);
  }
}

// Each of a row's sharers adds the squares of every kSquareSharers-th chunk.
void add_squares(uint start, uint end) {
  const uint row = SHARER / kSquareSharers;
  precise float sum = start == 0 ? 0 : shares_of_squares[SHARER];
  for (uint c = (SHARER - start) % kSquareSharers; c < end - start; c += kSquareSharers) {
    sum += uintBitsToFloat(pool[(c * kRows + row) * kQuads].w);
  }
  shares_of_squares[SHARER] = sum;
}

void find_factor(uint row) {
  precise float squares = 0;
  UNROLLED for (uint i = 0; i < kSquareSharers; ++i) {
    squares += shares_of_squares[row * kSquareSharers + i];
  }
  shares_of_squares[row * kSquareSharers] = inversesqrt(squares / float(p.inputs) + p.epsilon);
}

void add_floats(Chunk chunk, uint first) {
  const Scales scales = scales_of(chunk);
  UNROLLED for (uint i = 0; i < 4; ++i) {
    const Piece weights = floats_of(chunk, scales, i);
    UNROLLED for (uint r = 0; r < kRows; ++r) {
      const uint at = first + r * kQuads + 1 + 2 * i;
      const Piece x = Piece(uintBitsToFloat(pool[at]), uintBitsToFloat(pool[at + 1]));
      sums[r / 4][r % 4] = add_dot(sums[r / 4][r % 4], weights, x);
    }
  }
}

void add_bytes(Chunk chunk, uint first) {
  const Scales scales = scales_of(chunk);
  const uvec4 bytes[2] = {uvec4(bytes_of(chunk, 0), bytes_of(chunk, 1)),
                          uvec4(bytes_of(chunk, 2), bytes_of(chunk, 3))};
  precise const vec2 offset = fma(scales.scale, vec2(scales.zero), scales.offset);
  UNROLLED for (uint r = 0; r < kRows; ++r) {
    const uint at = first + r * kQuads;
    const vec4 x_scales = uintBitsToFloat(pool[at]);
    precise float sum = sums[r / 4][r % 4];
    int products = 0;
    UNROLLED for (uint side = 0; side < 2; ++side) {
      const uvec4 x = pool[at + 1 + side];
      UNROLLED for (uint i = 0; i < 4; ++i) products = add_byte_dot(products, bytes[side][i], x[i]);
      if (kScalesByHalves || side == 1) {
        sum = fma(float(products), scales.scale[side] * x_scales.x, sum);
        if (kHasOffsets) sum = fma(-offset[side], x_scales[kScalesByHalves ? 1 + side : 1], sum);
        products = 0;
      }
    }
    sums[r / 4][r % 4] = sum;
  }
}

// Leaves each output's total where its first slice's sum was.
void add_slices() {
  barrier();
  UNROLLED for (uint f = 0; f < kFours; ++f) pool[f * kThreads + THREAD] = floatBitsToUint(sums[f]);
  barrier();
  if (p.epsilon != kNoNorm && SHARER < kRows) find_factor(SHARER);
  for (uint i = THREAD; i < kFours * p.height; i += kThreads) {
    const uint at = kFours == 1 ? i : i / p.height * kThreads + i % p.height;
    precise vec4 total = vec4(0);
    // Several at a time, so that their loads overlap.
    ROLLED for (uint first = 0; first < p.slices; first += kSlicesAtOnce) {
      UNROLLED for (uint j = 0; j < kSlicesAtOnce; ++j) {
        const uint s = first + j;
        const vec4 sum = uintBitsToFloat(pool[at + min(s, p.slices - 1) * p.height]);
        total += mix(vec4(0), sum, bvec4(s < p.slices));
      }
    }
    pool[at] = floatBitsToUint(total);
  }
  barrier();
}

void finish_piece(uint r, uint expert, uint column) {
  precise Piece y;
  UNROLLED for (uint i = 0; i < 8; ++i) {
    y[i / 4][i % 4] = uintBitsToFloat(pool[r / 4 * kThreads + column + i][r % 4]);
  }
  if (p.epsilon != kNoNorm) y *= shares_of_squares[r * kSquareSharers];
  finish(first_row + r, expert, gl_WorkGroupID.y * p.height + column, y);
}

void main() {
  first_row = gl_WorkGroupID.x * kRows;
  uint expert = 0;
  if (kRows == 1 && p.routing != 0) {
    expert = Words(p.routing).at[first_row + first_row / p.experts_per_row * p.experts_per_row];
    if (expert == kAbsentExpert) return;
  }
  const uint chunks = chunk_count(), slice = THREAD / p.height;
  const uint own_output = gl_WorkGroupID.y * p.height + THREAD % p.height;
  const WeightRow weights = output_row(expert, own_output);

  uint next = slice < p.slices && own_output < p.outputs ? slice : chunks;
  Chunk in_flight[2];
  UNROLLED for (uint d = 0; d < kDepth; ++d) {
    if (next + d * p.slices < chunks) load_chunk(weights, next + d * p.slices, in_flight[d]);
  }
  share_grid(p.grid);

  const uint turn = kDepth * p.slices, segment = kStagedChunks / turn * turn;
  UNROLLED for (uint f = 0; f < kFours; ++f) sums[f] = vec4(0);
  for (uint start = 0; start < chunks; start += segment) {
    const uint end = min(start + segment, chunks);
    if (start != 0) barrier();
    stage_chunks(start, end);
    barrier();
    if (p.epsilon != kNoNorm && SHARER < kRows * kSquareSharers) add_squares(start, end);
    for (; next < end; next += turn) {
      UNROLLED for (uint d = 0; d < kDepth; ++d) {
        const uint index = next + d * p.slices, first = (index - start) * kRows * kQuads;
        if (index < chunks) {
          if (kInBytes) {
            add_bytes(in_flight[d], first);
          } else {
            add_floats(in_flight[d], first);
          }
        }
        if (index + turn < chunks) load_chunk(weights, index + turn, in_flight[d]);
      }
    }
  }

  add_slices();
  const uint rows = kRows == 1 ? 1 : min(kRows, p.rows - first_row), pieces = p.height / 8;
  if (THREAD < rows * pieces) {
    const uint r = kRows == 1 ? 0 : THREAD / pieces;
    finish_piece(r, expert, 8 * (THREAD - r * pieces));
  }
}
