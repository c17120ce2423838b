#pragma once

#include <memory>
#include <vector>

#include "offload/offload.h"
#include "offload/part.h"
#include "program/model_memory.h"
#include "program/partner.h"

namespace lanner {

// One layer's experts, which the CPU runs in the middle of the GPU's pass.
class HostExperts final : public ExpertHost {
 public:
  explicit HostExperts(Program program) : program_(std::move(program)) {}

  std::string name() const override { return "experts on the CPU"; }
  void run(const Step& step, int rows, std::span<const float> in, std::span<float> out) override;
  HostMatrix matrix(int part) const override;

  const Program& program() const { return program_; }
  // `limits` are the whole model's.
  SizedProgram size(const Device& cpu, const Limits& limits) const;
  // Both were made from that, and outlive every step.
  void run_on(Executor& executor, const WeightSet& weights) {
    executor_ = &executor;
    weights_ = &weights;
  }

 private:
  Program program_;
  Executor* executor_ = nullptr;
  const WeightSet* weights_ = nullptr;
  Step step_;
};

// A program in three parts that run one after another, none of them fused. A draft head is all in
// the last.
struct Split {
  std::optional<Part> lookups;  // on the CPU
  Part middle;                  // on the GPU, which hands off to each of `experts`, or streams them
  std::optional<Part> tail;     // on the CPU
  std::vector<std::shared_ptr<HostExperts>> experts;
};

// `whole` is unfused, and has no inputs.
Split split_program(const Program& whole, const Offload& offload);

}  // namespace lanner
