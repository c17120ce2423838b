#version 460
// Attention for a tile of a sequence's rows and one head, on cooperative matrices. Each subgroup
// has a fragment's height of queries; keys and values pass through shared memory a tile at a time.
// A run, which has few rows, takes several heads of a KV head at once, and may split the keys among
// workgroups for attend_rows to merge. With chosen blocks, it scores every key and hides the rest.
//
// A thread does not know which elements of a fragment it holds, so a row's maximum is dear. It is
// not needed: any `top` near it serves. Scores are only compared with the top, element by element,
// and the rows are reduced in the rare tile where one has outgrown it. Scores are in base 2.

#include "common.glsl"
#include "attend.glsl"
#include "blocks.glsl"

layout(constant_id = 6) const uint kFragment = 16;
layout(constant_id = 7) const uint kTileKeys = 32;    // divides a page
layout(constant_id = 8) const uint kOwnValues = 64;   // wide values are shared among workgroups
layout(constant_id = 9) const bool kAdjusts = false;  // has a softcap, ALiBi or a mask
layout(constant_id = 10) const uint kHeads = 1;

#define Sums FRAGMENT(float, Accumulator)
#define EACH_ELEMENT(e) UNROLLED for (int e = 0; e < top.length(); ++e)

const float kLog2E = 1.44269504, kSlack = 10;  // 2^kSlack is well within f16
const uint kFragmentPieces = kFragment / 8, kElements = kFragment * kFragment;
const uint kDepth = (kKeySize + kFragment - 1) / kFragment;
const uint kKeyFragments = kTileKeys / kFragment, kValueFragments = kOwnValues / kFragment;
// The quads in a line of shared memory. One more spreads the lines over the banks.
const uint kKeyQuads = kDepth * kFragmentPieces, kValueQuads = kOwnValues / 8;
const uint kKeyLine = kKeyQuads + 1, kValueLine = kValueQuads + 1, kMassLine = kTileKeys / 8 + 1;
const uint kKeyLoads = (kTileKeys * kKeyQuads + kThreads - 1) / kThreads;
const uint kValueLoads = (kTileKeys * kValueQuads + kThreads - 1) / kThreads;

shared uvec4 keys[kTileKeys * kKeyLine], values[kTileKeys * kValueLine];
shared uvec4 masses[kSubgroups * kFragment * kMassLine];
// Fragments load from multiples of 16 bytes, but a driver aligns floats only to 4. So every shared
// array here is a multiple of 16 bytes long.
shared float spilled[kSubgroups * kElements], row_results[kSubgroups * kFragment];
// 0, 1, 2 and so on. Loaded as a fragment, it tells a thread which elements it holds.
shared float element_places[kElements];

// Queries go row after row.
uint query_count, first_head;
Query first_query;
FRAGMENT(float16_t, A) queries[kDepth];
Sums scores[kKeyFragments], top, mass, sums[kValueFragments];
uvec4 next_keys[kKeyLoads], next_values[kValueLoads];

uvec4 load_f16(Address vector, uint i, uint pieces) {
  if (i >= pieces) return uvec4(0);
  return kKvType == kKvF16 ? Quads(vector).at[i]
                           : to_f16_saturating(load_cached(vector, i, pieces));
}

// Keys past the end repeat the last, since what the page holds there may not be numbers.
void fetch_tile(Address page, uint start, uint end) {
  UNROLLED for (uint j = 0; j < kKeyLoads; ++j) {
    const uint i = j * kThreads + THREAD, key = min(start + i / kKeyQuads, end - 1);
    next_keys[j] = load_f16(key_at(page, key), i % kKeyQuads, kKeyPieces);
  }
  UNROLLED for (uint j = 0; j < kValueLoads; ++j) {
    const uint i = j * kThreads + THREAD, key = min(start + i / kValueQuads, end - 1);
    const uint piece = gl_WorkGroupID.z * kValueQuads + i % kValueQuads;
    next_values[j] = load_f16(value_at(page, key), piece, kValuePieces);
  }
}

void share_tile() {
  UNROLLED for (uint j = 0; j < kKeyLoads; ++j) {
    const uint i = j * kThreads + THREAD;
    if (i < kTileKeys * kKeyQuads) keys[i + i / kKeyQuads] = next_keys[j];
  }
  UNROLLED for (uint j = 0; j < kValueLoads; ++j) {
    const uint i = j * kThreads + THREAD;
    if (i < kTileKeys * kValueQuads) values[i + i / kValueQuads] = next_values[j];
  }
}

void spill(Sums fragment) {
  sync_subgroup();
  coopMatStore(fragment, spilled, gl_SubgroupID * kElements, kFragment, kByRows);
  sync_subgroup();
}

// Gives every element its row's sum, or else its maximum.
Sums reduce_rows(Sums fragment, bool adds) {
  spill(fragment);
  for (uint r = gl_SubgroupInvocationID; r < kFragment; r += kLanes) {
    const uint row = gl_SubgroupID * kFragment + r;
    float result = adds ? 0 : kHidden;
    for (uint i = 0; i < kFragment; ++i) {
      const float x = spilled[row * kFragment + (i + r) % kFragment];
      result = adds ? result + x : max(result, x);
    }
    row_results[row] = result;
  }
  sync_subgroup();
  coopMatLoad(fragment, element_places, 0, kFragment, kByRows);
  EACH_ELEMENT(e) {
    fragment[e] = row_results[gl_SubgroupID * kFragment + uint(fragment[e]) / kFragment];
  }
  return fragment;
}

void raise_top(Sums largest) {
  Sums factor = reduce_rows(largest, false);
  EACH_ELEMENT(e) {
    const float raised = max(top[e], factor[e]);
    factor[e] = exp2(top[e] - raised);
    top[e] = raised;
    mass[e] *= factor[e];
  }
  UNROLLED for (uint v = 0; v < kValueFragments; ++v) EACH_ELEMENT(e) sums[v][e] *= factor[e];
}

uint head_of(uint index) { return first_head + index % kHeads; }

// Rows past the tile's last repeat it.
Query tile_query(uint index) {
  const uint row = min(index, query_count - 1) / kHeads;
  Query query = first_query;
  query.row += row;
  query.position += int(row);
  if (p.window != 0) query.first_key = max(0, query.position - int(p.window) + 1);
  if (p.causal != 0) {
    query.end_key = max(query.end_key, query.position + 1);
  } else if (p.window != 0) {
    query.end_key = query_of(query.row).end_key;
  }
  return query;
}

uint own_index(uint i) { return gl_SubgroupID * kFragment + i; }
Query own_query(uint i) { return tile_query(own_index(i)); }
uint own_masses() { return gl_SubgroupID * kFragment * kMassLine; }

// Queries become fragments by way of `keys`, as many at a time as it holds.
void load_queries() {
  ROLLED for (uint first = 0; first < query_count; first += kTileKeys) {
    barrier();
    for (uint i = THREAD; i < kTileKeys * kKeyQuads; i += kThreads) {
      const uint index = first + i / kKeyQuads;
      const Address row = row_at(p.queries, tile_query(index).row, p.query_stride);
      const Piece q = load_piece(row + 4 * head_of(index) * kKeySize, i % kKeyQuads * 8, kKeySize);
      keys[i + i / kKeyQuads] = to_f16_saturating(q * (p.scale * kLog2E));
    }
    barrier();
    const uint line = gl_SubgroupID * kFragment - first;
    if (line < kTileKeys) {
      UNROLLED for (uint d = 0; d < kDepth; ++d) {
        coopMatLoad(queries[d], keys, line * kKeyLine + d * kFragmentPieces, kKeyLine, kByRows);
      }
    }
  }
}

// A thread goes along one query's list, which is in rising order. It leaves a bit for each block
// that the keys at hand lie in, in the query's place among the results.
void mark_blocks(uint start, inout uint next) {
  const Query query = tile_query(THREAD);
  const uint first = start / kBlockTokens, stop = start + kTileKeys;
  const uint unfinished = uint(query.position + 1) / kBlockTokens - first;
  uint seen = unfinished < 32 ? 1u << unfinished : 0;
  ROLLED for (; next < kBlocks; ++next) {
    const uint block = chosen_block(query.row, next);
    if (block * kBlockTokens < stop) seen |= 1u << (block - first);
    if ((block + 1) * kBlockTokens > stop) break;
  }
  row_results[THREAD] = uintBitsToFloat(seen);
}

void score_keys() {
  UNROLLED for (uint k = 0; k < kKeyFragments; ++k) scores[k] = Sums(0);
  UNROLLED for (uint d = 0; d < kDepth; ++d) {
    UNROLLED for (uint k = 0; k < kKeyFragments; ++k) {
      FRAGMENT(float16_t, B) key;
      coopMatLoad(key, keys, k * kFragment * kKeyLine + d * kFragmentPieces, kKeyLine, kByColumns);
      scores[k] = coopMatMulAdd(queries[d], key, scores[k]);
    }
  }
}

void adjust_and_hide(int start) {
  Sums places;
  coopMatLoad(places, element_places, 0, kFragment, kByRows);
  EACH_ELEMENT(e) {
    const uint place = uint(places[e]);
    const Query query = own_query(place / kFragment);
    const uint head = head_of(own_index(place / kFragment));
    UNROLLED for (uint k = 0; k < kKeyFragments; ++k) {
      const int key = start + int(k * kFragment + place % kFragment);
      float score = scores[k][e];
      if (kAdjusts) score = kLog2E * adjust_score(score / kLog2E, query, head, key);
      if (kBlocks != 0) {
        const uint bit = uint(key) / kBlockTokens - uint(start) / kBlockTokens;
        const uint seen = floatBitsToUint(row_results[own_index(place / kFragment)]);
        if ((seen >> bit & 1) == 0) score = kHidden;
      }
      scores[k][e] = key >= query.first_key && key < query.end_key ? score : kHidden;
    }
  }
}

void add_values() {
  Sums largest = scores[0];
  float excess = 0;
  EACH_ELEMENT(e) {
    UNROLLED for (uint k = 1; k < kKeyFragments; ++k) largest[e] = max(largest[e], scores[k][e]);
    excess = max(excess, largest[e] - top[e]);
  }
  if (subgroupAny(excess > kSlack)) raise_top(largest);

  UNROLLED for (uint k = 0; k < kKeyFragments; ++k) {
    EACH_ELEMENT(e) {
      scores[k][e] = exp2(scores[k][e] - top[e]);
      mass[e] += scores[k][e];
    }
    const FRAGMENT(float16_t, Accumulator) rounded = FRAGMENT(float16_t, Accumulator)(scores[k]);
    coopMatStore(rounded, masses, own_masses() + k * kFragmentPieces, kMassLine, kByRows);
  }
  sync_subgroup();
  UNROLLED for (uint k = 0; k < kKeyFragments; ++k) {
    FRAGMENT(float16_t, A) weights;
    coopMatLoad(weights, masses, own_masses() + k * kFragmentPieces, kMassLine, kByRows);
    UNROLLED for (uint v = 0; v < kValueFragments; ++v) {
      FRAGMENT(float16_t, B) value;
      const uint first = k * kFragment * kValueLine + v * kFragmentPieces;
      coopMatLoad(value, values, first, kValueLine, kByRows);
      sums[v] = coopMatMulAdd(weights, value, sums[v]);
    }
  }
}

// `place` is that of the tile's first row in a list of rows to merge.
void store_results(uint place, uint split) {
  reduce_rows(mass, true);
  spill(top);
  for (uint r = gl_SubgroupInvocationID; r < kFragment; r += kLanes) {
    const uint index = own_index(r);
    const float row_top = spilled[index * kFragment] / kLog2E, row_mass = row_results[index];
    row_results[index] = p.splits == 1 ? normalizer(head_of(index), row_top, row_mass) : 1;
    if (p.splits > 1 && index < query_count) {
      partial_of(place + index / kHeads, head_of(index), split).at[2 * kValuePieces] =
          vec4(row_top, row_mass, 0, 0);
    }
  }
  ROLLED for (uint f = 0; f < kValueFragments; ++f) {
    Sums result = sums[0];
    UNROLLED for (uint v = 1; v < kValueFragments; ++v) {  // a variable index would leave registers
      if (v == f) result = sums[v];
    }
    spill(result);
    for (uint i = 4 * gl_SubgroupInvocationID; i < kElements; i += 4 * kLanes) {
      const uint index = own_index(i / kFragment), at = gl_SubgroupID * kElements + i;
      if (index >= query_count) break;
      const uint column = gl_WorkGroupID.z * kOwnValues + f * kFragment + i % kFragment;
      const vec4 four =
          vec4(spilled[at], spilled[at + 1], spilled[at + 2], spilled[at + 3]) * row_results[index];
      if (p.splits == 1) {
        store_result(tile_query(index).row, head_of(index), column, four);
      } else {
        store_four(Address(partial_of(place + index / kHeads, head_of(index), split)), column,
                   kValueSize, four);
      }
    }
  }
}

void main() {
  const uint split = gl_WorkGroupID.x % p.splits;
  const uint place = QueryTiles(p.work).at[gl_WorkGroupID.y].place;
  first_head = gl_WorkGroupID.x / p.splits * kHeads;
  query_count = QueryTiles(p.work).at[gl_WorkGroupID.y].rows * kHeads;
  first_query = query_of(QueryTiles(p.work).at[gl_WorkGroupID.y].first_row);
  const Address pages = RowInfos(p.rows).at[first_query.row].pages;
  const uint kv_head = first_head / (p.heads / p.kv_heads);
  const uint first_tile = first_query.first_key / kTileKeys;
  const int all_end = tile_query(query_count).end_key;
  const uint tiles = ceil_div(all_end, kTileKeys) - first_tile;
  const int first = int((first_tile + tiles * split / p.splits) * kTileKeys);
  const int end = min(all_end, int((first_tile + tiles * (split + 1) / p.splits) * kTileKeys));
  if (first < end) fetch_tile(head_in_page(pages, p.cache, kv_head, first), first, end);
  for (uint i = THREAD; i < kElements; i += kThreads) element_places[i] = float(i);
  load_queries();
  top = Sums(kLowestTop);
  mass = Sums(0);
  UNROLLED for (uint v = 0; v < kValueFragments; ++v) sums[v] = Sums(0);

  const Query earliest = own_query(0), latest = own_query(kFragment - 1);
  const bool has_queries = own_index(0) < query_count;
  uint next_block = 0;
  ROLLED for (int start = first; start < end; start += int(kTileKeys)) {
    const int stop = start + int(kTileKeys);
    const Address next_page = head_in_page(pages, p.cache, kv_head, min(stop, last_before(end)));
    barrier();
    share_tile();
    if (kBlocks != 0 && THREAD < kSubgroups * kFragment) mark_blocks(start, next_block);
    barrier();
    if (stop < end) fetch_tile(next_page, stop, end);
    if (has_queries) {
      score_keys();
      const bool hides = kBlocks != 0 || start < latest.first_key || stop > earliest.end_key;
      if (kAdjusts || hides) adjust_and_hide(start);
      add_values();
    }
  }
  if (has_queries) store_results(place, split);
}
