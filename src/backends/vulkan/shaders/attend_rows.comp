#version 460
// Attention for one row, in one dispatch. A workgroup has kHeads query heads of one KV head, and a
// split of the keys. For each tile of them, four threads score a key for all the heads; then a
// thread takes a piece of the values, for one head and every kSlices-th key, with its own online
// softmax. The slices are merged at the end. If there are several splits, a second dispatch with
// kMerging merges them in the same way.
//
// Tiles and splits count from the row's first key, so its bits do not depend on the batch.

#include "common.glsl"
#include "attend.glsl"

layout(constant_id = 6) const uint kHeads = 1;
layout(constant_id = 7) const uint kSlices = 1;
layout(constant_id = 8) const bool kMerging = false;

const uint kTileKeys = kThreads / 4, kSliceThreads = kHeads * kValuePieces;

shared vec4 queries[kHeads * kKeyPieces * 2];
shared float scores[kHeads * kTileKeys];
shared Address values[kTileKeys];
shared vec4 slice_sums[2 * kThreads];
shared vec2 slice_masses[kThreads];

// A weighted sum of values and its mass, both relative to exp(top).
struct Softmax {
  Piece sum;
  float top, mass;
};

void raise_top(inout Softmax softmax, float top) {
  top = max(top, softmax.top);
  const float factor = exp(softmax.top - top);
  precise const Piece sum = softmax.sum * factor;
  precise const float mass = softmax.mass * factor;
  softmax = Softmax(sum, top, mass);
}

void merge(inout Softmax softmax, Piece sum, vec2 top_and_mass) {
  raise_top(softmax, top_and_mass.x);
  const float factor = exp(top_and_mass.x - softmax.top);
  softmax.sum = add_scaled(softmax.sum, sum, factor);
  softmax.mass = fma(top_and_mass.y, factor, softmax.mass);
}

// A split's sum, and then its top and mass.
Vectors partial_of(uint head, uint split) {
  const uint index = (gl_WorkGroupID.x * p.heads + head) * p.splits + split;
  return Vectors(row_at(p.partials, index, 8 * kValuePieces + 4));
}

void score_key(Query query, Address page, uint first_head, int key, bool visible) {
  float sums[kHeads];
  UNROLLED for (uint h = 0; h < kHeads; ++h) sums[h] = 0;
  for (uint round = 0; round < (kKeyPieces + 3) / 4; ++round) {
    const uint i = 4 * round + THREAD % 4;
    if (kKeyPieces % 4 != 0 && i >= kKeyPieces) break;
    const Piece k = load_cached(key_at(page, key), i, kKeyPieces);
    UNROLLED for (uint h = 0; h < kHeads; ++h) {
      const uint at = 2 * (h * kKeyPieces + i);
      sums[h] = add_dot(sums[h], k, Piece(queries[at], queries[at + 1]));
    }
  }
  UNROLLED for (uint h = 0; h < kHeads; ++h) {
    sums[h] += subgroupShuffleXor(sums[h], 1);
    sums[h] += subgroupShuffleXor(sums[h], 2);
  }
  for (uint h = THREAD % 4; h < kHeads; h += 4) {
    float sum = sums[0];
    UNROLLED for (uint i = 1; i < kHeads; ++i) sum = i == h ? sums[i] : sum;
    scores[h * kTileKeys + THREAD / 4] =
        visible ? adjust_score(sum * p.scale, query, first_head + h, key) : kHidden;
  }
}

void add_values(inout Softmax softmax, uint h, uint piece, uint slice) {
  float top = kLowestTop;
  for (uint i = 0; i < kTileKeys / kSlices; ++i) {
    top = max(top, scores[h * kTileKeys + i * kSlices + slice]);
  }
  raise_top(softmax, top);
  for (uint i = 0; i < kTileKeys / kSlices; ++i) {
    const uint key = i * kSlices + slice;
    const Piece value = load_cached(values[key], piece, kValuePieces);
    const float mass = exp(scores[h * kTileKeys + key] - softmax.top);
    softmax.sum = add_scaled(softmax.sum, value, mass);
    softmax.mass += mass;
  }
}

void main() {
  const uint row = Words(p.work).at[gl_WorkGroupID.x];
  const uint first_head = gl_WorkGroupID.y * kHeads, split = gl_WorkGroupID.z;
  const uint slice = THREAD / kSliceThreads, piece = THREAD % kValuePieces;
  const uint h = THREAD % kSliceThreads / kValuePieces, head = first_head + h;
  const Query query = query_of(row);
  Softmax softmax = Softmax(kZeros, kLowestTop, 0);

  if (kMerging) {
    const uint splits = ceil_div(query.end_key - query.first_key, p.split_keys);
    for (uint s = slice; slice < kSlices && s < splits; s += kSlices) {
      Vectors partial = partial_of(head, s);
      merge(softmax, Piece(partial.at[2 * piece], partial.at[2 * piece + 1]),
            partial.at[2 * kValuePieces].xy);
    }
  } else {
    const Address pages = RowInfos(p.rows).at[row].pages;
    for (uint i = THREAD; i < kHeads * kKeyPieces; i += kThreads) {
      const uint offset = 4 * (first_head + i / kKeyPieces) * kKeySize;
      const Piece q =
          load_piece(row_at(p.queries, row, p.query_stride) + offset, i % kKeyPieces * 8, kKeySize);
      queries[2 * i] = q[0];
      queries[2 * i + 1] = q[1];
    }
    const int first = query.first_key + int(split * p.split_keys);
    const int end = min(query.end_key, first + int(p.split_keys));
    if (first >= end) return;
    for (int start = first; start < end; start += int(kTileKeys)) {
      // Keys past the end repeat the last, so that loads need no guard.
      const int wanted = start + int(THREAD / 4), key = min(wanted, end - 1);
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
    merge(softmax, Piece(slice_sums[other], slice_sums[kThreads + other]), slice_masses[other]);
  }
  if (kMerging || p.splits == 1) {
    store_piece(result_of(row, head), 8 * piece, kValueSize,
                softmax.sum * normalizer(head, softmax.top, softmax.mass));
  } else {
    Vectors partial = partial_of(head, split);
    partial.at[2 * piece] = softmax.sum[0];
    partial.at[2 * piece + 1] = softmax.sum[1];
    if (piece == 0) partial.at[2 * kValuePieces] = vec4(softmax.top, softmax.mass, 0, 0);
  }
}
