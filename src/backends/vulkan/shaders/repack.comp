#version 460
// A thread makes one word of a band from the CPU's strips, by the table of offload/repacking.cpp.
// Workgroups along y are an expert's bands, and along z the experts.

#include "common.glsl"
#include "product_interface.h"

layout(push_constant) uniform Arguments { RepackArguments p; };

// Each nibble that is 8 becomes 0.
uint without_negative_zeros(uint word) {
  const uint magnitudes = word & 0x77777777u;
  return magnitudes | word & magnitudes + 0x77777777u & 0x88888888u;
}

void main() {
  const uint index = gl_GlobalInvocationID.x, band = gl_WorkGroupID.y, expert = gl_WorkGroupID.z;
  if (index >= p.units * p.unit_words) return;
  const uint unit = index / p.unit_words, place = index % p.unit_words;
  const uvec4 heading = Quads(p.moves).at[place];
  Words source = Words(p.source + Address(expert) * p.expert_bytes);
  uint word = heading.w;
  for (uint i = 1; i <= heading.x; ++i) {
    const uvec4 move = Quads(p.moves).at[i * p.unit_words + place];
    const uint in_matrix = band * kBandRows + (move.z & 255);
    const uint row = min(in_matrix >> p.has_up, p.rows - 1), lane = row & (1 << p.lane_shift) - 1;
    const uint at = (in_matrix & p.has_up) * p.up_at + (row - lane) * p.row_bytes +
                    (move.x + unit * move.y << p.lane_shift) + lane * (move.z >> 8 & 255);
    const uint field = source.at[at / 4] >> at % 4 * 8, turn = move.z >> 16;
    word ^= (field << turn | field >> (32 - turn & 31)) & move.w;
  }
  if (heading.y != 0) word = without_negative_zeros(word);
  const uint bands_before = expert * gl_NumWorkGroups.y + band;
  Words(p.result + Address(bands_before) * p.band_bytes).at[index] = word;
}
