#version 460
// Products for too few rows to fill the device with tiles, bound by decoding the weights. A
// subgroup has an output for each thread, and a slice of the chunks; a workgroup has `slices` of
// those for each of its `height` outputs. Weights pass through a subgroup's own part of shared
// memory, so none waits for another until the slices are added. That trip costs 60% over a
// product of one row, and more workgroups, earlier loads or lighter barriers do not shorten it.
// multiply_direct avoids it, where the layout of a matrix in registers is known.

#include "common.glsl"
#include "product.glsl"

layout(constant_id = 10) const uint kFragment = 16;
layout(constant_id = 11) const uint kDown = 1;   // fragments of rows
layout(constant_id = 12) const uint kDepth = 2;  // chunks that are loaded together, at most 4

const uint kAcross = kLanes / kFragment, kSteps = kChunkColumns / kFragment;
// Each line is a chunk of an output. A fifth quad spreads the lines over the banks.
const uint kLine = 5;
shared uvec4 lines[kThreads * kLine];

FRAGMENT(float, Accumulator) sums[kDown * kAcross];
FRAGMENT(float16_t, A) inputs[kDepth * kSteps * kDown];

uint first_row_of(uint down) { return (gl_WorkGroupID.x * kDown + down) * kFragment; }
uint own_lines() { return gl_SubgroupID * kLanes * kLine; }

// Rows past the last are whatever lies next in memory, and their sums are dropped.
void fetch_inputs(uint index, uint d) {
  UNROLLED for (uint i = 0; i < kSteps * kDown; ++i) {
    const uint column = i / kDown * kFragment, row = first_row_of(i % kDown);
    Quads source = Quads(p.source + 32 * ((2 * index + column / 16) * p.rows + row));
    coopMatLoad(inputs[d * kSteps * kDown + i], source.at, column / 8 % 2, 2, kByRows);
  }
}

void share(Chunk chunk) {
  const Scales scales = scales_of(chunk);
  uvec4 decoded[4];
  UNROLLED for (uint i = 0; i < 4; ++i) decoded[i] = f16_of(chunk, scales, i);
  sync_subgroup();
  const uint line = own_lines() + gl_SubgroupInvocationID * kLine;
  UNROLLED for (uint i = 0; i < 4; ++i) lines[line + i] = decoded[i];
  sync_subgroup();
}

void multiply(uint d) {
  UNROLLED for (uint i = 0; i < kSteps * kAcross; ++i) {
    const uint step = i / kAcross, across = i % kAcross;
    FRAGMENT(float16_t, B) weights;
    coopMatLoad(weights, lines, own_lines() + across * kFragment * kLine + step * kFragment / 8,
                kLine, kByColumns);
    UNROLLED for (uint down = 0; down < kDown; ++down) {
      const uint at = down * kAcross + across;
      sums[at] = coopMatMulAdd(inputs[(d * kSteps + step) * kDown + down], weights, sums[at]);
    }
  }
}

// A subgroup's lines hold its sums for a fragment of rows, as [row][output].
void add_slices(uint first_row) {
  const uint pieces = p.height / 8, count = min(kFragment, p.rows - first_row) * pieces;
  for (uint i = THREAD; i < count; i += kThreads) {
    const uint row = i / pieces, column = i % pieces * 8;
    const float factor = row_factor(first_row + row);
    uint at = column / kLanes * p.slices * kLanes * kLine + (row * kLanes + column % kLanes) / 4;
    Piece total = kZeros;
    for (uint slice = 0; slice < p.slices; ++slice, at += kLanes * kLine) {
      total += Piece(uintBitsToFloat(lines[at]), uintBitsToFloat(lines[at + 1]));
    }
    finish(first_row + row, 0, gl_WorkGroupID.y * p.height + column, total * factor);
  }
}

void main() {
  share_grid(p.grid);
  const uint team = gl_SubgroupID / p.slices, slice = gl_SubgroupID % p.slices;
  const uint first_output = gl_WorkGroupID.y * p.height + team * kLanes;
  const bool works = team * kLanes < p.height && first_output < p.outputs;
  const uint first = chunk_count() * slice / p.slices;
  const uint end = works ? chunk_count() * (slice + 1) / p.slices : first;
  const WeightRow weights =
      output_row(0, min(first_output + gl_SubgroupInvocationID, p.outputs - 1));

  UNROLLED for (uint i = 0; i < kDown * kAcross; ++i) sums[i] = FRAGMENT(float, Accumulator)(0);
  ROLLED for (uint next = first; next < end; next += kDepth) {
    Chunk chunks[4];
    UNROLLED for (uint d = 0; d < kDepth; ++d) {
      load_chunk(weights, min(next + d, end - 1), chunks[d]);
      fetch_inputs(min(next + d, end - 1), d);
    }
    UNROLLED for (uint d = 0; d < kDepth; ++d) {
      if (d == 0 || next + d < end) {
        share(chunks[d]);
        multiply(d);
      }
    }
  }

  ROLLED for (uint down = 0; down < kDown && first_row_of(down) < p.rows; ++down) {
    barrier();
    // A variable index would leave registers.
    UNROLLED for (uint i = 0; i < kDown * kAcross; ++i) {
      if (i / kAcross == down) {
        coopMatStore(sums[i], lines, own_lines() + i % kAcross * kFragment / 4, kLanes / 4,
                     kByRows);
      }
    }
    barrier();
    add_slices(first_row_of(down));
  }
}
