#include "backends/cpu/cpu_backend.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "backends/cpu/costs.h"
#include "backends/cpu/executor.h"
#include "base/error.h"
#include "base/os/machine.h"

namespace lanner {
namespace cpu {
namespace {

// The best rate of a few runs, in each of which task(i) returns the amount that it did.
template <class Task>
double best_rate(ThreadPool& pool, int tasks, const Task& task) {
  double best = 0;
  for (int run = 0; run < 5; ++run) {
    std::atomic<int64_t> amount = 0;
    const auto start = std::chrono::steady_clock::now();
    pool.for_each(tasks, [&](int i, int) { amount += task(i); });
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(amount) / taken.count());
  }
  return best;
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const DeviceOptions& options)
      : set_(choose_instruction_set()), pool_(options.threads) {}

  DeviceInfo info() const override {
    return {.name = "cpu",
            .description = str("{}, {}, {} thread{}", processor_name(), set_.description,
                               pool_.threads(), pool_.threads() == 1 ? "" : "s"),
            .host_memory = true,
            .page_tokens = kPageTokens,
            .step_rows = kCosts.step_rows,
            .kv_type = set_.has_fast_bf16 ? KvType::BF16 : KvType::F16,
            .fusions = Fusions::common(),
            .speeds = kCosts.speeds};
  }

  int64_t system_free_bytes() const override { return free_host_bytes(); }

  Ceilings measure_ceilings() override {
    // Well past the last cache, if memory allows.
    constexpr int64_t kPieceBytes = 1 << 20;
    const auto pieces =
        static_cast<int>(std::clamp<int64_t>(free_bytes() / 4 / kPieceBytes, 1, 512));
    const HostMemory memory(pieces * kPieceBytes);
    const auto piece = [&](int i) { return memory.data() + i * kPieceBytes; };
    pool_.for_each(pieces, [&](int i, int) { std::memset(piece(i), 1, kPieceBytes); });
    const auto read = [&](int i) {
      set_.kernels.read_memory(piece(i), kPieceBytes);
      return kPieceBytes;
    };
    const auto multiply = [&](int) { return set_.kernels.repeat_dot_products(100'000); };
    return {best_rate(pool_, pieces, read), best_rate(pool_, 32 * pool_.threads(), multiply)};
  }

 private:
  Footprint footprint(const Program& program, const Limits& limits) const override {
    return footprint_of(program, limits, set_, pool_.threads());
  }

  std::unique_ptr<WeightSet> new_weights(const SizedProgram& sized) override {
    auto weights = std::make_unique<Weights>(sized.program, set_.kernels);
    weights->load(pool_);
    return weights;
  }

  std::unique_ptr<KvStore> new_kv_store(const SizedProgram& sized,
                                        std::span<const int> pages) override {
    auto kv = std::make_unique<CpuKvStore>(sized.program, sized.limits, set_);
    kv->cache.allocate(pages);
    kv->states.allocate(sized.limits.state_slots);
    kv->kept.allocate(pages);
    return kv;
  }

  std::unique_ptr<ScratchSpace> new_scratch(const ScratchSize& size) override {
    return std::make_unique<HostScratch>(size);
  }

  std::unique_ptr<Executor> new_executor(const SizedProgram& sized, const WeightSet& weights,
                                         KvStore& kv, ScratchSpace& scratch) override {
    return make_executor(sized, static_cast<const Weights&>(weights), static_cast<CpuKvStore&>(kv),
                         static_cast<HostScratch&>(scratch).memory.data(), set_, pool_);
  }

  InstructionSet set_;
  ThreadPool pool_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Device> make_cpu_device(const DeviceOptions& options) {
  return std::make_unique<cpu::CpuDevice>(options);
}

}  // namespace lanner
