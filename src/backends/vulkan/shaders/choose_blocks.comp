#version 460
// ChooseBlocks, in three dispatches with a row in each column of workgroups. A page holds its
// blocks' keys as floats, one after another.

#include "common.glsl"
#include "angles.glsl"
#include "reduce.glsl"

layout(constant_id = 3) const uint kPhase = kStoreBlocks;
layout(push_constant) uniform Arguments { BlockArguments p; };

shared uvec2 found[kThreads];  // by each thread: scores above the least chosen one, and ties

uint row, blocks;  // those that are whole

Address key_of(uint block) {
  const uint position = block * p.block_tokens;
  Addresses pages = Addresses(RowInfos(p.rows).at[row].pages);
  const Address page = pages.at[position / kPageTokens * p.cache.groups + p.cache.group];
  return row_at(page + p.cache.offset, position % kPageTokens / p.block_tokens, p.size);
}

Address scores() { return row_at(p.scores, gl_WorkGroupID.x, p.score_stride); }

void store_key() {
  const uint first = (blocks - 1) * p.block_tokens;
  Floats x = Floats(row_at(p.keys, row, p.key_stride));
  for (uint i = THREAD; i < p.size; i += kThreads) {
    precise float y = x.at[i];
    if (i < 2 * p.pairs) {
      const float angle = within_a_turn(float(first) * Floats(p.frequencies).at[i % p.pairs]);
      const float other = i < p.pairs ? -x.at[i + p.pairs] : x.at[i - p.pairs];
      y = (y * cos(angle) + other * sin(angle)) * p.factor;
    }
    Floats(key_of(blocks - 1)).at[i] = y;
  }
}

void score_block(uint block) {
  const Address key = key_of(block), queries = row_at(p.queries, row, p.query_stride);
  precise float score = 0;
  for (uint head = 0; head < p.heads; ++head) {
    float sum = 0;
    for (uint i = 0; i < p.size; i += 8) {
      const Piece query = load_piece(queries + 4 * head * p.size, i, p.size);
      sum = add_dot(sum, query, load_piece(key, i, p.size));
    }
    score += sum > 0 ? sum : 0;
  }
  Floats(scores()).at[block] = score;
}

// No score is negative, so their bits are in their order, and the least chosen one is found a bit at
// a time.
void select_blocks(Floats result) {
  Words bits = Words(scores());
  uint least = 0;
  ROLLED for (uint bit = 1u << 30; bit != 0; bit >>= 1) {
    float count = 0;
    for (uint i = THREAD; i < blocks; i += kThreads) count += float(bits.at[i] >= (least | bit));
    if (workgroup_sum(count) >= float(p.count)) least |= bit;
  }

  const uint each = ceil_div(blocks, kThreads), first = THREAD * each, end = min(first + each, blocks);
  uvec2 own = uvec2(0), before = uvec2(0);
  for (uint i = first; i < end; ++i) own += uvec2(bits.at[i] > least, bits.at[i] == least);
  found[THREAD] = own;
  barrier();
  uint wanted = p.count;  // of the ties
  for (uint thread = 0; thread < kThreads; ++thread) {
    wanted -= found[thread].x;
    if (thread < THREAD) before += found[thread];
  }
  uint next = before.x + min(before.y, wanted);
  for (uint i = first; i < end; ++i) {
    const bool ties = bits.at[i] == least;
    if (bits.at[i] > least || (ties && before.y < wanted)) result.at[next++] = float(i);
    before.y += uint(ties);
  }
}

void main() {
  row = p.first_row + gl_WorkGroupID.x;
  const uint tokens = RowInfos(p.rows).at[row].position + 1;
  blocks = tokens / p.block_tokens;
  if (kPhase == kStoreBlocks) {
    if (tokens % p.block_tokens == 0) store_key();
  } else if (kPhase == kScoreBlocks) {
    const uint block = gl_WorkGroupID.y * kThreads + THREAD;
    if (blocks > p.count && block < blocks) score_block(block);
  } else {
    Floats result = Floats(row_at(p.result, row, p.count));
    if (blocks > p.count) {
      select_blocks(result);
    } else {
      for (uint i = THREAD; i < p.count; i += kThreads) result.at[i] = float(i);
    }
  }
}
