#include "offload/split_executor.h"

#include <algorithm>

#include "backends/common/flights.h"
#include "backends/common/plain_steps.h"

namespace lanner {

Stage::Stage(const Part& part, int pages_in_page, std::unique_ptr<Executor> executor)
    : inputs_(part.inputs),
      outputs_(part.outputs),
      groups_(part.groups),
      has_logits_(part.program.logits.has_value()),
      has_states_(!part.program.states.empty()),
      pages_in_page_(pages_in_page),
      executor_(std::move(executor)) {
  for (const NamedValue& input : part.program.inputs) input_widths_.push_back(input.value.width);
}

const StepResult& Stage::run(const Step& whole, const Crossings& crossings,
                             std::span<const TokenMask> masks) {
  auto inputs = std::move(step_.inputs);  // a long step's are tens of megabytes, so they are reused
  step_ = whole;
  step_.inputs = std::move(inputs);
  step_.return_logits &= has_logits_;
  translate_pages(whole);
  if (!has_states_) {
    step_.saves.clear();
    for (StepSequence& sequence : step_.sequences) sequence.state = kNoState;
  }
  step_.inputs.resize(inputs_.size());
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (whole.pass == 0) step_.inputs[i] = crossings.at(inputs_[i]);
    // A draft pass reads none, but an executor takes them all.
    step_.inputs[i].resize(whole.tokens.size() * input_widths_[i]);
  }
  executor_->submit(step_);
  executor_->sample(has_logits_ ? masks : std::span<const TokenMask>{});
  return executor_->wait();
}

void Stage::translate_pages(const Step& whole) {
  for (StepSequence& sequence : step_.sequences) sequence.first_page *= pages_in_page_;
  step_.pages.resize(groups_.size());
  for (size_t group = 0; group < groups_.size(); ++group) {
    std::vector<int32_t>& table = step_.pages[group];
    table.clear();
    for (const int32_t page : whole.pages[groups_[group]]) {
      for (int i = 0; i < pages_in_page_; ++i) {
        table.push_back(page == kNoPage ? kNoPage : page * pages_in_page_ + i);
      }
    }
  }
}

namespace {

// Each device waits for the other within a step, so there is nothing to overlap: as on the CPU, the
// whole pass runs in sample(). That also tells the first part which tokens the last one sampled.
class SplitExecutor final : public Executor {
 public:
  SplitExecutor(LoadedSplit split, std::vector<Buffer> buffers, const Limits& limits)
      : buffers_(std::move(buffers)),
        experts_(std::move(split.experts)),
        stages_(std::move(split.stages)),
        on_gpu_(stages_[split.gpu_stage].executor()),
        plain_steps_(limits.sequences) {}

  void submit(const Step& step) override { submitted_ = &step; }

  void sample(std::span<const TokenMask> masks) override {
    plain_steps_.run(*submitted_, results_.start(),
                     [&](const Step& step, StepResult& result) { run_plain(step, masks, result); });
  }

  const StepResult& wait() override { return results_.finish(); }

  void start_profile() override {
    for (const Stage& stage : stages_) stage.executor().start_profile();
    for (const auto& executor : experts_) executor->start_profile();
  }

  // The experts' CPU time is taken out of the GPU's handoff row, which then shows only the
  // exchange.
  std::vector<KernelProfile> finish_profile() override {
    std::vector<KernelProfile> kernels = on_gpu_.finish_profile();
    for (const Stage& stage : stages_) {
      if (&stage.executor() != &on_gpu_) add_cpu_profile(stage.executor(), kernels);
    }
    double seconds = 0;
    for (const auto& executor : experts_) seconds += add_cpu_profile(*executor, kernels);
    const auto handoff = std::ranges::find(kernels, "handoff", &KernelProfile::name);
    if (handoff != kernels.end()) handoff->seconds = std::max(handoff->seconds - seconds, 0.0);
    return kernels;
  }

 private:
  void run_plain(const Step& step, std::span<const TokenMask> masks, StepResult& result) {
    for (Stage& stage : std::span(stages_).first(step.pass == 0 ? stages_.size() - 1 : 0)) {
      const StepResult& own = stage.run(step, crossings_, masks);
      for (size_t i = 0; i < own.values.size(); ++i) keep(stage.outputs()[i], step, own.values[i]);
    }
    result = stages_.back().run(step, crossings_, masks);
  }

  void keep(BufferId buffer, const Step& step, const std::vector<float>& values) {
    std::vector<float>& all = crossings_[buffer];
    if (buffers_[buffer].rows == Rows::All) {
      all = values;
      return;
    }
    const int64_t width = buffers_[buffer].width;
    all.resize(step.tokens.size() * width);
    for (int64_t i = 0; i < std::ssize(step.outputs); ++i) {
      std::copy_n(values.begin() + i * width, width, all.begin() + step.outputs[i].row * width);
    }
  }

  // Returns the seconds that it adds.
  static double add_cpu_profile(Executor& executor, std::vector<KernelProfile>& kernels) {
    double seconds = 0;
    for (KernelProfile& own : executor.finish_profile()) {
      own.name = "cpu: " + own.name;
      add_to_profile(kernels, own);
      seconds += own.seconds;
    }
    return seconds;
  }

  std::vector<Buffer> buffers_;
  std::vector<std::unique_ptr<Executor>> experts_;
  std::vector<Stage> stages_;
  Executor& on_gpu_;

  const Step* submitted_ = nullptr;
  PlainSteps plain_steps_;
  Crossings crossings_;
  Flights<StepResult> results_;
};

}  // namespace

std::unique_ptr<Executor> make_split_executor(LoadedSplit split, std::vector<Buffer> buffers,
                                              const Limits& limits) {
  return std::make_unique<SplitExecutor>(std::move(split), std::move(buffers), limits);
}

}  // namespace lanner
