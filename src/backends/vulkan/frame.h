#pragma once

#include "backends/vulkan/kept_memory.h"
#include "backends/vulkan/kv_cache.h"
#include "backends/vulkan/state_slots.h"

namespace lanner::vulkan {

struct RowSet {
  uint32_t count = 0;
  Address infos = 0;
};

// All that recorded commands know of a step: steps with equal frames can replay the same ones. The
// rest of its description is in device memory, at these addresses.
struct Frame {
  RowSet all, picked;
  bool picks_all = false;  // the picked rows are all of them, in order
  bool has_spans = false;
  bool has_adapters = false;
  // Attention takes a long stretch of a sequence in tiles, and a short one as a run or row by row.
  RowSet lone;          // indices of the rows that are in no tile
  RowSet runs;          // the same rows, as QueryTiles
  RowSet tiles;         // QueryTiles
  Address indices = 0;  // 0, 1, 2 and so on, to take every row alone
  // If the program has states: a RecurrentRow for each row, and the index of each sequence's first.
  Address recurrent_rows = 0;
  RowSet first_rows;
  Address places = 0;  // if the program keeps rows: each row's RowPlaces, as two Addresses
  Address moving = 0;  // if the step has rounds: a MovingRow for each row
  Address outputs = 0;
  uint32_t longest = 0;  // a power of two that no sequence's length exceeds
  int64_t bytes = 0;     // of the description, rounded up

  double mean_keys = 0;  // that a row has, itself included; only for profiles

  const RowSet& rows(Rows which) const { return which == Rows::All ? all : picked; }
};

struct Tiling {
  int tile_rows;
  int run_rows;  // a sequence with more goes in tiles
};

int64_t description_capacity(const Program& program, const Limits& limits);

// Describes `step` in `out`, which will be copied to `target`.
Frame describe(const Step& step, const KvCache& cache, const StateSlots& states,
               const KeptMemory& kept, Tiling tiling, int spliced_floats, std::span<std::byte> out,
               Address target);

}  // namespace lanner::vulkan
