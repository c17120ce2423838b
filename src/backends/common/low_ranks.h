#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "program/program.h"
#include "program/step.h"

// Adapters as a GPU's kernels read them.

namespace lanner {

inline constexpr int kRankBlock = 16, kLowRankPadding = 64;

// A projection's low ranks are one piece of memory, which starts with one of these for each
// adapter. The matrices are bf16, padded with zeros: down as [ranks][inputs], and up as
// [rank block][outputs][kRankBlock].
struct LowRankPlace {
  uint32_t rank_blocks;     // 0 if the adapter leaves this projection alone
  uint32_t down_at, up_at;  // from the start of the piece, in units of this struct
  uint32_t unused;
};

struct LowRankShape {
  int adapters = 0;     // that have a place; later ones leave the projection alone
  int rank_blocks = 0;  // the most that any has
  int64_t bytes = 0;
};

LowRankShape low_rank_shape(const Program& program, std::span<const LowRank> low_ranks);
std::vector<uint16_t> pack_low_ranks(const Program& program, std::span<const LowRank> low_ranks);

inline constexpr int kAdapterTileRows = 16;

// Rows that have one adapter, or none. Spare entries repeat the last row.
struct AdapterTile {
  int adapter, count;
  uint32_t serial;  // never 0, and another for each step of the process
  int rows[kAdapterTileRows];
};

// Each row of that kind is in one tile. There are no tiles if none of them has an adapter.
std::vector<AdapterTile> adapter_tiles(const Step& step, Rows kind);

}  // namespace lanner
