// What the two shaders of adapters share. backends/common/low_ranks.h has the layout of a part's
// low ranks. The grid has a row along x and a part along z.

layout(push_constant) uniform Arguments { LowRankArguments p; };

#define PART p.parts[gl_WorkGroupID.z]

// The LowRankPlace of this row's adapter, which has no rank blocks if there is none.
uvec4 own_place() {
  const int adapter = RowInfos(p.rows).at[gl_WorkGroupID.x].adapter;
  const uvec4 place = Quads(PART.places).at[clamp(adapter, 0, int(PART.adapters) - 1)];
  return adapter >= 0 && adapter < int(PART.adapters) ? place : uvec4(0);
}

Address own_ranks() { return row_at(p.ranks, gl_WorkGroupID.x, p.rank_stride) + 4 * PART.first_rank; }

uint padded(uint count) { return ceil_div(count, 64) * 64; }
