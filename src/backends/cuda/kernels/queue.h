#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace lanner::cuda {

// Where a profiled kernel notes the time at which its inputs were ready; else null.
using Stamp = uint64_t*;

struct Card {
  int index;
  int multiprocessors;
  int shared_bytes;    // the most that one block may have
  bool hopper;         // its own instructions are present and allowed
  bool int8;           // wide products of quantized weights round their inputs to int8
  bool always_halves;  // a step that can run in Halves does, to test them
};

// What a block may have on GeForce, which is the least of any card.
inline constexpr int kLeastSharedBytes = 99 * 1024;

// Dynamic shared memory that leaves room for a block with just over half.
constexpr int under_half_of_shared(const Card& card) { return card.shared_bytes / 2 - 4096; }

// What a launch must move and compute, for the profile.
struct Work {
  const char* name;
  double bytes = 0, operations = 0;
};

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  // No two blocks should share a multiprocessor. There are no more blocks than those; the queue may
  // add idle ones, which must stay until wait_for_inputs() returns.
  bool one_each = false;
  int cluster = 1;  // on Hopper, so many blocks along x can write to each other's shared memory
};

// Launches kernels in order on one stream. On Hopper a kernel starts while those before it still
// run, and fetches its weights until wait_for_inputs() returns.
class Queue {
 public:
  Queue(cudaStream_t stream, const Card& card, bool deterministic)
      : stream_(stream),
        card_(card),
        deterministic_(deterministic),
        multiprocessors_(card.multiprocessors) {}

  cudaStream_t stream() const { return stream_; }
  const Card& card() const { return card_; }
  // How many a kernel may take whose blocks stay resident. Another queue may have the rest.
  int multiprocessors() const { return multiprocessors_; }
  void use_multiprocessors(int count) { multiprocessors_ = count; }
  // No choice that changes a row's bits may then depend on the other rows.
  bool deterministic() const { return deterministic_; }

  template <class Arguments>
  void launch(void (*kernel)(Arguments, Stamp), const Grid& grid, const Arguments& arguments,
              const Work& work) {
    launch(reinterpret_cast<const void*>(kernel), grid, &arguments, work);
  }

  // How many of a kernel's blocks fit on a multiprocessor. Its grids must all have one size of
  // block.
  int resident_blocks(const void* kernel, const Grid& grid);

  // The next kernel does not start early, so that it and all after it may read at any time what
  // was written before.
  void fence() { fenced_ = true; }

  // From now on launch i stamps stamps[i], and log[i] describes it. Null ends that.
  void record(uint64_t* stamps, std::vector<Work>* log) {
    stamps_ = stamps;
    log_ = log;
  }
  static constexpr size_t kMaxRecorded = 1 << 16;

 private:
  void launch(const void* kernel, Grid grid, const void* arguments, const Work& work);
  void configure(const void* kernel, const char* name);
  void spread_out(Grid& grid);

  cudaStream_t stream_;
  Card card_;
  bool deterministic_;
  int multiprocessors_;
  bool fenced_ = true;
  bool last_took_over_half_ = false;
  std::unordered_set<const void*> configured_;
  std::unordered_map<const void*, int> resident_;
  uint64_t* stamps_ = nullptr;
  std::vector<Work>* log_ = nullptr;
};

// Whether work by row should go to many small blocks, which move more bytes. With fewer rows, large
// blocks answer sooner.
inline bool has_many_rows(const Queue& queue, int rows) {
  return !queue.deterministic() && rows > 2 * queue.card().multiprocessors;
}

}  // namespace lanner::cuda
