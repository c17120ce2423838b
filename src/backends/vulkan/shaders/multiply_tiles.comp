#version 460
// Products for many rows, which are bound by arithmetic. A workgroup has a tile of the result, and
// takes a chunk at a time: while it multiplies one from shared memory, the next is on its way to
// registers, and its weights are then decoded to f16. Sums are float32. For experts, a tile's rows
// are choices of one expert.

#include "common.glsl"
#include "product.glsl"

layout(constant_id = 7) const uint kTileRows = 64;
layout(constant_id = 8) const uint kTileOutputs = 64;  // at most kThreads
layout(constant_id = 9) const uint kBuffers = 2;       // with two, a chunk needs one barrier

POINTER(ExpertTiles, ExpertTile, 8);

// Each line is a chunk of a row, then of an output. A fifth quad spreads the lines over the banks.
const uint kLine = 5, kBufferQuads = (kTileRows + kTileOutputs) * kLine;
shared uvec4 lines[kBuffers * kBufferQuads];
shared uint result_rows[kTileRows];
shared float row_factors[kTileRows];

uint expert = 0, rows, first_output;

void finish_piece(uint row, uint column, Piece sums) {
  if (row < rows) finish(result_rows[row], expert, first_output + column, sums * row_factors[row]);
}

#ifdef COOPERATIVE

layout(constant_id = 10) const uint kFragment = 16;
layout(constant_id = 11) const uint kSubgroupsAcross = 2;
const uint kDown = kTileRows / kFragment / (kSubgroups / kSubgroupsAcross);
const uint kAcross = kTileOutputs / kFragment / kSubgroupsAcross;

FRAGMENT(float, Accumulator) sums[kDown * kAcross];
shared vec4 spilled[kSubgroups * kFragment * kFragment / 4];

uint own_row() { return gl_SubgroupID / kSubgroupsAcross * kDown * kFragment; }
uint own_column() { return gl_SubgroupID % kSubgroupsAcross * kAcross * kFragment; }

void clear() {
  UNROLLED for (uint i = 0; i < kDown * kAcross; ++i) sums[i] = FRAGMENT(float, Accumulator)(0);
}

void multiply(uint start) {
  UNROLLED for (uint quad = 0; quad < 4; quad += kFragment / 8) {
    FRAGMENT(float16_t, B) weights[kAcross];
    UNROLLED for (uint j = 0; j < kAcross; ++j) {
      const uint line = kTileRows + own_column() + j * kFragment;
      coopMatLoad(weights[j], lines, start + line * kLine + quad, kLine, kByColumns);
    }
    UNROLLED for (uint i = 0; i < kDown; ++i) {
      FRAGMENT(float16_t, A) x;
      coopMatLoad(x, lines, start + (own_row() + i * kFragment) * kLine + quad, kLine, kByRows);
      UNROLLED for (uint j = 0; j < kAcross; ++j) {
        sums[i * kAcross + j] = coopMatMulAdd(x, weights[j], sums[i * kAcross + j]);
      }
    }
  }
}

// Which thread holds which element is the device's secret, so fragments go through shared memory.
void finish_tile() {
  const uint start = gl_SubgroupID * kFragment * kFragment / 4, pieces_across = kFragment / 8;
  ROLLED for (uint f = 0; f < kDown * kAcross; ++f) {
    UNROLLED for (uint i = 0; i < kDown * kAcross; ++i) {  // a variable index would leave registers
      if (i == f) coopMatStore(sums[i], spilled, start, kFragment / 4, kByRows);
    }
    sync_subgroup();
    for (uint i = gl_SubgroupInvocationID; i < kFragment * pieces_across; i += kLanes) {
      finish_piece(own_row() + f / kAcross * kFragment + i / pieces_across,
                   own_column() + f % kAcross * kFragment + i % pieces_across * 8,
                   Piece(spilled[start + 2 * i], spilled[start + 2 * i + 1]));
    }
    sync_subgroup();
  }
}

#else

// A thread has eight outputs, in every kThreadsDown-th row.
const uint kThreadsDown = kThreads / (kTileOutputs / 8), kDown = kTileRows / kThreadsDown;

Piece sums[kDown];

void clear() {
  UNROLLED for (uint i = 0; i < kDown; ++i) sums[i] = kZeros;
}

void multiply(uint start) {
  ROLLED for (uint quad = start; quad < start + 4; ++quad) {
    Piece x[kDown];
    UNROLLED for (uint i = 0; i < kDown; ++i) {
      x[i] = from_f16(lines[(i * kThreadsDown + THREAD % kThreadsDown) * kLine + quad]);
    }
    UNROLLED for (uint j = 0; j < 8; ++j) {
      const Piece weights = from_f16(lines[(kTileRows + THREAD / kThreadsDown * 8 + j) * kLine + quad]);
      UNROLLED for (uint i = 0; i < kDown; ++i) {
        sums[i][j / 4][j % 4] = add_dot(sums[i][j / 4][j % 4], x[i], weights);
      }
    }
  }
}

void finish_tile() {
  ROLLED for (uint f = 0; f < kDown; ++f) {
    Piece piece = sums[0];
    UNROLLED for (uint i = 1; i < kDown; ++i) {  // a variable index would leave registers
      if (i == f) piece = sums[i];
    }
    finish_piece(f * kThreadsDown + THREAD % kThreadsDown, THREAD / kThreadsDown * 8, piece);
  }
}

#endif

const uint kLoads = 4 * kTileRows / kThreads;

// Four threads copy a row's chunk. Rows four apart are taken together, as they share no bank.
uint row_to_copy(uint load) {
  const uint i = (load * kThreads + THREAD) / 4;
  return (i & ~7u) + i % 8 / 2 + i % 2 * 4;
}

// Rows past the tile's last repeat it, so that loads need no guard.
bool find_rows() {
  const uint first_row = gl_WorkGroupID.y * kTileRows;
  Address choices = 0;
  if (p.routing == 0) {
    rows = min(kTileRows, p.rows - first_row);
  } else {
    expert = ExpertTiles(p.routing).at[gl_WorkGroupID.y].expert;
    rows = ExpertTiles(p.routing).at[gl_WorkGroupID.y].rows;
    choices = ExpertTiles(p.routing).at[gl_WorkGroupID.y].choices;
  }
  if (rows == 0) return false;
  for (uint i = THREAD; i < kTileRows; i += kThreads) {
    const uint row = choices != 0 ? Words(choices).at[min(i, rows - 1)] : first_row + min(i, rows - 1);
    result_rows[i] = row;
    row_factors[i] = Floats(p.factors).at[row / p.source_repeats];
  }
  return true;
}

void main() {
  if (!find_rows()) return;
  barrier();
  first_output = gl_WorkGroupID.x * kTileOutputs;
  const bool decodes = kTileOutputs == kThreads || THREAD < kTileOutputs;
  const WeightRow weights = output_row(expert, min(first_output + THREAD, p.outputs - 1));
  Address sources[kLoads];
  uvec4 x[kLoads];
  Chunk chunk;
  UNROLLED for (uint i = 0; i < kLoads; ++i) {
    sources[i] = p.source + 64 * (result_rows[row_to_copy(i)] / p.source_repeats) + THREAD % 4 * 16;
    x[i] = Quads(sources[i]).at[0];
  }
  if (decodes) load_chunk(weights, 0, chunk);

  clear();
  const uint chunks = chunk_count();
  ROLLED for (uint index = 0; index < chunks; ++index) {
    const uint start = index % kBuffers * kBufferQuads;
    if (kBuffers == 1) barrier();
    UNROLLED for (uint i = 0; i < kLoads; ++i) lines[start + row_to_copy(i) * kLine + THREAD % 4] = x[i];
    if (decodes) {
      const Scales scales = scales_of(chunk, weights);
      UNROLLED for (uint i = 0; i < 4; ++i) {
        lines[start + (kTileRows + THREAD) * kLine + i] = f16_of(chunk, scales, i);
      }
    }
    if (index + 1 < chunks) {
      UNROLLED for (uint i = 0; i < kLoads; ++i) {
        sources[i] += 64 * p.rows;
        x[i] = Quads(sources[i]).at[0];
      }
      if (decodes) load_chunk(weights, index + 1, chunk);
    }
    barrier();
    multiply(start);
  }
  finish_tile();
}
