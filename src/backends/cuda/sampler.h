#pragma once

#include "backends/cuda/step_data.h"

namespace lanner::cuda {

// The host's side of sampling. Masks and results have two sets of buffers, one for each step in
// flight, in host memory that the kernels reach directly.
class Sampler {
 public:
  Sampler(const Limits& limits, int vocabulary);
  static int64_t device_bytes(const Limits& limits, int vocabulary);

  Token* last_sampled() const { return planned_.last_sampled; }
  void launch(Queue& queue, cudaStream_t stream, const Frame& frame, Floats logits,
              std::span<const TokenMask> masks, int set);
  void collect(const Step& step, int set, std::vector<OutputResult>& results) const;

 private:
  void reset_counts(cudaStream_t stream, int slot, const StepOutput& output);
  const uint32_t* copy_masks(std::span<const TokenMask> masks, int set);
  SampledOutput* results_of(int set) const;

  int outputs_;
  DeviceMemory device_;
  PinnedMemory results_, masks_;
  Sample planned_{};
};

}  // namespace lanner::cuda
