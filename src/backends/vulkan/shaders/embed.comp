#version 460
// A workgroup decodes one row of a packed table, which a tied head multiplies by too.

#include "common.glsl"
#include "slots.glsl"
#include "weights.glsl"

layout(push_constant) uniform Arguments { EmbedArguments p; };

void main() {
  share_grid(p.grid);
  const uint row = gl_WorkGroupID.x, chunks = ceil_div(p.width, kChunkColumns);
  RowInfos rows = RowInfos(p.rows);
  int index = int(known_token(p.slot_words, rows.at[row].slot, rows.at[row].token));
  if (p.by == kByPosition) index = rows.at[row].position;
  if (p.by == kByType) index = rows.at[row].type;
  const WeightRow weights = weight_row(p.table, chunks, index);
  for (uint c = THREAD; c < chunks; c += kThreads) {
    Chunk chunk;
    load_chunk(weights, c, chunk);
    const Scales scales = scales_of(chunk);
    UNROLLED for (uint i = 0; i < 4; ++i) {
      store_piece(row_at(p.result, row, p.width), c * kChunkColumns + 8 * i, p.width,
                  floats_of(chunk, scales, i) * p.scale);
    }
  }
}
