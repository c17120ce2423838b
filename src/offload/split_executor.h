#pragma once

#include <map>
#include <memory>

#include "offload/split.h"

namespace lanner {

// The values that pass between parts: all rows of each buffer, by the whole program's numbers.
using Crossings = std::map<BufferId, std::vector<float>>;

// A part that has been loaded, and its own view of each step.
class Stage {
 public:
  // The part's device has `pages_in_page` of its own pages for each of the scheduler's.
  Stage(const Part& part, int pages_in_page, std::unique_ptr<Executor> executor);

  Executor& executor() const { return *executor_; }
  const std::vector<BufferId>& outputs() const { return outputs_; }

  const StepResult& run(const Step& whole, const Crossings& crossings,
                        std::span<const TokenMask> masks);

 private:
  void translate_pages(const Step& whole);

  std::vector<BufferId> inputs_, outputs_;
  std::vector<int> input_widths_, groups_;
  bool has_logits_, has_states_;
  int pages_in_page_;
  std::unique_ptr<Executor> executor_;
  Step step_;
};

struct LoadedSplit {
  std::vector<std::unique_ptr<Executor>> experts;  // which the GPU's stage calls
  std::vector<Stage> stages;                       // in the order that they run
  size_t gpu_stage = 0;
};

// `buffers` are the whole program's.
std::unique_ptr<Executor> make_split_executor(LoadedSplit split, std::vector<Buffer> buffers,
                                              const Limits& limits);

}  // namespace lanner
