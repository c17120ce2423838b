#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <deque>

#include "program/backend.h"

namespace lanner {

// What a scripted device says, and how it behaves.
struct Script {
  std::vector<Token> tokens;  // after the first prompt; then 'x' for ever
  int64_t free_bytes = int64_t{1} << 30;
  bool host_memory = false;

  std::atomic<bool> held = false;  // steps do not end while this is set
  std::atomic<bool> broken = false;
  std::atomic<bool> was_awaited = false;  // the loop has begun to wait for a step
  std::atomic<int> overlapped_steps = 0;  // sampled before the step before was awaited

  void release() {
    held = false;
    held.notify_all();
  }
};

// Set while the device allocates, for a test that makes the engine's own allocations fail.
inline thread_local bool is_in_scripted_device = false;

class ScriptedExecutor : public Executor {
 public:
  explicit ScriptedExecutor(Script& script) : script_(script) {}

  void submit(const Step& step) override { step_ = &step; }

  void sample(std::span<const TokenMask> masks) override {
    is_in_scripted_device = true;
    script_.overlapped_steps += !results_.empty();
    StepResult& result = results_.emplace_back();
    for (size_t i = 0; i < step_->outputs.size(); ++i) {
      result.outputs.push_back({choose(step_->outputs[i], masks.empty() ? TokenMask() : masks[i])});
    }
    is_in_scripted_device = false;
  }

  const StepResult& wait() override {
    script_.was_awaited = true;
    script_.held.wait(true);
    if (script_.broken) fail("the card fell off the bus");
    awaited_ = std::move(results_.front());
    results_.pop_front();
    return awaited_;
  }

 private:
  // The script's token, or if that is not allowed, the last token that is.
  Token choose(const StepOutput& output, TokenMask mask) {
    const StepSequence& sequence = step_->sequences[output.sequence];
    const int position = sequence.position + output.row - sequence.first_row + 1;
    if (first_position_ < 0) first_position_ = position;
    const auto index = static_cast<size_t>(position - first_position_);
    const Token wanted = index < script_.tokens.size() ? script_.tokens[index] : 'x';
    if (std::ranges::count(output.logit_bias, wanted, &std::pair<Token, float>::first)) return 'y';
    const auto allows = [&](Token token) { return mask[token / 32] >> token % 32 & 1; };
    if (mask.empty() || allows(wanted)) return wanted;
    auto token = static_cast<Token>(mask.size() * 32 - 1);
    while (token > 0 && !allows(token)) --token;
    return token;
  }

  Script& script_;
  const Step* step_ = nullptr;
  int first_position_ = -1;
  std::deque<StepResult> results_;
  StepResult awaited_;
};

class ScriptedBackend : public Device {
 public:
  static constexpr int64_t kWeightBytes = 1 << 20, kPageBytes = 1 << 10,
                           kStateBytes = 100 * kPageBytes;
  static constexpr int kPageTokens = 16;

  explicit ScriptedBackend(Script& script) : script_(script) {}

  DeviceInfo info() const override {
    return {.name = "scripted",
            .host_memory = script_.host_memory,
            .page_tokens = kPageTokens,
            .step_rows = 64,
            .kv_type = KvType::F16,
            .speeds = {25, 5e4, 1, 0.25}};
  }
  int64_t system_free_bytes() const override { return script_.free_bytes; }
  Ceilings measure_ceilings() override { return {}; }

 private:
  Footprint footprint(const Program& program, const Limits&) const override {
    return {.weight_bytes = kWeightBytes,
            .page_bytes = std::vector(program.groups.size(), kPageBytes),
            .state_bytes = program.states.empty() ? 0 : kStateBytes};
  }
  std::unique_ptr<WeightSet> new_weights(const SizedProgram&) override {
    return std::make_unique<WeightSet>();
  }
  std::unique_ptr<KvStore> new_kv_store(const SizedProgram&, std::span<const int>) override {
    return std::make_unique<KvStore>();
  }
  std::unique_ptr<ScratchSpace> new_scratch(const ScratchSize&) override {
    return std::make_unique<ScratchSpace>();
  }
  std::unique_ptr<Executor> new_executor(const SizedProgram&, const WeightSet&, KvStore&,
                                         ScratchSpace&) override {
    return std::make_unique<ScriptedExecutor>(script_);
  }

  Script& script_;
};

}  // namespace lanner
