// Attention to a latent or to chosen blocks, and the choice of those.
#include <algorithm>
#include <bit>

#include "backends/cuda/kernels/sparse.h"
#include "backends/cuda/plan.h"
#include "base/error.h"

namespace lanner::cuda {
namespace {

constexpr int64_t kScoreFloats = 16 << 20;

struct GatheredStage {
  GatheredAttention planned;
  Rows kind;
  int group;

  void operator()(Queue& queue, const Frame& frame, int rows) const {
    GatheredAttention task = planned;
    Attention& p = task.attention;
    p.heads.rows = frame.rows(kind).info;
    p.heads.cache.pages = frame.pages + group;
    p.out.operand = sized_for(p.out.operand, rows, false);
    task.value_queries = sized_for(task.value_queries, rows, false);
    task.longest = frame.longest;
    launch_prepare_heads(queue, p.heads, rows);

    const bool takes_all = kind == Rows::All || frame.picks_all;
    const bool shares = takes_all && !frame.one_row_each && !task.blocks.tokens;
    const Runs tiles{frame.tiles, shares ? frame.tile_count : 0, kQueryTileRows};
    Work work = work_of(frame, takes_all);
    for (const Runs& runs : {tiles, shares ? frame.runs : Runs{.count = rows}}) {
      if (runs.count == 0) continue;
      task.runs = runs;
      launch_gathered_attention(queue, task, std::exchange(work, {work.name}));
    }
  }

  Work work_of(const Frame& frame, bool takes_all) const {
    const Heads& heads = planned.attention.heads;
    const KvCache& cache = heads.cache;
    const int size = cache.key_size + cache.value_size;
    Work work{cache.is_latent ? "attention to a latent" : "attention to chosen blocks"};
    for (const StepSequence& sequence : frame.step->sequences) {
      const double rows = takes_all ? sequence.rows : 1;
      double keys = sequence.position + sequence.rows - (rows - 1) / 2;
      if (planned.blocks.tokens) keys = std::min<double>(keys, planned.blocks.most_keys());
      work.bytes += keys * cache.heads * size * element_bytes(cache.type);
      work.operations +=
          2 * rows * keys * heads.query_heads * (size + (cache.is_latent ? cache.value_size : 0));
    }
    return work;
  }
};

}  // namespace

void Plan::add_gathered(const Attend& op, const Attention& attention) {
  const KvCache& cache = attention.heads.cache;
  const int most = cache.is_latent ? kLatentKeySize : kMaxSparseHeadSize;
  const int size = cache.is_latent ? cache.key_size : std::max(cache.key_size, cache.value_size);
  if (size > most) {
    fail("the CUDA backend takes {} of at most {}, not {}",
         cache.is_latent ? "keys beside a latent" : "sparse attention's heads", most, size);
  }
  GatheredAttention task{.attention = attention,
                         .partials = scratch_.temporary<float>(int64_t{kGatheredSplits} * op.heads *
                                                               (cache.size + 2))};
  if (op.value_queries) task.value_queries = operand_of(*op.value_queries, std::nullopt);
  if (op.blocks) {
    task.blocks = {scratch_.floats(op.blocks->list), op.blocks->list.width, op.blocks->tokens};
  }
  const Rows kind = scratch_.rows_of(op.out);
  stages.push_back({kind, GatheredStage{task, kind, program_.caches[op.cache].group}});
}

void Plan::add(const ChooseBlocks& op) {
  const Cache& cache = program_.caches[op.cache];
  const int heads = op.queries.width / cache.key_size;
  const int64_t blocks =
      std::bit_ceil<uint32_t>(std::max(limits_.context, kPageTokens)) / cache.block_tokens;
  const int64_t floats = std::max(blocks, std::min(blocks * limits_.rows, kScoreFloats));
  const BlockChoice planned{.queries = scratch_.floats(op.queries),
                            .keys = scratch_.floats(op.keys),
                            .heads = heads,
                            .rope = rope_table(op.rope),
                            .cache = caches_[op.cache],
                            .out = {scratch_.floats(op.out), op.out.width, cache.block_tokens},
                            .scores = scratch_.temporary<float>(floats),
                            .score_floats = floats};
  stages.push_back(
      {Rows::All, [=, group = cache.group](Queue& queue, const Frame& frame, int rows) {
         BlockChoice choice = planned;
         choice.rows = frame.all.info;
         choice.cache.pages = frame.pages + group;
         launch_block_choice(queue, choice, rows, static_cast<int>(frame.step->sequences.size()),
                             frame.longest);
       }});
}

}  // namespace lanner::cuda
