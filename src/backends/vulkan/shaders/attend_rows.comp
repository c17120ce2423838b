#version 460
// Attention for one row, in one dispatch. A workgroup has kHeads query heads of one KV head, and a
// split of the keys. For each tile of them, four threads score a key for all the heads; then a
// thread takes a piece of the values, for one head and every kSlices-th key, with its own online
// softmax. The slices are merged at the end. If there are several splits, a second dispatch with
// kMerging merges them in the same way.
//
// Tiles and splits count from the row's first key, so its bits do not depend on the batch.
// attend_plain can mirror this order of sums: change both together.

#include "common.glsl"
#include "attend.glsl"
#include "blocks.glsl"
#include "softmax.glsl"

layout(constant_id = 6) const uint kHeads = 1;
layout(constant_id = 7) const uint kSlices = 1;
layout(constant_id = 8) const bool kMerging = false;
layout(constant_id = 9) const uint kRunKeys = 1;  // of a slice, between changes of its top
layout(constant_id = 10) const bool kIsLatent = false;

const uint kTileKeys = kThreads / 4, kSliceThreads = kHeads * kValuePieces;

const uint kScoredPieces = kKeyPieces + (kIsLatent ? kValuePieces : 0);
shared vec4 queries[kHeads * kScoredPieces * 2];
shared float scores[kHeads * kTileKeys];
shared Address values[kTileKeys];
shared vec4 slice_sums[2 * kThreads];
shared vec2 slice_masses[kThreads];

// With chosen blocks, keys are counted among those that the row sees.
uint position_of(Query query, uint key) {
  if (kBlocks == 0) return key;
  uint block = uint(query.position) / kBlockTokens;
  if (key < kBlocks * kBlockTokens) {
    block = chosen_block(query.row, key / kBlockTokens);
  }
  return block * kBlockTokens + key % kBlockTokens;
}

// Piece i of what a head scores a token by.
Piece query_piece(uint row, uint head, uint i) {
  if (kIsLatent && i >= kKeyPieces) {
    const Address first = row_at(p.mask, row, p.mask_stride) + 4 * head * kValueSize;
    return load_piece(first, 8 * (i - kKeyPieces), kValueSize);
  }
  return load_piece(row_at(p.queries, row, p.query_stride) + 4 * head * kKeySize, 8 * i, kKeySize);
}

void score_key(Query query, Address page, uint first_head, int key, bool visible) {
  float sums[kHeads];
  UNROLLED for (uint h = 0; h < kHeads; ++h) sums[h] = 0;
  for (uint round = 0; round < (kScoredPieces + 3) / 4; ++round) {
    const uint i = 4 * round + THREAD % 4;
    if (kScoredPieces % 4 != 0 && i >= kScoredPieces) break;
    const Piece k = kIsLatent && i >= kKeyPieces
                        ? load_cached(value_at(page, key), i - kKeyPieces, kValuePieces)
                        : load_cached(key_at(page, key), i, kKeyPieces);
    UNROLLED for (uint h = 0; h < kHeads; ++h) {
      const uint at = 2 * (h * kScoredPieces + i);
      sums[h] = add_dot(sums[h], k, Piece(queries[at], queries[at + 1]));
    }
  }
  UNROLLED for (uint h = 0; h < kHeads; ++h) {
    precise const float pair = sums[h] + subgroupShuffleXor(sums[h], 1);
    precise const float dot = pair + subgroupShuffleXor(pair, 2);
    sums[h] = dot;
  }
  for (uint h = THREAD % 4; h < kHeads; h += 4) {
    float sum = sums[0];
    UNROLLED for (uint i = 1; i < kHeads; ++i) sum = i == h ? sums[i] : sum;
    scores[h * kTileKeys + THREAD / 4] =
        visible ? score_of(sum, query, first_head + h, key) : kHidden;
  }
}

void add_values(inout Softmax softmax, uint h, uint piece, uint slice) {
  for (uint first = 0; first < kTileKeys / kSlices; first += kRunKeys) {
    float top = kLowestTop;
    for (uint i = 0; i < kRunKeys; ++i) {
      top = max(top, scores[h * kTileKeys + (first + i) * kSlices + slice]);
    }
    raise_top(softmax, top);
    for (uint i = 0; i < kRunKeys; ++i) {
      const uint key = (first + i) * kSlices + slice;
      add_value(softmax, load_cached(values[key], piece, kValuePieces),
                mass_of(scores[h * kTileKeys + key], softmax.top));
    }
  }
}

void main() {
  const uint row = Words(p.work).at[gl_WorkGroupID.x];
  const uint first_head = gl_WorkGroupID.y * kHeads, split = gl_WorkGroupID.z;
  const uint slice = THREAD / kSliceThreads, piece = THREAD % kValuePieces;
  const uint h = THREAD % kSliceThreads / kValuePieces, head = first_head + h;
  Query query = query_of(row);
  if (kBlocks != 0) {
    const uint keys = query.end_key;
    query.end_key = int(min(keys, kBlocks * kBlockTokens + keys % kBlockTokens));
  }
  Softmax softmax = kNoKeys;

  if (kMerging) {
    const uint keys = query.end_key - query.first_key;
    const uint splits = p.split_keys == kEvenSplits ? p.splits : ceil_div(keys, p.split_keys);
    for (uint s = slice; slice < kSlices && s < splits; s += kSlices) {
      Vectors partial = partial_of(gl_WorkGroupID.x, head, s);
      const Piece sum = Piece(partial.at[2 * piece], partial.at[2 * piece + 1]);
      const vec2 top_and_mass = partial.at[2 * kValuePieces].xy;
      merge(softmax, Softmax(sum, top_and_mass.x, top_and_mass.y));
    }
  } else {
    const Address pages = RowInfos(p.rows).at[row].pages;
    for (uint i = THREAD; i < kHeads * kScoredPieces; i += kThreads) {
      const Piece q = query_piece(row, first_head + i / kScoredPieces, i % kScoredPieces);
      queries[2 * i] = q[0];
      queries[2 * i + 1] = q[1];
    }
    const int first = query.first_key + int(split * p.split_keys);
    const int end = min(query.end_key, first + int(p.split_keys));
    if (first >= end) return;
    for (int start = first; start < end; start += int(kTileKeys)) {
      // Keys past the end repeat the last, so that loads need no guard.
      const int wanted = start + int(THREAD / 4), key = int(position_of(query, min(wanted, last_before(end))));
      const Address page = head_in_page(pages, p.cache, first_head / (p.heads / p.kv_heads), key);
      barrier();
      if (THREAD % 4 == 0) values[THREAD / 4] = value_at(page, key);
      score_key(query, page, first_head, key, wanted < end);
      barrier();
      if (slice < kSlices) add_values(softmax, h, piece, slice);
    }
  }

  slice_sums[THREAD] = softmax.sum[0];
  slice_sums[kThreads + THREAD] = softmax.sum[1];
  slice_masses[THREAD] = vec2(softmax.top, softmax.mass);
  barrier();
  if (slice != 0) return;
  for (uint s = 1; s < kSlices; ++s) {
    const uint other = THREAD + s * kSliceThreads;
    const Piece sum = Piece(slice_sums[other], slice_sums[kThreads + other]);
    merge(softmax, Softmax(sum, slice_masses[other].x, slice_masses[other].y));
  }
  if (kMerging || p.splits == 1) {
    const Piece result = normalized(softmax, head);
    UNROLLED for (uint i = 0; i < 2; ++i) store_result(row, head, 8 * piece + 4 * i, result[i]);
  } else {
    Vectors partial = partial_of(gl_WorkGroupID.x, head, split);
    partial.at[2 * piece] = softmax.sum[0];
    partial.at[2 * piece + 1] = softmax.sum[1];
    if (piece == 0) partial.at[2 * kValuePieces] = vec4(softmax.top, softmax.mass, 0, 0);
  }
}
