#version 460
// Products whose weights are decoded straight into cooperative matrices, with no trip through
// shared memory. That takes knowing which thread holds which element. It is for layouts like
// NVIDIA's: four neighbouring threads share rows g and g + 8 of the weights and of the inputs, and
// each has the same four columns in all of them. matrix_layout.cpp finds the elements' order.
//
// A sum may take its columns in any order, so each of those four threads loads whole chunks of its
// own, and a step is four chunks. A subgroup has kBands bands of outputs and a slice of the steps,
// and a workgroup has `slices` subgroups for each of its `height` outputs. Narrow matrices would
// have every workgroup read all the inputs, so their steps are cut in `parts` too, for add_parts.

#include "common.glsl"
#include "product.glsl"

layout(constant_id = 10) const uint kBands = 2;
layout(constant_id = 11) const uint kDown = 1;   // runs of kDirectRows rows
layout(constant_id = 12) const uint kAhead = 4;  // pieces of the inputs in flight; divides 4
layout(constant_id = 13) const uint kInputRows = kDirectRows;  // of a matrix; or twice that
// A nibble for each element: 4 if it is in the thread's second row, plus which of its columns.
layout(constant_id = 14) const uint kWeightOrder = 0x76325410;
layout(constant_id = 15) const uint kInputOrder = 0x3210;

#define Weights coopmat<float16_t, gl_ScopeSubgroup, kBandRows, 16, gl_MatrixUseA>
#define Inputs coopmat<float16_t, gl_ScopeSubgroup, 16, kInputRows, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, kBandRows, kInputRows, gl_MatrixUseAccumulator>
#define LANE gl_SubgroupInvocationID
#define EACH_ROW(w) UNROLLED for (uint w = 0; w < 2 * kBands; ++w)

// A line is a subgroup's sums for one row. One more vector spreads the lines over the banks.
const uint kOwnOutputs = kBands * kBandRows, kLine = kOwnOutputs / 4 + 1;
const uint kRuns = kInputRows / kDirectRows, kMatrices = kDown / kRuns;
const uint kFitting = 2304 / (kSubgroups * kInputRows * kLine);  // matrices of each, in 36 KiB
const uint kAtOnce = kFitting < kMatrices ? kFitting : kMatrices, kOwnLines = kAtOnce * kInputRows;
shared vec4 lines[kSubgroups * kOwnLines * kLine];

Sums sums[kMatrices * kBands];
uvec4 inputs[kAhead * kDown];

uint first_row() { return gl_WorkGroupID.x * kDown * kDirectRows; }

// Pieces count from the row's start. Rows past the last are whatever lies next in memory, and their
// sums are dropped.
uvec4 load_inputs(uint piece, uint down) {
  return Quads(p.source + (64 * (piece * p.rows + first_row()) + 16 * LANE)).at[down * kLanes];
}

// `pairs` has four columns of the thread's first row, and then of its second.
float16_t element_of(uvec4 pairs, uint order, int element) {
  const uint place = order >> element % 8 * 4 & 7;
  return unpackFloat2x16(pairs[place / 2])[place % 2];
}

Sums add_product(Sums sum, uvec4 weight_pairs, uvec4 input_pairs) {
  Weights a = Weights(0);
  Inputs b = Inputs(0);
  UNROLLED for (int e = 0; e < a.length(); ++e) a[e] = element_of(weight_pairs, kWeightOrder, e);
  UNROLLED for (int e = 0; e < b.length(); ++e) b[e] = element_of(input_pairs, kInputOrder, e);
  return coopMatMulAdd(a, b, sum);
}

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
      UNROLLED for (uint m = 0; m < kMatrices; ++m) {
        const uint slot = i % kAhead * kDown + m * kRuns;
        const uvec4 x = inputs[slot], lower_x = inputs[slot + kRuns - 1];
        UNROLLED for (uint b = 0; b < kBands; ++b) {
          const uvec4 w = decoded[2 * b], lower_w = decoded[2 * b + 1];
          Sums sum = sums[m * kBands + b];
          sum = add_product(sum, uvec4(w.xy, lower_w.xy), uvec4(x.xy, lower_x.xy));
          sums[m * kBands + b] = add_product(sum, uvec4(w.zw, lower_w.zw), uvec4(x.zw, lower_x.zw));
        }
        UNROLLED for (uint run = 0; run < kRuns; ++run) {
          inputs[slot + run] = load_inputs(min(4 * step + i + kAhead, last_piece), m * kRuns + run);
        }
      }
    }
  }
}

// Of the rows from `first`, whose sums are in `lines`.
void add_slices(uint first, uint count) {
  const uint pieces = p.height / 8;
  for (uint i = THREAD; i < count * pieces; i += kThreads) {
    const uint line = i / pieces, column = i % pieces * 8;
    const float factor = row_factor(first + line);
    uint at = (column / kOwnOutputs * p.slices * kOwnLines + line) * kLine;
    at += column % kOwnOutputs / 4;
    Piece total = kZeros;
    for (uint slice = 0; slice < p.slices; ++slice, at += kOwnLines * kLine) {
      total += Piece(lines[at], lines[at + 1]);
    }
    finish(gl_WorkGroupID.z * p.rows + first + line, 0, gl_WorkGroupID.y * p.height + column,
           total * factor);
  }
}

void main() {
  share_grid(p.grid);
  const uint column = gl_SubgroupID / p.slices * kOwnOutputs;
  const uint first_output = gl_WorkGroupID.y * p.height + column;
  const uint steps = ceil_div(p.inputs, kStepColumns), cuts = p.parts * p.slices;
  const uint cut = gl_WorkGroupID.z * p.slices + gl_SubgroupID % p.slices;
  const uint first_step = steps * cut / cuts, end_step = steps * (cut + 1) / cuts;
  UNROLLED for (uint i = 0; i < kMatrices * kBands; ++i) sums[i] = Sums(0);
  if (column < p.height && first_output < p.outputs && first_step < end_step) {
    multiply(first_output, first_step, end_step);
  }

  const uint rows = min(kDown * kDirectRows, p.rows - first_row());
  ROLLED for (uint round = 0; round * kOwnLines < rows; ++round) {
    if (round != 0) barrier();
    UNROLLED for (uint i = 0; i < kMatrices * kBands; ++i) {  // a variable index would leave registers
      const uint down = i / kBands, line = gl_SubgroupID * kOwnLines + down % kAtOnce * kInputRows;
      if (down / kAtOnce == round) {
        coopMatStore(sums[i], lines, line * kLine + i % kBands * kBandRows / 4, kLine, kByColumns);
      }
    }
    barrier();
    add_slices(first_row() + round * kOwnLines, min(kOwnLines, rows - round * kOwnLines));
  }
}
