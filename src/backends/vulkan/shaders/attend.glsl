// What the attention shaders share.

#include "kv.glsl"
#include "staging.glsl"

layout(push_constant) uniform Arguments { AttendArguments p; };
POINTER(QueryTiles, QueryTile, 4);

// The score of a hidden key, and where a running maximum starts: far enough above it that a hidden
// key has no mass even then. Finite, so that their difference is a number.
const float kHidden = -1e30, kLowestTop = -1e29;

struct Query {
  uint row;
  int position, sequence_start;
  int first_key, end_key;
};

Query query_of(uint row) {
  RowInfos rows = RowInfos(p.rows);
  const int position = rows.at[row].position;
  const int span_end = p.causal == kCausalButForSpans ? rows.at[row].span_end : 0;
  int two_way_end = rows.at[row].sequence_end;
  if (p.window != 0) two_way_end = min(two_way_end, position + int(p.window));
  return Query(row, position, rows.at[row].sequence_start,
               p.window == 0 ? 0 : max(0, position - int(p.window) + 1),
               p.causal != 0 ? max(position + 1, span_end) : two_way_end);
}

// Takes scale * q.k through the softcap, ALiBi and the mask.
float adjust_score(float scaled, Query query, uint head, int key) {
  precise float score = scaled;
  if (p.softcap != 0) score = p.softcap * exact_tanh(vec4(score / p.softcap)).x;
  if (p.slopes != 0) score = fma(Floats(p.slopes).at[head], float(key - query.position), score);
  const uint column = key - query.sequence_start;
  if (p.mask != 0 && column < p.mask_width) {
    score = max(score + Floats(row_at(p.mask, query.row, p.mask_stride)).at[column], kHidden);
  }
  return score;
}

// What a head's weighted sum is multiplied by, given its mass relative to exp(top).
float normalizer(uint head, float top, float mass) {
  if (mass == 0) return 0;
  return 1 / (p.sinks == 0 ? mass : mass + exp(min(Floats(p.sinks).at[head] - top, 80)));
}

Address result_of(uint row, uint head) {
  return row_at(p.result, row, p.heads * kValueSize) + 4 * head * kValueSize;
}

// Four columns of a head's result. They are means of f16 values if they are staged, so half of each
// is in range.
void store_result(uint row, uint head, uint column, vec4 four) {
  store_four(result_of(row, head), column, kValueSize, four);
  if (p.staged_rows == 0 || column >= kValueSize) return;
  const uint at = head * kValueSize + column;
  const Address piece = staged_piece(p.workspace, p.staged_rows, row, at / 8, p.for_direct != 0);
  WordPairs(piece).at[at / 4 % 2] = uvec2(packHalf2x16(four.xy / 2), packHalf2x16(four.zw / 2));
  if (at == 0) store_factor(p.workspace, p.staged_rows, row, p.heads * kValueSize, 2);
}

// A split's sum, and then its top and mass. `place` is the row's among those that are merged.
Vectors partial_of(uint place, uint head, uint split) {
  const uint index = (place * p.heads + head) * p.splits + split;
  const Address first = row_at(p.workspace, p.staged_rows, p.heads * kValueSize / 2 + 4);
  return Vectors(row_at(first, index, 8 * kValuePieces + 4));
}
