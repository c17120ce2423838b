#version 460
// One workgroup gathers a step's choices by expert, and cuts them into tiles. Their order within an
// expert varies from run to run, which changes no result. Tiles that are left over get no rows.

#include "common.glsl"

layout(push_constant) uniform Arguments { SortArguments p; };

POINTER(ExpertTiles, ExpertTile, 8);

shared uint counts[kMaxExperts], places[kMaxExperts];

uint expert_of(uint choice) { return Words(p.routes).at[choice + choice / p.count * p.count]; }

void main() {
  ExpertTiles tiles = ExpertTiles(p.tiles);
  for (uint e = THREAD; e < p.experts; e += kThreads) counts[e] = 0;
  barrier();
  for (uint c = THREAD; c < p.choices; c += kThreads) {
    if (expert_of(c) != kAbsentExpert) atomicAdd(counts[expert_of(c)], 1);
  }
  barrier();
  for (uint e = THREAD; e < p.experts; e += kThreads) {
    uint place = 0, tile = 0;
    for (uint earlier = 0; earlier < e; ++earlier) {
      place += counts[earlier];
      tile += ceil_div(counts[earlier], p.tile_rows);
    }
    places[e] = place;
    for (uint done = 0; done < counts[e]; done += p.tile_rows, ++tile) {
      tiles.at[tile].expert = e;
      tiles.at[tile].rows = min(p.tile_rows, counts[e] - done);
      tiles.at[tile].choices = p.sorted + 4 * (place + done);
    }
    for (; e == p.experts - 1 && tile < p.tile_count; ++tile) tiles.at[tile].rows = 0;
  }
  barrier();
  for (uint c = THREAD; c < p.choices; c += kThreads) {
    if (expert_of(c) != kAbsentExpert) Words(p.sorted).at[atomicAdd(places[expert_of(c)], 1)] = c;
  }
}
