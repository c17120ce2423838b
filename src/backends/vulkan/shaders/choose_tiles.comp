#version 460
// Copies sort_choices' tiles, and leaves no rows to those of other experts than [first, end).

#include "common.glsl"
#include "product_interface.h"

layout(push_constant) uniform Arguments { TileChoiceArguments p; };

POINTER(ExpertTiles, ExpertTile, 8);

void main() {
  const uint i = gl_GlobalInvocationID.x;
  if (i >= p.count) return;
  const uint expert = ExpertTiles(p.all).at[i].expert;
  const bool is_chosen = expert >= p.first && expert < p.end;
  ExpertTiles(p.chosen).at[i].expert = is_chosen ? expert : p.first;
  ExpertTiles(p.chosen).at[i].rows = is_chosen ? ExpertTiles(p.all).at[i].rows : 0;
  ExpertTiles(p.chosen).at[i].choices = ExpertTiles(p.all).at[i].choices;
}
