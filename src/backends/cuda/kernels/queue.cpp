#include "backends/cuda/kernels/queue.h"

#include <cstdlib>

#include "backends/cuda/runtime.h"

namespace lanner::cuda {

int tune(const char* name, int fallback) {
  const char* value = std::getenv(name);
  return value ? std::atoi(value) : fallback;
}

void Queue::launch(const void* kernel, const Grid& grid, const void* arguments, const Work& work) {
  if (configured_.insert(kernel).second) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), work.name);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               card_.shared_bytes - static_cast<int>(attributes.sharedSizeBytes)),
          work.name);
    // Kernels overlap on a multiprocessor only if they divide its L1 and shared memory alike.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               tune("T_CARVE", 85)),
          work.name);
  }
  Stamp stamp = nullptr;
  if (log_ && log_->size() < kMaxRecorded) {
    stamp = stamps_ + log_->size();
    log_->push_back(work);
  }
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      .gridDim = grid.blocks,
      .blockDim = dim3(grid.threads),
      .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
      .stream = stream_,
      .attrs = &early,
      .numAttrs = card_.hopper && !fenced_ && tune("T_PDL", 1) ? 1U : 0U};
  fenced_ = false;
  void* parameters[] = {const_cast<void*>(arguments), static_cast<void*>(&stamp)};
  check(cudaLaunchKernelExC(&config, kernel, parameters), work.name);
}

}  // namespace lanner::cuda
