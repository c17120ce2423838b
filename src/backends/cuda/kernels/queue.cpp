#include "backends/cuda/kernels/queue.h"

#include <algorithm>

#include "backends/cuda/runtime.h"

namespace lanner::cuda {

// A block that starts early goes wherever room first appears, so some multiprocessors would get two
// and take twice as long. Shared memory rules that out: these kernels take just over and just under
// half of it in turn, and each has a block everywhere.
void Queue::spread_out(Grid& grid) {
  const bool spreads = grid.one_each && card_.hopper;
  last_took_over_half_ = spreads && !last_took_over_half_;
  if (!spreads) return;
  grid.blocks.x = card_.multiprocessors;
  const int half = card_.shared_bytes / 2;
  grid.shared_bytes =
      std::max(grid.shared_bytes, last_took_over_half_ ? half + 512 : under_half_of_shared(card_));
}

void Queue::configure(const void* kernel, const char* name) {
  if (!configured_.insert(kernel).second) return;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), name);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             card_.shared_bytes - static_cast<int>(attributes.sharedSizeBytes)),
        name);
  // Kernels overlap on a multiprocessor only if they divide its L1 and shared memory alike.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        name);
}

int Queue::resident_blocks(const void* kernel, const Grid& grid) {
  constexpr const char* kDoing = "asking how many blocks fit";
  int& blocks = resident_[kernel];
  if (blocks == 0) {
    configure(kernel, kDoing);
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, grid.threads,
                                                        grid.shared_bytes),
          kDoing);
  }
  return std::max(blocks, 1);
}

void Queue::launch(const void* kernel, Grid grid, const void* arguments, const Work& work) {
  spread_out(grid);
  configure(kernel, work.name);
  Stamp stamp = nullptr;
  if (log_ && log_->size() < kMaxRecorded) {
    stamp = stamps_ + log_->size();
    log_->push_back(work);
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (card_.hopper && !fenced_) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = stream_,
                                  .attrs = attributes,
                                  .numAttrs = count};
  fenced_ = false;
  void* parameters[] = {const_cast<void*>(arguments), static_cast<void*>(&stamp)};
  check(cudaLaunchKernelExC(&config, kernel, parameters), work.name);
}

}  // namespace lanner::cuda
