#include "backends/cpu/executor.h"

#include <chrono>

#include "backends/cpu/pass.h"
#include "program/buffer_plan.h"
#include "program/op_description.h"

namespace lanner::cpu {
namespace {

// Whole lines. Rows a multiple of 4 KiB apart would all compete for one set of the first cache.
int64_t row_stride(int width) {
  const auto stride = round_up<int64_t>(width, kMaxLanes);
  return stride % 1024 == 0 ? stride + kMaxLanes : stride;
}

// Where everything will lie. The arena has each buffer, then each op's shared temporaries.
struct Plan {
  Setup setup;
  std::vector<OpRange> passes;
  BufferPlan arena;
  int64_t thread_bytes = 0;

  Plan(const Program& program, const Limits& limits, const Weights& weights, const CpuKvStore& kv,
       const InstructionSet& set, int threads)
      : setup{set,     limits,   threads,   program.buffers, program.logits,
              weights, kv.cache, kv.states, kv.kept},
        passes(pass_ranges(program)) {
    const auto ops = static_cast<int>(program.ops.size());
    std::vector<Lifetime> lifetimes;
    for (BufferId id = 0; id < std::ssize(program.buffers); ++id) {
      const int64_t floats = setup.max_rows({id}) * row_stride(program.buffers[id].width);
      lifetimes.push_back({4 * floats, ops, 0});
    }
    const auto use = [&](Value value, int op) {
      Lifetime& lifetime = lifetimes[value.buffer];
      lifetime = {lifetime.bytes, std::min(lifetime.first_op, op), std::max(lifetime.last_op, op)};
    };
    for (const NamedValue& input : program.inputs) use(input.value, 0);
    for (const NamedValue& output : program.outputs) use(output.value, ops);
    for (int pass = 0; pass < program.passes(); ++pass) {
      if (const auto logits = program.logits_of(pass)) use(*logits, passes[pass].end);
    }
    for (int i = 0; i < ops; ++i) {
      const Op& op = program.ops[i];
      for (const Value value : values_read(op)) use(value, i);
      if (const auto written = value_written(op)) use(*written, i);
      const Temporaries needs =
          std::visit([&](const auto& o) { return temporaries(o, setup); }, op);
      lifetimes.push_back({needs.shared_bytes, i, i});
      thread_bytes = std::max(thread_bytes, needs.thread_bytes);
    }
    for (Lifetime& lifetime : lifetimes) {
      if (lifetime.first_op > lifetime.last_op) lifetime = {};  // a buffer that no op uses
    }
    arena = plan_buffers(lifetimes, kLineBytes);
  }

  int64_t scratch_bytes() const { return arena.bytes + setup.threads * thread_bytes; }
};

std::string kernel_name(const Op& op, const Weights& weights) {
  const auto with_weight = [&](WeightId id, std::string_view note) {
    const PackedMatrix& matrix = weights.matrix(id);
    return str("{} {} {}x{}{}", op_name(op), info(matrix.format()).name, matrix.rows(),
               matrix.columns(), note);
  };
  if (const auto* linear = std::get_if<Linear>(&op)) {
    return with_weight(linear->parts[0].weight, linear->gated              ? " gated"
                                                : linear->parts.size() > 1 ? " and others"
                                                                           : "");
  }
  if (const auto* experts = std::get_if<Experts>(&op)) return with_weight(experts->gate.weight, "");
  return std::string(op_name(op));
}

class CpuExecutor final : public HostExecutor {
 public:
  CpuExecutor(const Program& program, Plan plan, std::byte* scratch, ThreadPool& pool)
      : HostExecutor(program, plan.setup.limits, pool),
        pool_(pool),
        ops_(program.ops),
        plan_(std::move(plan)),
        scratch_(scratch) {
    for (size_t id = 0; id < program.buffers.size(); ++id) {
      buffers_.push_back({reinterpret_cast<float*>(scratch_ + plan_.arena.offsets[id]),
                          row_stride(program.buffers[id].width)});
    }
  }

  void start_profile() override { profile_.assign(ops_.size(), {}); }

  std::vector<KernelProfile> finish_profile() override {
    std::vector<KernelProfile> totals;
    for (size_t i = 0; i < profile_.size(); ++i) {
      if (profile_[i].calls == 0) continue;
      profile_[i].name = kernel_name(ops_[i], plan_.setup.weights);
      add_to_profile(totals, profile_[i]);
    }
    profile_.clear();
    return totals;
  }

 private:
  HostRows buffer_rows(BufferId buffer) override {
    return {buffers_[buffer].data, buffers_[buffer].stride};
  }

  void forward(const Step& step, const StepRows& rows) override {
    for (Turns& turns : turns_) turns.current = false;
    Pass pass = {plan_.setup,
                 plan_.setup.set.kernels,
                 pool_,
                 step,
                 rows,
                 buffers_,
                 turns_,
                 scratch_ + plan_.arena.bytes,
                 plan_.thread_bytes};
    const auto [first, end] = plan_.passes[step.pass];
    for (int i = first; i < end; ++i) {
      pass.shared_memory = scratch_ + plan_.arena.offsets[buffers_.size() + i];
      const auto run_op = [&] {
        return std::visit([&](const auto& op) { return run(op, pass); }, ops_[i]);
      };
      if (profile_.empty()) {
        run_op();
        continue;
      }
      const auto start = std::chrono::steady_clock::now();
      const Work work = run_op();
      KernelProfile& total = profile_[i];
      total.seconds +=
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      total.calls += work.bytes > 0;
      total.bytes += work.bytes;
      total.operations += work.operations;
    }
  }

  ThreadPool& pool_;
  std::vector<Op> ops_;
  Plan plan_;
  std::byte* scratch_;
  std::vector<FloatRows> buffers_;
  std::vector<Turns> turns_;
  std::vector<KernelProfile> profile_;  // for each op, while profiling
};

}  // namespace

Footprint footprint_of(const Program& program, const Limits& limits, const InstructionSet& set,
                       int threads) {
  const Weights weights(program, set.kernels);
  const CpuKvStore kv(program, limits, set);
  Footprint footprint{
      .weight_bytes = weights.bytes(),
      .scratch = {{Plan(program, limits, weights, kv, set, threads).scratch_bytes()}},
      .executor_bytes = kv.cache.slack_bytes() + kv.states.slack_bytes(),
      .page_bytes = kv.cache.page_bytes(),
      .state_bytes = kv.states.slot_bytes()};
  kv.kept.layout().add_to(footprint);
  return footprint;
}

std::unique_ptr<Executor> make_executor(const SizedProgram& sized, const Weights& weights,
                                        CpuKvStore& kv, std::byte* scratch,
                                        const InstructionSet& set, ThreadPool& pool) {
  Plan plan(sized.program, sized.limits, weights, kv, set, pool.threads());
  return std::make_unique<CpuExecutor>(sized.program, std::move(plan), scratch, pool);
}

}  // namespace lanner::cpu
