#pragma once

#include "backends/cuda/owners.h"
#include "backends/cuda/step_data.h"

namespace lanner::cuda {

// Launches the sampling kernels for one executor. They work in the scratch, and only the slots'
// words are the executor's own.
class Sampler {
 public:
  // One step's masks and results, in host memory that the kernels reach directly.
  struct Transfers {
    Transfers(const Limits& limits, int vocabulary);

    PinnedMemory results, masks;
  };

  Sampler(const Limits& limits, int vocabulary, CudaScratch& scratch);
  // Of the scratch's arenas kSampling and kPenaltyCounts.
  static int64_t working_bytes(const Limits& limits, int vocabulary);
  static int64_t count_bytes(const Limits& limits, int vocabulary);

  int32_t* slot_words() const { return planned_.slot_words; }
  // For a step with rounds, before each one's pass.
  void start_round(Queue& queue, const Frame& frame, int round) const;
  // The frame's outputs are the step's results from `first_result` on.
  void launch(Queue& queue, const Frame& frame, Floats logits, std::span<const TokenMask> masks,
              const Transfers& transfers, int first_result = 0) const;
  void collect(const Step& step, const Transfers& transfers,
               std::vector<OutputResult>& results) const;

 private:
  void reset_counts(cudaStream_t stream, int slot, const StepOutput& output) const;
  const uint32_t* copy_masks(std::span<const TokenMask> masks, const Transfers& transfers,
                             int first_result) const;

  DeviceMemory slot_words_;
  Sample planned_{};
};

}  // namespace lanner::cuda
