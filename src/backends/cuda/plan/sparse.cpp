// Attention to a latent or to chosen blocks, and the choice of those.
#include <algorithm>
#include <bit>

#include "backends/cuda/kernels/attention/sparse.h"
#include "backends/cuda/plan/plan.h"
#include "base/error.h"

namespace lanner::cuda {
namespace {

constexpr int64_t kScoreFloats = 16 << 20;
// Tiles read every key and hide those that were not chosen. They always do up to the first length,
// where either way is quick, and never beyond the second.
constexpr int kFewMarkedKeys = 1024, kMostMarkedKeys = 65536;

constexpr int marked_words(int keys) { return round_up(keys, 128) / 32; }

struct GatheredStage {
  GatheredAttention planned;
  Rows kind;
  int group;
  uint32_t* marks;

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
    Work work = work_of(frame, takes_all);
    const auto gather = [&](const Runs& runs, int first_row = 0) {
      if (runs.count == 0) return;
      task.runs = runs, task.first_row = first_row;
      launch_gathered_attention(queue, task, std::exchange(work, {work.name}));
    };
    if (!takes_all || frame.one_row_each) return gather({.count = rows});
    if (!task.blocks.tokens) {
      gather({frame.tiles, frame.tile_count, kQueryTileRows});
      Runs runs = frame.runs;
      if (runs.of_prompts > 0) runs.most_rows = kRunRows;  // it does not count those
      return gather(runs);
    }
    const int keys = keys_to_mark(queue, frame);
    if (keys == 0) return gather({.count = rows});

    TileAttention tiles{p, frame.tiles, frame.tile_count};
    tiles.attention.chosen = {marks, marked_words(keys)};
    launch_block_marks(queue, {p.heads.rows, task.blocks, tiles.attention.chosen}, rows);
    (has_hopper_tiles(queue.card(), p.heads.cache)
         ? launch_tile_attention_hopper
         : launch_tile_attention_portable)(queue, tiles, std::exchange(work, {work.name}));
    int first = 0;
    for (const StepSequence& sequence : frame.step->sequences) {
      if (!goes_in_tiles(sequence, queue.deterministic())) continue;
      gather({.count = sequence.first_row - first}, first);
      first = sequence.first_row + sequence.rows;
    }
    gather({.count = rows - first}, first);
  }

  // The most keys that a tile has, or 0 if its rows are better off gathering their own. On Hopper a
  // block takes a key for its whole tile in about half the time that it takes to gather one.
  int keys_to_mark(const Queue& queue, const Frame& frame) const {
    int keys = 0, rows = 0;
    for (const StepSequence& sequence : frame.step->sequences) {
      if (!goes_in_tiles(sequence, queue.deterministic())) continue;
      keys = std::max(keys, sequence.position + sequence.rows), rows += sequence.rows;
    }
    const Heads& heads = planned.attention.heads;
    const int64_t jobs =
        std::max(frame.tile_count * heads.query_heads, queue.card().multiprocessors);
    const int64_t gathered =
        int64_t{rows} * heads.cache.heads * std::min(keys, planned.blocks.most_keys());
    const int gain = has_hopper_tiles(queue.card(), heads.cache) ? 2 : 1;
    const bool pays = jobs * keys <= gain * gathered && keys <= kMostMarkedKeys;
    return pays || keys <= kFewMarkedKeys ? keys : 0;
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
                                                               (cache.size + kPartialPadding))};
  if (op.value_queries) task.value_queries = operand_of(*op.value_queries, std::nullopt);
  uint32_t* marks = nullptr;
  if (op.blocks) {
    marks = scratch_.temporary<uint32_t>(int64_t{scratch_.most_rows(op.out)} *
                                         marked_words(std::min(limits_.context, kMostMarkedKeys)));
    task.blocks = {scratch_.floats(op.blocks->list), op.blocks->list.width, op.blocks->tokens};
  }
  const Rows kind = scratch_.rows_of(op.out);
  stages.push_back({kind, GatheredStage{task, kind, program_.caches[op.cache].group, marks}});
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
