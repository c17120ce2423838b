// Attention to a latent or to chosen blocks of keys, and the choice of those blocks.
#pragma once

#include "backends/cuda/kernels/attention/attention.h"

namespace lanner::cuda {

inline constexpr int kMaxSparseHeadSize = 256;

// See ChosenBlocks. There are none if `tokens` is 0.
struct BlockList {
  Floats list;
  int count = 0, tokens = 0;

  constexpr int most_keys() const { return (count + 1) * tokens - 1; }
  constexpr int keys_among(int keys) const {
    return keys <= most_keys() ? keys : count * tokens + keys % tokens;
  }
};

// Causal, with plain scores. It needs ready_queries, and with `blocks`, each row alone.
struct GatheredAttention {
  Attention attention;
  Operand value_queries;  // for a latent cache
  BlockList blocks;
  Runs runs;
  int first_row;    // of the runs, if they have no list
  int longest;      // no sequence has more keys
  float* partials;  // kGatheredSplits * query heads * (size + kPartialPadding) floats
};
inline constexpr int kGatheredSplits = 1024;
// Two floats would do, but then stores would cover only parts of sectors.
inline constexpr int kPartialPadding = 16;
void launch_gathered_attention(Queue& queue, const GatheredAttention& task, const Work& work);

// Writes the keys of each row's blocks as bits, as many as there is room for.
struct BlockMarks {
  const RowInfo* rows;
  BlockList blocks;
  KeyBits out;
};
void launch_block_marks(Queue& queue, const BlockMarks& marks, int rows);

// A ChooseBlocks op. The cache's keys are float32, as [page][four columns][block].
struct BlockChoice {
  const RowInfo* rows;
  Floats queries, keys;
  int heads;
  RopeTable rope;
  KvCache cache;
  BlockList out;
  float* scores;
  int64_t score_floats;  // at least one row's
};
void launch_block_choice(Queue& queue, const BlockChoice& choice, int rows, int sequences,
                         int longest);

}  // namespace lanner::cuda
