#pragma once

#include <cstdint>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/recurrent.h"
#include "backends/cuda/kernels/sample.h"
#include "backends/cuda/runtime.h"
#include "program/backend.h"

namespace lanner::cuda {

struct RowSet {
  int count = 0;
  const RowInfo* info = nullptr;
};

// How the delta rule takes a step's sequences: first those that go in chunks, then the others.
struct DeltaRuns {
  const DeltaRun* runs = nullptr;
  int count = 0, chunked = 0;
  const DeltaChunk* chunks = nullptr;
  int chunk_count = 0, chunked_rows = 0;
};

// A step as the launches see it; the pointers are the device's. With no tiles or chunks, all but
// `biases` follow from the number of rows, sequences and outputs, so a graph can be replayed.
struct Frame {
  const Step* step = nullptr;
  RowSet all, picked;
  bool one_row_each = false;
  bool picks_all = false;  // the picked rows are all of them, in order
  int longest = 0;         // a power of two that no sequence's length exceeds

  // Attention takes each row either in a run or in a tile.
  Runs runs;
  const QueryTile* tiles = nullptr;
  int tile_count = 0;

  DeltaRuns delta;
  const int* pages = nullptr;  // see KvCache
  const OutputInfo* outputs = nullptr;
  const LogitBias* biases = nullptr;

  const RowSet& rows(Rows which) const { return which == Rows::All ? all : picked; }
};

// Whether attention takes a sequence's rows in tiles.
constexpr bool goes_in_tiles(const StepSequence& sequence, bool deterministic) {
  return sequence.rows > kRunRows && !deterministic;
}

// One step's description, on the host and on the device.
class StepData {
 public:
  StepData(const Limits& limits, int groups);
  static int64_t capacity(const Limits& limits, int groups);

  // Starts the copy on `stream`.
  Frame upload(const Step& step, bool deterministic, cudaStream_t stream);

 private:
  void append_runs(const Step& step, bool deterministic, Runs& runs);
  void append_delta_runs(const Step& step, bool deterministic, DeltaRuns& delta);
  template <class T>
  std::span<T> append(size_t count, const T*& on_device);

  int64_t capacity_, used_ = 0;
  PinnedMemory host_;
  DeviceMemory device_;
};

}  // namespace lanner::cuda
