#pragma once

#include <algorithm>

#include "backends/cuda/kernels/attention/kv.cuh"

// A long context is cut into spans, a block to each, which a second kernel merges.

namespace lanner::cuda {

struct Spread {
  int spans;           // for each run, to fill the card
  int unsplit_rounds;  // a run with no more than these is one span
  int least_rounds;    // of a span
};

// A block reads 64 KB at a time.
constexpr int round_count(int keys, int size) { return ceil_div(keys * size, 16384); }

// A merge costs about as much as two rounds. A very long context is split even in a full batch, or
// the others would wait for it.
constexpr int span_count(int keys, int size, Spread spread) {
  const int rounds = round_count(keys, size);
  if (rounds <= spread.unsplit_rounds) return 1;
  return std::min(ceil_div(rounds, spread.least_rounds),
                  std::max(spread.spans, std::min(ceil_div(keys, 2048), 32)));
}

// The keys that a run's spans divide among them.
struct Cut {
  KeyRange keys;
  int spans;

  template <int TileKeys>
  LANNER_DEVICE int first_tile(int span) const {
    const int first = keys.first / TileKeys;
    return first + (ceil_div(keys.end, TileKeys) - first) * span / spans;
  }
};

// One launch, whose blocks are [queries of a KV head][span][run].
struct SpanLaunch {
  RowAttention task;
  int first;  // of the runs in this launch
  Spread spread;
  int spans;  // the most that any run has

  LANNER_DEVICE QueryTile run_at(int index) const {
    return task.runs.list ? task.runs.list[first + index] : QueryTile{first + index, 1};
  }

  // Rounded outward to multiples of kRunRows positions, so that a run between two of those is cut
  // just as each of its rows would be alone.
  LANNER_DEVICE Cut cut(const RowInfo& first_row, int rows) const {
    const Attention& p = task.attention;
    const int lowest = first_row.position / kRunRows * kRunRows;
    const KeyRange keys{
        p.window ? max(0, lowest - p.window + 1) : 0,
        p.causal ? round_up(causal_end(p, first_row, rows), kRunRows)
                 : two_way_end(p, first_row, round_up(first_row.position + rows, kRunRows))};
    return {keys, span_count(keys.end - keys.first, p.heads.cache.size, spread)};
  }

  // A span's weighted values, then the largest score and the sum that they are relative to.
  // `place` is a run's index times the most rows in one, plus the row within it.
  LANNER_DEVICE float2* partial_of(int place, int head, int span) const {
    const Heads& heads = task.attention.heads;
    return reinterpret_cast<float2*>(task.partials) +
           (int64_t{place * heads.query_heads + head} * spans + span) * (heads.cache.size / 2 + 1);
  }
};

struct SpanKernel {
  void (*function)(SpanLaunch, Stamp);
  int warps;
  int queries;  // that a block takes of a run's, which go row after row
};
// For runs of one row. If the card is crowded, each block has fewer warps.
SpanKernel row_kernel(const KvCache& cache, bool crowded);
// The largest heads have no room for a second octet.
SpanKernel run_kernel(const KvCache& cache, bool two_octets);
// Takes a run's spans one after another, and needs no merge. For plain scores, and a bf16 cache
// with heads of at most 256.
void launch_prompt_runs(Queue& queue, const SpanLaunch& launch, int runs, const Work& work);

}  // namespace lanner::cuda
