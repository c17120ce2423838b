#include "backends/reference/reference_backend.h"

#include <chrono>

#include "backends/common/page_pieces.h"
#include "backends/reference/dot.h"
#include "backends/reference/pass.h"
#include "base/error.h"
#include "base/os/machine.h"
#include "program/buffer_plan.h"

namespace lanner::reference {
namespace {

BufferPlan plan_scratch(const Program& program, const Limits& limits) {
  return plan_buffers(buffer_lifetimes(program, limits.rows, limits.outputs), 64);
}

// It keeps the program whose weights it has worked out, for its executors to run.
struct ReferenceWeights final : WeightSet {
  explicit ReferenceWeights(Program source) : program(std::move(source)) {
    // A view that rearranges or quantizes its source is worked out once, in its own format.
    for (Weight& weight : program.weights) {
      if (weight.is_stored) continue;
      std::vector<std::byte> bytes(weight.bytes());
      weight.read(0, bytes);
      weight = owned_weight(weight.name, weight.encoding(), weight.cols, std::move(bytes));
    }
  }

  Program program;
};

struct ReferenceKvStore final : KvStore, PageCopier {
  ReferenceKvStore(const Program& program, std::span<const int> pages, const Limits& limits)
      : groups(static_cast<int>(pages.size())), kept({program, limits, kPageTokens}) {
    kept.allocate(pages);
    for (const Cache& cache : program.caches) {
      // The keys of blocks are float32 on every backend.
      caches.emplace_back(cache, pages[cache.group],
                          limits.kv_type == KvType::FP8 && cache.block_tokens == 1);
    }
    for (const State& state : program.states) states.emplace_back(limits.state_slots, state.floats);
  }

  void copy_pages(CopyTo to, std::span<const PageCopy> copies) override {
    copy_host_pages(to, copies, [&](const PageCopy& copy, const auto& add) {
      const auto add_bytes = [&](std::span<std::byte> bytes) {
        add(bytes.data(), std::ssize(bytes));
      };
      for (KvCache& cache : caches) {
        if (cache.group() == copy.pool)
          add_bytes(std::as_writable_bytes(cache.pages().write(copy.page)));
      }
      for (Slots& slots : states) {
        if (copy.pool == groups) add_bytes(std::as_writable_bytes(slots.write(copy.page)));
      }
      add_bytes(kept.row_of_page(copy.pool, copy.page));
    });
  }

  int groups;
  std::vector<KvCache> caches;
  std::vector<Slots> states;
  HostKeptRows kept;
};

class ReferenceExecutor final : public HostExecutor {
 public:
  ReferenceExecutor(const Program& program, const Limits& limits, ReferenceKvStore& kv,
                    std::byte* scratch, ThreadPool& pool)
      : HostExecutor(program, limits, pool), program_(program), kv_(kv), pool_(pool) {
    for (const int64_t offset : plan_scratch(program, limits).offsets) {
      buffers_.push_back(reinterpret_cast<float*>(scratch + offset));
    }
  }

 private:
  HostRows buffer_rows(BufferId buffer) override {
    return {buffers_[buffer], program_.buffers[buffer].width};
  }

  void forward(const Step& step, const StepRows& rows) override {
    const Pass pass{program_, step, rows, buffers_, kv_.caches, kv_.states, kv_.kept, pool_};
    for (const Op& op : ops_of_pass(program_, step.pass)) {
      std::visit([&](const auto& kind) { run(pass, kind); }, op);
    }
  }

  const Program& program_;
  ReferenceKvStore& kv_;
  ThreadPool& pool_;
  std::vector<float*> buffers_;
};

class ReferenceDevice final : public Device {
 public:
  explicit ReferenceDevice(const DeviceOptions& options) : pool_(options.threads) {}

  DeviceInfo info() const override {
    return {.name = "reference",
            .description = str("{}, plain float32 loops", processor_name()),
            .host_memory = true,
            .page_tokens = kPageTokens,
            .step_rows = 256,
            .kv_type = KvType::F32,
            .speeds = kHostSpeeds};
  }

  int64_t system_free_bytes() const override { return free_host_bytes(); }

  // What its own dot product reaches, on memory and in the cache.
  Ceilings measure_ceilings() override {
    constexpr int64_t kFloats = 1 << 26;
    return {.bytes_per_second = sizeof(float) * products_per_second(kFloats / pool_.threads(), 1),
            .operations_per_second = 2 * products_per_second(1 << 10, kFloats >> 10)};
  }

 private:
  Footprint footprint(const Program& program, const Limits& limits) const override {
    Footprint footprint{.scratch = {{plan_scratch(program, limits).bytes}},
                        .page_bytes = std::vector<int64_t>(program.groups.size())};
    for (const Weight& weight : program.weights) footprint.weight_bytes += weight.bytes();
    for (const Cache& cache : program.caches) {
      footprint.page_bytes[cache.group] +=
          kPageTokens * KvCache::token_floats(cache) * int64_t{sizeof(float)};
    }
    for (const State& state : program.states) footprint.state_bytes += 4 * state.floats;
    KeptLayout(program, limits, kPageTokens).add_to(footprint);
    return footprint;
  }

  std::unique_ptr<WeightSet> new_weights(const SizedProgram& sized) override {
    return std::make_unique<ReferenceWeights>(sized.program);
  }

  std::unique_ptr<KvStore> new_kv_store(const SizedProgram& sized,
                                        std::span<const int> pages) override {
    return std::make_unique<ReferenceKvStore>(sized.program, pages, sized.limits);
  }

  std::unique_ptr<ScratchSpace> new_scratch(const ScratchSize& size) override {
    return std::make_unique<HostScratch>(size);
  }

  std::unique_ptr<Executor> new_executor(const SizedProgram& sized, const WeightSet& weights,
                                         KvStore& kv, ScratchSpace& scratch) override {
    return std::make_unique<ReferenceExecutor>(
        static_cast<const ReferenceWeights&>(weights).program, sized.limits,
        static_cast<ReferenceKvStore&>(kv), static_cast<HostScratch&>(scratch).memory.data(),
        pool_);
  }

  double products_per_second(int64_t floats_per_thread, int repeats) {
    std::vector data(pool_.threads(), std::vector<float>(floats_per_thread));
    const auto start = std::chrono::steady_clock::now();
    pool_.for_each(pool_.threads(), [&](int task, int) {
      // Storing each result keeps the compiler from skipping the work.
      for (int i = 0; i < repeats; ++i) data[task].back() = dot(data[task], data[task]);
    });
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    return static_cast<double>(floats_per_thread * repeats * pool_.threads()) / seconds.count();
  }

  ThreadPool pool_;
};

}  // namespace
}  // namespace lanner::reference

namespace lanner {

std::unique_ptr<Device> make_reference_device(const DeviceOptions& options) {
  return std::make_unique<reference::ReferenceDevice>(options);
}

}  // namespace lanner
