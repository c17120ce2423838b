#pragma once

#include <memory>
#include <vector>

#include "offload/part.h"
#include "offload/placement.h"
#include "program/backend.h"
#include "program/partner.h"

namespace lanner {

// One layer's experts, which the CPU runs in the middle of the GPU's pass.
class HostExperts final : public Partner {
 public:
  explicit HostExperts(Program program) : program_(std::move(program)) {}

  std::string name() const override { return "experts on the CPU"; }
  void run(const Step& step, int rows, std::span<const float> in, std::span<float> out) override;

  // `limits` are the whole model's.
  Footprint footprint(const Backend& host, const Limits& limits) const;
  Executor& compile(Backend& host, const Limits& limits);

 private:
  Program program_;
  std::unique_ptr<Executor> executor_;
  Step step_;
};

// A program in three parts that run one after another, none of them fused.
struct Split {
  std::optional<Part> lookups;  // on the CPU
  Part middle;                  // on the GPU, with a Handoff to each of `experts`
  std::optional<Part> tail;     // on the CPU
  std::vector<std::shared_ptr<HostExperts>> experts;
};

// `whole` is unfused, and has no inputs.
Split split_program(const Program& whole, const Placement& placement);

}  // namespace lanner
