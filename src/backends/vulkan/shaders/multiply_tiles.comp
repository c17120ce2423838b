#version 460
// Products for many rows, which are bound by arithmetic. A workgroup has a tile of the result, and
// a chunk of its rows and weights in shared memory, as f16. While that is multiplied, the next
// chunk is on its way to registers. For experts, a tile's rows are choices of one expert.
//
// Sums are float32. Without cooperative matrices but with F16_ARITHMETIC, the 16 even and the 16 odd
// products of a chunk are first added in f16, which most cards do at twice the rate.

#include "common.glsl"
#include "product.glsl"

layout(constant_id = 10) const uint kTileRows = 32;  // at most half of kThreads
layout(constant_id = 11) const uint kTileOutputs = 64;  // at most kThreads

POINTER(ExpertTiles, ExpertTile, 8);

// Each line is a chunk of a row, then of an output. A fifth quad spreads the lines over the banks.
const uint kLine = 5;
shared uvec4 lines[(kTileRows + kTileOutputs) * kLine + kTileOutputs / 8];
shared uint result_rows[kTileRows];
shared float row_factors[kTileRows];

uint expert = 0, rows, first_output;

void finish_piece(uint row, uint column, Piece sums) {
  if (row < rows) finish(result_rows[row], expert, first_output + column, sums * row_factors[row]);
}

#ifdef COOPERATIVE

layout(constant_id = 12) const uint kFragment = 16;
layout(constant_id = 13) const uint kSubgroupsAcross = 2;
const uint kDown = kTileRows / kFragment / (kSubgroups / kSubgroupsAcross);
const uint kAcross = kTileOutputs / kFragment / kSubgroupsAcross;

FRAGMENT(float, Accumulator) sums[kDown * kAcross];
shared vec4 spilled[kSubgroups * kFragment * kFragment / 4];

uint output_line(uint index) { return (kTileRows + index) * kLine; }
uint own_row() { return gl_SubgroupID / kSubgroupsAcross * kDown * kFragment; }
uint own_column() { return gl_SubgroupID % kSubgroupsAcross * kAcross * kFragment; }

void clear() {
  UNROLLED for (uint i = 0; i < kDown * kAcross; ++i) sums[i] = FRAGMENT(float, Accumulator)(0);
}

void multiply() {
  UNROLLED for (uint quad = 0; quad < 4; quad += kFragment / 8) {
    FRAGMENT(float16_t, B) weights[kAcross];
    UNROLLED for (uint j = 0; j < kAcross; ++j) {
      const uint line = output_line(own_column() + j * kFragment);
      coopMatLoad(weights[j], lines, line + quad, kLine, kByColumns);
    }
    UNROLLED for (uint i = 0; i < kDown; ++i) {
      FRAGMENT(float16_t, A) x;
      coopMatLoad(x, lines, (own_row() + i * kFragment) * kLine + quad, kLine, kByRows);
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

// Threads read outputs that are eight apart, which one more quad keeps in different banks.
uint output_line(uint index) { return (kTileRows + index) * kLine + index / 8; }

// Four neighbours have two rows and two sets of outputs. NVIDIA's cards then load either for all
// four in the time of two.
uint own_row() { return THREAD % 2 + THREAD / 4 % (kThreadsDown / 2) * 2; }
uint own_column() { return (THREAD / 2 % 2 + THREAD / (2 * kThreadsDown) * 2) * 8; }

uvec4 row_quad(uint i, uint quad) { return lines[(own_row() + i * kThreadsDown) * kLine + quad]; }
uvec4 output_quad(uint j, uint quad) { return lines[output_line(own_column()) + j * kLine + quad]; }

void clear() {
  UNROLLED for (uint i = 0; i < kDown; ++i) sums[i] = kZeros;
}

#ifdef F16_ARITHMETIC

// Lavapipe's compiler would take minutes over a whole chunk, unrolled.
layout(constant_id = 12) const uint kQuadsAtOnce = 4;

void multiply() {
  ROLLED for (uint first = 0; first < 4; first += kQuadsAtOnce) {
    f16vec2 parts[kDown * 8];
    UNROLLED for (uint quad = 0; quad < kQuadsAtOnce; ++quad) {
      uvec4 x[kDown];
      UNROLLED for (uint i = 0; i < kDown; ++i) x[i] = row_quad(i, first + quad);
      UNROLLED for (uint j = 0; j < 8; ++j) {
        const uvec4 weights = output_quad(j, first + quad);
        UNROLLED for (uint k = 0; k < 4; ++k) {
          UNROLLED for (uint i = 0; i < kDown; ++i) {
            const f16vec2 a = unpackFloat2x16(x[i][k]), b = unpackFloat2x16(weights[k]);
            parts[8 * i + j] = quad + k == 0 ? a * b : fma(a, b, parts[8 * i + j]);
          }
        }
      }
    }
    UNROLLED for (uint n = 0; n < kDown * 8; ++n) {
      sums[n / 8][n / 4 % 2][n % 4] += float(parts[n].x + parts[n].y);
    }
  }
}

#else

void multiply() {
  ROLLED for (uint quad = 0; quad < 4; ++quad) {
    Piece x[kDown];
    UNROLLED for (uint i = 0; i < kDown; ++i) x[i] = from_f16(row_quad(i, quad));
    UNROLLED for (uint j = 0; j < 8; ++j) {
      const Piece weights = from_f16(output_quad(j, quad));
      UNROLLED for (uint i = 0; i < kDown; ++i) {
        sums[i][j / 4][j % 4] = add_dot(sums[i][j / 4][j % 4], x[i], weights);
      }
    }
  }
}

#endif

void finish_tile() {
  ROLLED for (uint f = 0; f < kDown; ++f) {
    Piece piece = sums[0];
    UNROLLED for (uint i = 1; i < kDown; ++i) {  // a variable index would leave registers
      if (i == f) piece = sums[i];
    }
    finish_piece(own_row() + f * kThreadsDown, own_column(), piece);
  }
}

#endif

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
    const uint row =
        choices != 0 ? Words(choices).at[min(i, rows - 1)] : first_row + min(i, rows - 1);
    result_rows[i] = row;
    row_factors[i] = row_factor(row / p.source_repeats);
  }
  return true;
}

// Two threads copy a row's chunk. Every other row is taken together, as those share no bank.
uint row_to_copy() { return (THREAD / 2 & ~7u) % kTileRows + THREAD / 2 % 4 * 2 + THREAD / 8 % 2; }

// On its way from memory: a chunk of an output's weights, and two pieces of a row's chunk.
Chunk chunk;
uvec4 row_pieces[2];

void fetch(WeightRow weights, Address source, uint index) {
  load_chunk(weights, index, chunk);
  UNROLLED for (uint side = 0; side < 2; ++side) {
    row_pieces[side] = Quads(source + Address(2 * index + side) * (32 * p.rows)).at[0];
  }
}

void share() {
  const Scales scales = scales_of(chunk);
  uvec4 decoded[4];
  UNROLLED for (uint i = 0; i < 4; ++i) decoded[i] = f16_of(chunk, scales, i);
  barrier();
  if (2 * kTileRows == kThreads || THREAD < 2 * kTileRows) {
    UNROLLED for (uint side = 0; side < 2; ++side) {
      lines[row_to_copy() * kLine + 2 * side + THREAD % 2] = row_pieces[side];
    }
  }
  if (kTileOutputs == kThreads || THREAD < kTileOutputs) {
    UNROLLED for (uint i = 0; i < 4; ++i) lines[output_line(THREAD) + i] = decoded[i];
  }
  barrier();
}

void main() {
  if (!find_rows()) return;
  share_grid(p.grid);
  barrier();
  first_output = gl_WorkGroupID.x * kTileOutputs;
  const uint last = chunk_count() - 1, source_row = result_rows[row_to_copy()] / p.source_repeats;
  const Address source = p.source + 32 * source_row + THREAD % 2 * 16;
  const WeightRow weights =
      output_row(expert, min(first_output + THREAD % kTileOutputs, p.outputs - 1));
  fetch(weights, source, 0);
  clear();
  ROLLED for (uint index = 0; index <= last; ++index) {
    share();
    // After the barriers: on an H200, prefill was a fifth slower with the loads just before one.
    fetch(weights, source, min(index + 1, last));
    multiply();
  }
  finish_tile();
}
