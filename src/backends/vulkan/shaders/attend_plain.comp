#version 460
// Attention for a tile of a sequence's rows and one head, without cooperative matrices. Keys and
// values pass through shared memory a run at a time. Four threads have a query: each keeps every
// fourth piece of it, and of its weighted sum, in registers.
//
// With kMirrors, a row gets the very bits that attend_rows would give it. Keys are then taken in
// that shader's order, a slice of a split at a time, and the slices and splits are merged in turn.
// Keys that a row cannot see have no mass and change nothing, so its neighbours do not matter.

#include "common.glsl"
#include "attend.glsl"
#include "softmax.glsl"

layout(constant_id = 6) const uint kRunKeys = 16;   // a multiple of 4
layout(constant_id = 7) const uint kOwnPieces = 8;  // wide values are shared among workgroups
layout(constant_id = 8) const bool kMirrors = false;
layout(constant_id = 9) const uint kSlices = 1;

#define HEAD gl_WorkGroupID.x
#define PART (THREAD % 4)
#define EACH_SUM(v) UNROLLED for (uint v = 0; v < kSums; ++v)

const uint kQueryPieces = (kKeyPieces + 3) / 4, kSums = (kOwnPieces + 3) / 4;
const uint kKeyLine = 4 * kQueryPieces, kValueLine = 4 * kSums;  // in pieces, padded with zeros

shared vec4 keys[2 * kRunKeys * kKeyLine], values[2 * kRunKeys * kValueLine];
shared float scores[kRunKeys * kThreads / 4];

Query query;
Piece query_pieces[kQueryPieces];
Softmax slice_sums[kSums], split_sums[kSums], totals[kSums];

// Keys past the end repeat the last, since what the page holds there may not be numbers.
void share_run(Address pages, int first, int end) {
  const uint kv_head = HEAD / (p.heads / p.kv_heads);
  ROLLED for (uint i = THREAD; i < kRunKeys * (kKeyLine + kValueLine); i += kThreads) {
    const bool is_key = i < kRunKeys * kKeyLine;
    const uint at = is_key ? i : i - kRunKeys * kKeyLine;
    const uint line = is_key ? at / kKeyLine : at / kValueLine;
    const uint piece = is_key ? at % kKeyLine : gl_WorkGroupID.z * kOwnPieces + at % kValueLine;
    const uint key = min(first + int(line * kSlices), last_before(end));
    const uint pieces = is_key ? kKeyPieces : kValuePieces;
    const Address page = head_in_page(pages, p.cache, kv_head, key);
    Piece x = kZeros;
    if (piece < pieces) {
      x = load_cached(is_key ? key_at(page, key) : value_at(page, key), piece, pieces);
    }
    if (is_key) {
      keys[2 * at] = x[0];
      keys[2 * at + 1] = x[1];
    } else {
      values[2 * at] = x[0];
      values[2 * at + 1] = x[1];
    }
  }
}

uint score_at(uint line) { return line * (kThreads / 4) + THREAD / 4; }

// Four keys at a time, of which each of the query's threads finishes one.
void score_run(int first) {
  ROLLED for (uint line = 0; line < kRunKeys; line += 4) {
    vec4 sums = vec4(0);
    UNROLLED for (uint i = 0; i < kQueryPieces; ++i) {
      UNROLLED for (uint k = 0; k < 4; ++k) {
        const uint at = 2 * ((line + k) * kKeyLine + 4 * i + PART);
        sums[k] = add_dot(sums[k], Piece(keys[at], keys[at + 1]), query_pieces[i]);
      }
    }
    precise const vec4 pairs = sums + subgroupShuffleXor(sums, 1);
    precise const vec4 dots = pairs + subgroupShuffleXor(pairs, 2);
    const int key = first + int((line + PART) * kSlices);
    const bool visible = key >= query.first_key && key < query.end_key;
    scores[score_at(line + PART)] = visible ? score_of(dots[PART], query, HEAD, key) : kHidden;
  }
}

void add_run() {
  float top = kLowestTop;
  for (uint line = 0; line < kRunKeys; ++line) top = max(top, scores[score_at(line)]);
  EACH_SUM(v) raise_top(slice_sums[v], top);
  for (uint line = 0; line < kRunKeys; ++line) {
    const float mass = mass_of(scores[score_at(line)], slice_sums[0].top);
    EACH_SUM(v) {
      const uint at = 2 * (line * kValueLine + 4 * v + PART);
      add_value(slice_sums[v], Piece(values[at], values[at + 1]), mass);
    }
  }
}

// Every kSlices-th key from `first`, up to `stop`.
void attend_slice(Address pages, int first, int stop, int end) {
  EACH_SUM(v) slice_sums[v] = kNoKeys;
  ROLLED for (int start = first; start < stop; start += int(kRunKeys * kSlices)) {
    barrier();
    share_run(pages, start, end);
    barrier();
    score_run(start);
    barrier();
    add_run();
  }
}

void main() {
  const QueryTile tile = QueryTiles(p.work).at[gl_WorkGroupID.y];
  query = query_of(tile.first_row + min(THREAD / 4, tile.rows - 1));
  const int first = query_of(tile.first_row).first_key;
  const int end = query_of(tile.first_row + tile.rows - 1).end_key;
  const Address pages = RowInfos(p.rows).at[tile.first_row].pages;
  const Address row = row_at(p.queries, query.row, p.query_stride) + 4 * HEAD * kKeySize;
  UNROLLED for (uint i = 0; i < kQueryPieces; ++i) {
    query_pieces[i] = load_piece(row, 8 * (4 * i + PART), kKeySize);
  }

  if (kMirrors) {
    EACH_SUM(v) totals[v] = kNoKeys;
    ROLLED for (int start = first; start < end; start += int(p.split_keys)) {
      EACH_SUM(v) split_sums[v] = kNoKeys;
      ROLLED for (uint slice = 0; slice < kSlices; ++slice) {
        attend_slice(pages, start + int(slice), min(end, start + int(p.split_keys)), end);
        EACH_SUM(v) merge(split_sums[v], slice_sums[v]);
      }
      EACH_SUM(v) merge(totals[v], split_sums[v]);
    }
  } else {
    attend_slice(pages, first, end, end);
    EACH_SUM(v) totals[v] = slice_sums[v];
  }

  if (THREAD / 4 >= tile.rows) return;
  EACH_SUM(v) {
    const uint piece = gl_WorkGroupID.z * kOwnPieces + 4 * v + PART;
    store_piece(result_of(query.row, HEAD), 8 * piece, kValueSize, normalized(totals[v], HEAD));
  }
}
