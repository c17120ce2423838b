#version 460
// Rope, KvWrite and PrepareAttention. A workgroup takes one head of a row's queries, keys or values
// through its norm and rope, to the result or the cache.

#include "common.glsl"
#include "angles.glsl"
#include "kv.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Arguments { PrepareArguments p; };

layout(constant_id = 6) const bool kHasAxes = false;  // they follow the frequencies

shared float normed[8 * (kKeyPieces > kValuePieces ? kKeyPieces : kValuePieces)];

void main() {
  const uint row = gl_WorkGroupID.x;
  const bool is_query = gl_WorkGroupID.y < p.query_heads;
  const bool is_value = gl_WorkGroupID.y >= p.query_heads + p.kv_heads;
  const uint head = gl_WorkGroupID.y - (is_query ? 0 : p.query_heads) - (is_value ? p.kv_heads : 0);
  const uint size = is_value ? kValueSize : kKeySize, pieces = ceil_div(size, 8);
  HeadArguments own = p.keys;
  if (is_query) own = p.queries;
  if (is_value) own = p.values;
  const uint position = RowInfos(p.rows).at[row].position;
  Address target = row_at(p.result, row, p.query_heads * size) + 4 * head * size;
  if (!is_query) {
    target = head_in_page(RowInfos(p.rows).at[row].pages, p.cache, head, position);
    target = is_value ? value_at(target, position) : key_at(target, position);
  }

  Floats source = Floats(row_at(own.source, row, own.stride) + 4 * head * size);
  float squares = 0;
  for (uint i = THREAD; i < 8 * pieces; i += kThreads) {
    const float x = i < size ? source.at[i] : 0;
    squares = fma(x, x, squares);
    normed[i] = own.gain != 0 && i < size ? x * Floats(own.gain).at[i] : x;
  }
  float factor = 1;
  if (own.epsilon != kNoNorm)
    factor = inversesqrt(workgroup_sum(squares) / float(size) + own.epsilon);
  barrier();
  for (uint i = THREAD; i < (is_value ? 0 : p.pairs); i += kThreads) {
    const float axis = kHasAxes ? Floats(p.frequencies).at[p.pairs + i] : 0;
    int turn = RowInfos(p.rows).at[row].rope_time;
    if (axis == 1) turn = RowInfos(p.rows).at[row].rope_row;
    if (axis == 2) turn = RowInfos(p.rows).at[row].rope_column;
    const float angle = within_a_turn(float(turn) * Floats(p.frequencies).at[i]);
    const float cosine = cos(angle) * p.factor, sine = sin(angle) * p.factor;
    const float x = normed[i], y = normed[i + p.pairs];
    normed[i] = x * cosine - y * sine;
    normed[i + p.pairs] = y * cosine + x * sine;
  }
  barrier();

  Piece x = kZeros;  // there are no more pieces than threads
  if (THREAD < pieces) {
    UNROLLED for (uint i = 0; i < 8; ++i) x[i / 4][i % 4] = normed[8 * THREAD + i] * factor;
  }
  const float largest = kKvIsBytes ? workgroup_max(largest_magnitude(x)) : 0;
  if (THREAD >= pieces) return;
  if (is_query) {
    store_piece(target, 8 * THREAD, size, x);
  } else {
    store_cached(target, THREAD, pieces, x, largest);
  }
}
