#pragma once

#include <memory>
#include <vector>

#include "backends/common/page_pieces.h"
#include "backends/cuda/kernels/queue.h"
#include "backends/cuda/runtime.h"
#include "program/backend.h"

// The allocations that a program runs over. A Plan decides where each thing lies in them.

namespace lanner::cuda {

struct CudaWeights final : WeightSet {
  CudaWeights(const SizedProgram& sized, const Card& card);

  DeviceMemory memory;
};

// An array with an equal piece of each page of a pool, as PageCopy numbers the pools.
struct PageStrip {
  int pool;
  uint8_t* first;
  int64_t page_bytes;
};

class CudaKvStore final : public KvStore, public PageCopier {
 public:
  CudaKvStore(const SizedProgram& sized, std::span<const int> page_counts, const Card& card);

  void copy_pages(CopyTo to, std::span<const PageCopy> copies) override;

  std::vector<int> pages;  // in each cache group
  DeviceMemory caches, states, kept;

 private:
  Card card_;
  std::vector<PageStrip> strips_;
  std::unique_ptr<PageStager<uint8_t*>> stager_;  // made by the first copy
};

struct CudaScratch final : ScratchSpace {
  enum Arena : uint8_t { kValues, kSampling, kPenaltyCounts };

  explicit CudaScratch(const ScratchSize& size);

  std::vector<DeviceMemory> arenas;
};

Footprint footprint_of(const Program& program, const Limits& limits, const Card& card);

}  // namespace lanner::cuda
