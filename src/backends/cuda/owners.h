#pragma once

#include <vector>

#include "backends/cuda/kernels/queue.h"
#include "backends/cuda/runtime.h"
#include "program/backend.h"

// The allocations that a program runs over. A Plan decides where each thing lies in them.

namespace lanner::cuda {

struct CudaWeights final : WeightSet {
  CudaWeights(const SizedProgram& sized, const Card& card);

  DeviceMemory memory;
};

struct CudaKvStore final : KvStore {
  CudaKvStore(const SizedProgram& sized, std::span<const int> page_counts);

  std::vector<int> pages;  // in each cache group
  DeviceMemory caches, states, kept;
};

struct CudaScratch final : ScratchSpace {
  enum Arena : uint8_t { kValues, kSampling, kPenaltyCounts };

  explicit CudaScratch(const ScratchSize& size);

  std::vector<DeviceMemory> arenas;
};

Footprint footprint_of(const Program& program, const Limits& limits);

}  // namespace lanner::cuda
