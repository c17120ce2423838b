#version 460
// Rope, KvWrite and PrepareAttention. A team of threads takes one head of a row's queries, keys or
// values through its norm and rope, to the result or the cache.

#include "common.glsl"
#include "angles.glsl"
#include "kv.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Arguments { PrepareArguments p; };

layout(constant_id = 6) const bool kHasAxes = false;  // they follow the frequencies
layout(constant_id = 7) const uint kTeams = 1;  // if several, each is a subgroup

const uint kTeam = kThreads / kTeams;
const uint kColumns = 8 * (kKeyPieces > kValuePieces ? kKeyPieces : kValuePieces);
const uint kOwnColumns = (kColumns + kTeam - 1) / kTeam, kOwnPairs = (kOwnColumns + 1) / 2;
shared float normed[kTeams * kColumns];

// The position that turns a pair.
int turn_of(uint row, uint pair) {
  const float axis = kHasAxes ? Floats(p.frequencies).at[p.pairs + pair] : 0;
  if (axis == 1) return RowInfos(p.rows).at[row].rope_row;
  if (axis == 2) return RowInfos(p.rows).at[row].rope_column;
  return RowInfos(p.rows).at[row].rope_time;
}

void main() {
  const uint team = kTeams > 1 ? gl_SubgroupID : 0;
  const uint member = kTeams > 1 ? gl_SubgroupInvocationID : THREAD;
  const uint row = gl_WorkGroupID.x, index = gl_WorkGroupID.y * kTeams + team;
  const uint base = team * kColumns;
  const bool is_query = index < p.query_heads;
  const bool is_value = index >= p.query_heads + p.kv_heads;
  const uint head = index - (is_query ? 0 : p.query_heads) - (is_value ? p.kv_heads : 0);
  const uint size = is_value ? kValueSize : kKeySize, pieces = ceil_div(size, 8);
  HeadArguments own = p.keys;
  if (is_query) own = p.queries;
  if (is_value) own = p.values;

  // A short step waits for this shader, so a thread asks for all that it needs at once.
  Floats source = Floats(row_at(own.source, row, own.stride) + 4 * head * size);
  const uint pairs = is_value ? 0 : p.pairs;
  float inputs[kOwnColumns], gains[kOwnColumns], frequencies[kOwnPairs];
  int turns[kOwnPairs];
  UNROLLED for (uint j = 0; j < kOwnColumns; ++j) {
    const uint i = j * kTeam + member;
    inputs[j] = i < size ? source.at[i] : 0;
    gains[j] = i < size && own.gain != 0 ? Floats(own.gain).at[i] : 1;
  }
  UNROLLED for (uint j = 0; j < kOwnPairs; ++j) {
    const uint i = j * kTeam + member;
    frequencies[j] = i < pairs ? Floats(p.frequencies).at[i] : 0;
    turns[j] = i < pairs ? turn_of(row, i) : 0;
  }
  const uint position = RowInfos(p.rows).at[row].position;
  Address target = row_at(p.result, row, p.query_heads * size) + 4 * head * size;
  if (!is_query) {
    target = head_in_page(RowInfos(p.rows).at[row].pages, p.cache, head, position);
    target = is_value ? value_at(target, position) : key_at(target, position);
  }

  float squares = 0;
  UNROLLED for (uint j = 0; j < kOwnColumns; ++j) {
    squares = fma(inputs[j], inputs[j], squares);
    if (j * kTeam + member < kColumns) normed[base + j * kTeam + member] = inputs[j] * gains[j];
  }
  float factor = 1;
  if (own.epsilon != kNoNorm) {
    squares = kTeams > 1 ? subgroupAdd(squares) : workgroup_sum(squares);
    factor = inversesqrt(squares / float(size) + own.epsilon);
  }
  barrier();
  UNROLLED for (uint j = 0; j < kOwnPairs; ++j) {
    const uint i = j * kTeam + member;
    if (i >= pairs) break;
    const float angle = within_a_turn(float(turns[j]) * frequencies[j]);
    const float cosine = cos(angle) * p.factor, sine = sin(angle) * p.factor;
    const float x = normed[base + i], y = normed[base + i + p.pairs];
    normed[base + i] = x * cosine - y * sine;
    normed[base + i + p.pairs] = y * cosine + x * sine;
  }
  barrier();

  Piece x = kZeros;  // there are no more pieces than threads
  if (member < pieces) {
    UNROLLED for (uint i = 0; i < 8; ++i) x[i / 4][i % 4] = normed[base + 8 * member + i] * factor;
  }
  float largest = largest_magnitude(x);
  if (kKvIsBytes) largest = kTeams > 1 ? subgroupMax(largest) : workgroup_max(largest);
  if (member >= pieces) return;
  if (is_query) {
    store_piece(target, 8 * member, size, x);
  } else {
    store_cached(target, member, pieces, x, largest);
  }
}
