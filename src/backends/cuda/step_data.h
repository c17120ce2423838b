#pragma once

#include <cstdint>

#include "backends/common/kept_rows.h"
#include "backends/common/low_ranks.h"
#include "backends/common/step_tables.h"
#include "backends/cuda/kernels/attention/attention.h"
#include "backends/cuda/kernels/recurrent/recurrent.h"
#include "backends/cuda/kernels/sampling/sample.h"
#include "backends/cuda/runtime.h"
#include "program/backend.h"

namespace lanner::cuda {

struct RowSet {
  int count = 0;
  const RowInfo* info = nullptr;
  const AdapterTile* adapter_tiles = nullptr;
  int adapter_tile_count = 0;
};

// How the delta rule takes a step's sequences: first those that go in chunks, then the others.
struct DeltaRuns {
  const DeltaRun* runs = nullptr;
  int count = 0, chunked = 0;
  const DeltaChunk* chunks = nullptr;
  int chunk_count = 0, chunked_rows = 0;
};

// A step as the launches see it; the pointers are the device's. With no tiles or chunks, they
// follow from the number of rows, sequences and outputs, so a graph can be replayed.
struct Frame {
  const Step* step = nullptr;
  RowSet all, picked;
  bool one_row_each = false;
  int first_decodes = 0;   // only divides the work, so a replayed graph may have another
  bool is_half = false;    // of a step; see Halves
  bool picks_all = false;  // the picked rows are all of them, in order
  bool has_spans = false;
  int longest = 0;  // a power of two that no sequence's length exceeds

  // Attention takes each row either in a run or in a tile.
  Runs runs;
  const QueryTile* tiles = nullptr;
  int tile_count = 0;
  PageRange tiled_pages;   // has all that the tiles read
  int64_t tiled_keys = 0;  // that they read together, with no window

  DeltaRuns delta;
  const RowPlaces* places = nullptr;  // for each row, if the program keeps any
  const int* pages = nullptr;         // see KvCache
  const OutputInfo* outputs = nullptr;
  const MovingRow* moving = nullptr;  // for each row, if the step has rounds

  const RowSet& rows(Rows which) const { return which == Rows::All ? all : picked; }
};

// Attention takes a sequence with more rows than this in tiles.
constexpr int most_untiled_rows(bool deterministic) { return deterministic ? INT32_MAX : kRunRows; }

constexpr bool goes_in_tiles(const StepSequence& sequence, bool deterministic) {
  return sequence.rows > most_untiled_rows(deterministic);
}

// How many sequences, from the first on, have one row.
int first_decodes(const Step& step);

// One step's description, on the host and on the device.
class StepData {
 public:
  StepData(const Program& program, const Limits& limits);
  static int64_t capacity(const Program& program, const Limits& limits);

  // Starts the copy on `stream`.
  Frame upload(const Step& step, bool deterministic, cudaStream_t stream);

 private:
  KeptLayout kept_;
  int spliced_width_;
  int64_t capacity_;
  PinnedMemory host_;
  DeviceMemory device_;
};

}  // namespace lanner::cuda
