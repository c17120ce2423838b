#version 460
// Attention for a tile of a sequence's rows, without cooperative matrices. Keys and values pass
// through shared memory a run at a time, and reading them there is the bound, so a workgroup takes
// several heads that share them. Four threads have a row: each keeps every fourth piece of its
// queries, and of their weighted sums, in registers.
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
layout(constant_id = 10) const uint kHeads = 1;

// A row's threads are not side by side: NVIDIA's cards load faster if neighbours want the same.
const uint kApart = kLanes > 4 ? 2 : 1;
#define PART (THREAD / kApart % 4)
#define ROW (THREAD / (4 * kApart) * kApart + THREAD % kApart)
#define HEAD (gl_WorkGroupID.x * kHeads + h)
#define EACH_HEAD UNROLLED for (uint h = 0; h < kHeads; ++h)
#define EACH_SUM UNROLLED for (uint v = 0; v < kHeads * kSums; ++v)

const uint kQueryPieces = (kKeyPieces + 3) / 4, kSums = (kOwnPieces + 3) / 4;
const uint kKeyLine = 4 * kQueryPieces, kValueLine = 4 * kSums;  // in pieces, padded with zeros

shared vec4 keys[2 * kRunKeys * kKeyLine], values[2 * kRunKeys * kValueLine];
shared float scores[kHeads * kRunKeys * kThreads / 4];  // which become masses

Query query;
Piece query_pieces[kHeads * kQueryPieces];
Softmax slice_sums[kHeads * kSums], split_sums[kHeads * kSums], totals[kHeads * kSums];

// Keys past the end repeat the last, since what the page holds there may not be numbers.
void share_run(Address pages, int first, int end) {
  const uint kv_head = gl_WorkGroupID.x * kHeads / (p.heads / p.kv_heads);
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

uint score_at(uint h, uint line) {
  return ((h * kRunKeys + line) / 4 * (kThreads / 4) + ROW) * 4 + line % 4;
}

// Of four sums that the row's threads each have a part of, the whole of number PART.
float own_total(vec4 parts) {
  const bool odd = PART % 2 == 1, late = PART >= 2;
  precise const vec2 pairs =
      (odd ? parts.yw : parts.xz) + subgroupShuffleXor(odd ? parts.xz : parts.yw, kApart);
  precise const float total =
      (late ? pairs.y : pairs.x) + subgroupShuffleXor(late ? pairs.x : pairs.y, 2 * kApart);
  return total;
}

// Four keys at a time, of which each of the row's threads finishes one.
void weigh_run(int first) {
  float tops[kHeads];
  EACH_HEAD tops[h] = kLowestTop;
  ROLLED for (uint line = 0; line < kRunKeys; line += 4) {
    vec4 sums[kHeads];
    EACH_HEAD sums[h] = vec4(0);
    UNROLLED for (uint i = 0; i < kQueryPieces; ++i) {
      UNROLLED for (uint k = 0; k < 4; ++k) {
        const uint at = 2 * ((line + k) * kKeyLine + 4 * i + PART);
        const Piece piece = Piece(keys[at], keys[at + 1]);
        EACH_HEAD sums[h][k] = add_dot(sums[h][k], piece, query_pieces[h * kQueryPieces + i]);
      }
    }
    const int key = first + int((line + PART) * kSlices);
    const bool visible = key >= query.first_key && key < query.end_key;
    EACH_HEAD {
      const float dot = own_total(sums[h]);
      const float score = visible ? score_of(dot, query, HEAD, key) : kHidden;
      scores[score_at(h, line + PART)] = score;
      tops[h] = max(tops[h], score);
    }
  }
  EACH_HEAD {
    tops[h] = max(tops[h], subgroupShuffleXor(tops[h], kApart));
    tops[h] = max(tops[h], subgroupShuffleXor(tops[h], 2 * kApart));
  }
  EACH_SUM raise_top(slice_sums[v], tops[v / kSums]);
  for (uint line = 0; line < kRunKeys; line += 4) {
    EACH_HEAD {
      const uint at = score_at(h, line + PART);
      scores[at] = mass_of(scores[at], slice_sums[h * kSums].top);
    }
  }
}

// Only a head's first sum adds up the masses, and the others then copy its total.
void add_run() {
  ROLLED for (uint first = 0; first < kRunKeys; first += 4) {
    UNROLLED for (uint k = 0; k < 4; ++k) {
      UNROLLED for (uint i = 0; i < kSums; ++i) {
        const uint at = 2 * ((first + k) * kValueLine + 4 * i + PART);
        const Piece piece = Piece(values[at], values[at + 1]);
        EACH_HEAD add_value(slice_sums[h * kSums + i], piece, scores[score_at(h, first) + k]);
      }
    }
    EACH_SUM slice_sums[v].mass = slice_sums[v / kSums * kSums].mass;
  }
}

// Every kSlices-th key from `first`, up to `stop`.
void attend_slice(Address pages, int first, int stop, int end) {
  EACH_SUM slice_sums[v] = kNoKeys;
  ROLLED for (int start = first; start < stop; start += int(kRunKeys * kSlices)) {
    barrier();
    share_run(pages, start, end);
    barrier();
    weigh_run(start);
    barrier();
    add_run();
  }
}

void main() {
  const QueryTile tile = QueryTiles(p.work).at[gl_WorkGroupID.y];
  query = query_of(tile.first_row + min(ROW, tile.rows - 1));
  const int first = query_of(tile.first_row).first_key;
  const int end = query_of(tile.first_row + tile.rows - 1).end_key;
  const Address pages = RowInfos(p.rows).at[tile.first_row].pages;
  EACH_HEAD {
    const Address row = row_at(p.queries, query.row, p.query_stride) + 4 * HEAD * kKeySize;
    UNROLLED for (uint i = 0; i < kQueryPieces; ++i) {
      query_pieces[h * kQueryPieces + i] = load_piece(row, 8 * (4 * i + PART), kKeySize);
    }
  }

  if (kMirrors) {
    EACH_SUM totals[v] = kNoKeys;
    ROLLED for (int start = first; start < end; start += int(p.split_keys)) {
      EACH_SUM split_sums[v] = kNoKeys;
      ROLLED for (uint slice = 0; slice < kSlices; ++slice) {
        attend_slice(pages, start + int(slice), min(end, start + int(p.split_keys)), end);
        EACH_SUM merge(split_sums[v], slice_sums[v]);
      }
      EACH_SUM merge(totals[v], split_sums[v]);
    }
  } else {
    attend_slice(pages, first, end, end);
    EACH_SUM totals[v] = slice_sums[v];
  }

  if (ROW >= tile.rows) return;
  EACH_SUM {
    const uint h = v / kSums, piece = gl_WorkGroupID.z * kOwnPieces + v % kSums * 4 + PART;
    store_piece(result_of(query.row, HEAD), 8 * piece, kValueSize, normalized(totals[v], HEAD));
  }
}
