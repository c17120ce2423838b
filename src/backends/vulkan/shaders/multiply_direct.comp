#version 460
// Products whose weights are decoded straight into cooperative matrices, with no trip through
// shared memory. That takes knowing which thread holds which element. It is for layouts like
// NVIDIA's: four neighbouring threads share rows g and g + 8 of the weights and row g of the
// inputs, and each has the same four columns in all three. matrix_layout.cpp finds the elements'
// order.
//
// A sum may take its columns in any order, so each of those four threads loads whole chunks of its
// own, and a step is four chunks. A subgroup has kBands bands of outputs and a slice of the steps,
// and a workgroup has `slices` subgroups for each of its `height` outputs. Cutting a narrow
// matrix's columns among workgroups too gained nothing on an H200.

#include "common.glsl"
#include "product.glsl"

layout(constant_id = 10) const uint kBands = 2;
layout(constant_id = 11) const uint kDown = 1;   // matrices of inputs
layout(constant_id = 12) const uint kAhead = 4;  // pieces of the inputs in flight; divides 4
// A nibble for each element: 4 if it is in the thread's second row, plus which of its columns.
layout(constant_id = 13) const uint kWeightOrder = 0x76543210;
layout(constant_id = 14) const uint kInputOrder = 0x3210;

#define Weights coopmat<float16_t, gl_ScopeSubgroup, kBandRows, 16, gl_MatrixUseA>
#define Inputs coopmat<float16_t, gl_ScopeSubgroup, 16, kDirectRows, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, kBandRows, kDirectRows, gl_MatrixUseAccumulator>
#define LANE gl_SubgroupInvocationID
#define EACH_ROW(w) UNROLLED for (uint w = 0; w < 2 * kBands; ++w)

// A line is a subgroup's sums for one row. One more vector spreads the lines over the banks.
const uint kOwnOutputs = kBands * kBandRows, kLine = kOwnOutputs / 4 + 1;
// Thin subgroups read their inputs through L1, which gets less once this passes 32 KiB.
const uint kRoom = kBands == 1 ? 1950 : 2304;
const uint kFitting = kRoom / (kSubgroups * kDirectRows * kLine);  // matrices of each subgroup
const uint kAtOnce = kFitting < kDown ? kFitting : kDown, kOwnLines = kAtOnce * kDirectRows;
shared vec4 lines[kSubgroups * kOwnLines * kLine];
shared float factors[kDown * kDirectRows];

Sums sums[kDown * kBands];
uvec4 inputs[kAhead * kDown];

uint first_row() { return gl_WorkGroupID.x * kDown * kDirectRows; }

// Pieces count from the row's start. Rows past the last are whatever lies next in memory, and their
// sums are dropped.
uvec4 load_inputs(uint piece, uint down) {
  return Quads(p.source + (64 * (piece * p.rows + first_row()) + 16 * LANE)).at[down * kLanes];
}

// `pairs` has four columns of the thread's first row, and then of its second.
float16_t element_of(uvec4 pairs, uint order, int element) {
  const uint place = order >> 4 * element & 7;
  return unpackFloat2x16(pairs[place / 2])[place % 2];
}

Weights as_weights(uvec4 pairs) {
  Weights matrix = Weights(0);
  UNROLLED for (int e = 0; e < 8; ++e) matrix[e] = element_of(pairs, kWeightOrder, e);
  return matrix;
}

Inputs as_inputs(uvec2 pairs) {
  Inputs matrix = Inputs(0);
  UNROLLED for (int e = 0; e < 4; ++e) matrix[e] = element_of(pairs.xyxy, kInputOrder, e);
  return matrix;
}

uvec2 half_of(uvec4 piece, uint side) { return side == 0 ? piece.xy : piece.zw; }

void multiply(uint first_output, uint first_step, uint end_step) {
  WeightRow rows[2 * kBands];
  Chunk next[2 * kBands];
  // A step's chunks past the last repeat it, and meet inputs of 0.
  const uint last_chunk = chunk_count() - 1, last_piece = 4 * end_step - 1;
  UNROLLED for (uint b = 0; b < kBands; ++b) {
    const uint band = min(first_output + b * kBandRows, padded_outputs() - kBandRows);
    rows[2 * b] = rows[2 * b + 1] = output_row(0, band);
    rows[2 * b].row = LANE / 4;
    rows[2 * b + 1].row = LANE / 4 + 8;
  }
  EACH_ROW(w) load_chunk(rows[w], min(first_step * kStepChunks + LANE % 4, last_chunk), next[w]);
  UNROLLED for (uint i = 0; i < kAhead * kDown; ++i) {
    inputs[i] = load_inputs(4 * first_step + i / kDown, i % kDown);
  }

  ROLLED for (uint step = first_step; step < end_step; ++step) {
    Chunk chunks[2 * kBands];
    Scales scales[2 * kBands];
    EACH_ROW(w) {
      chunks[w] = next[w];
      scales[w] = scales_of(chunks[w]);
    }
    const uint next_chunk = min(min(step + 1, end_step - 1) * kStepChunks + LANE % 4, last_chunk);
    EACH_ROW(w) load_chunk(rows[w], next_chunk, next[w]);
    UNROLLED for (uint i = 0; i < 4; ++i) {
      uvec4 decoded[2 * kBands];
      EACH_ROW(w) decoded[w] = f16_of(chunks[w], scales[w], i);
      UNROLLED for (uint side = 0; side < 2; ++side) {
        Weights weights[kBands];
        UNROLLED for (uint b = 0; b < kBands; ++b) {
          weights[b] =
              as_weights(uvec4(half_of(decoded[2 * b], side), half_of(decoded[2 * b + 1], side)));
        }
        UNROLLED for (uint down = 0; down < kDown; ++down) {
          const uint slot = i % kAhead * kDown + down;
          const Inputs x = as_inputs(half_of(inputs[slot], side));
          UNROLLED for (uint b = 0; b < kBands; ++b) {
            sums[down * kBands + b] = coopMatMulAdd(weights[b], x, sums[down * kBands + b]);
          }
          if (side == 1) inputs[slot] = load_inputs(min(4 * step + i + kAhead, last_piece), down);
        }
      }
    }
  }
}

// Pieces of the workgroup's results go row after row, and threads take them in turn.
uint row_pieces() { return p.height / 8; }
uint output_of(uint piece) { return gl_WorkGroupID.y * p.height + piece % row_pieces() * 8; }
Piece operand_of(uint piece) {
  return operand_at(first_row() + piece / row_pieces(), output_of(piece));
}

// Of the workgroup's rows from `first` to `end`, whose sums are in `lines`.
void add_slices(uint first, uint end, Piece first_operand) {
  for (uint i = THREAD; i < end * row_pieces(); i += kThreads) {
    const uint row = i / row_pieces(), column = i % row_pieces() * 8;
    if (row < first) continue;
    const Piece operand = i == THREAD ? first_operand : operand_of(i);
    uint at = (column / kOwnOutputs * p.slices * kOwnLines + row - first) * kLine;
    at += column % kOwnOutputs / 4;
    Piece total = kZeros;
    for (uint slice = 0; slice < p.slices; ++slice, at += kOwnLines * kLine) {
      total += Piece(lines[at], lines[at + 1]);
    }
    finish(first_row() + row, 0, output_of(i), total * factors[row], operand);
  }
}

void main() {
  share_grid(p.grid);
  const uint column = gl_SubgroupID / p.slices * kOwnOutputs;
  const uint first_output = gl_WorkGroupID.y * p.height + column;
  const uint steps = ceil_div(p.inputs, kStepColumns), slice = gl_SubgroupID % p.slices;
  const uint first_step = steps * slice / p.slices, end_step = steps * (slice + 1) / p.slices;
  UNROLLED for (uint i = 0; i < kDown * kBands; ++i) sums[i] = Sums(0);
  const uint rows = min(kDown * kDirectRows, p.rows - first_row());
  const float factor = THREAD < rows ? row_factor(first_row() + THREAD) : 0;
  if (column < p.height && first_output < p.outputs && first_step < end_step) {
    multiply(first_output, first_step, end_step);
  }

  // Fetched now, so that the rounds do not each wait for memory.
  const Piece first_operand = THREAD < rows * row_pieces() ? operand_of(THREAD) : kZeros;
  if (THREAD < rows) factors[THREAD] = factor;
  ROLLED for (uint round = 0; round * kOwnLines < rows; ++round) {
    if (round != 0) barrier();
    UNROLLED for (uint i = 0; i < kDown * kBands; ++i) {  // a variable index would leave registers
      const uint down = i / kBands, line = gl_SubgroupID * kOwnLines + down % kAtOnce * kDirectRows;
      if (down / kAtOnce == round) {
        coopMatStore(sums[i], lines, line * kLine + i % kBands * kBandRows / 4, kLine, kByColumns);
      }
    }
    barrier();
    add_slices(round * kOwnLines, min((round + 1) * kOwnLines, rows), first_operand);
  }
}
