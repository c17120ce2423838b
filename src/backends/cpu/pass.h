#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/common/host_executor.h"
#include "backends/common/host_moves.h"
#include "backends/cpu/cache/kv_cache.h"
#include "backends/cpu/cache/state_slots.h"
#include "backends/cpu/costs.h"
#include "backends/cpu/instruction_set.h"
#include "backends/cpu/weights.h"
#include "base/sizes.h"
#include "program/op_description.h"

// What an op has to work with, and the ops: each shares its work among the threads, and calls the
// kernels.

namespace lanner::cpu {

// What is the same in every step. While a program is only being sized, the last four have their
// layouts but no memory.
struct Setup {
  InstructionSet set;
  Limits limits;
  int threads;
  std::vector<Buffer> buffers;
  std::optional<Value> logits;
  const Weights& weights;
  const KvCache& cache;
  const StateSlots& states;
  const HostKeptRows& kept;

  int max_rows(Value value) const {
    return buffers[value.buffer].rows == Rows::All ? limits.rows : limits.outputs;
  }
};

// Scratch memory that lasts while one op runs.
struct Temporaries {
  int64_t shared_bytes = 0, thread_bytes = 0;
};

// Cuts arrays from scratch memory, each starting a line.
class Carver {
 public:
  explicit Carver(std::byte* memory) : next_(memory) {}

  template <class T>
  static int64_t bytes(int64_t count) {
    return round_up<int64_t>(count * sizeof(T), kLineBytes);
  }
  template <class T>
  T* take(int64_t count) {
    return reinterpret_cast<T*>(std::exchange(next_, next_ + bytes<T>(count)));
  }

 private:
  std::byte* next_;
};

// The cosines and sines of a step's positions, which every layer with the same rope shares.
struct Turns {
  RopeSpec spec;
  Rows rows;
  bool current = false;
  std::vector<float> table;  // [rows][2 * pairs]
};

// The least that an op must do, for the profile.
struct Work {
  double bytes = 0, operations = 0;
};

struct Pass {
  const Setup& setup;
  const Kernels& kernels;
  ThreadPool& pool;
  const Step& step;
  const StepRows& step_rows;
  std::span<const FloatRows> buffers;
  std::vector<Turns>& turns;
  std::byte* thread_memory;
  int64_t thread_bytes;
  std::byte* shared_memory = nullptr;

  FloatRows operator[](const std::optional<Value>& value) const {
    return value ? buffers[value->buffer].from(0, value->offset) : FloatRows{};
  }
  std::span<const RowInfo> rows(Value value) const {
    return step_rows[setup.buffers[value.buffer].rows];
  }
  int row_count(Value value) const { return static_cast<int>(rows(value).size()); }
  Carver scratch(int thread) const { return Carver(thread_memory + thread * thread_bytes); }
  Normalizer normalizer(const NormSpec& spec) const {
    return {spec.kind == NormSpec::Kind::Layer, spec.epsilon, setup.weights.floats(spec.gain),
            setup.weights.floats(spec.bias)};
  }

  // Calls body(row, thread) for each row.
  template <class Body>
  void for_each_row(int count, int width, const Body& body) const {
    const int batch = ceil_div(kCosts.row_task_floats, width);
    pool.for_each(ceil_div(count, batch), [&](int task, int thread) {
      const int end = std::min((task + 1) * batch, count);
      for (int row = task * batch; row < end; ++row) body(row, thread);
    });
  }
};

Work run(const Embed& op, const Pass& pass);
Work run(const Splice& op, const Pass& pass);
Work run(const Norm& op, const Pass& pass);
Work run(const Activate& op, const Pass& pass);
Work run(const Combine& op, const Pass& pass);
Work run(const SumGroups& op, const Pass& pass);
Work run(const Repeat& op, const Pass& pass);
Work run(const Linear& op, const Pass& pass);
Work run(const HeadLinear& op, const Pass& pass);
Work run(const Rope& op, const Pass& pass);
Work run(const KvWrite& op, const Pass& pass);
Work run(const ChooseBlocks& op, const Pass& pass);
Work run(const Attend& op, const Pass& pass);
Work run(const CausalConv& op, const Pass& pass);
Work run(const DeltaRule& op, const Pass& pass);
Work run(const SelectiveScan& op, const Pass& pass);
Work run(const Route& op, const Pass& pass);
Work run(const Experts& op, const Pass& pass);
Work run(const PickRows& op, const Pass& pass);
Work run(const Pool& op, const Pass& pass);
Work run(const Keep& op, const Pass& pass);
Work run(const Recall& op, const Pass& pass);
Work run(const PickColumns& op, const Pass& pass);
Work run(const Handoff& op, const Pass& pass);
Work run(const NormResidual& op, const Pass& pass);
Work run(const PrepareAttention& op, const Pass& pass);
inline Work run(const GatedNorm& op, const Pass&) { lacks_op(op); }

Temporaries temporaries(const Linear& op, const Setup& setup);
Temporaries temporaries(const HeadLinear& op, const Setup& setup);
Temporaries temporaries(const ChooseBlocks& op, const Setup& setup);
Temporaries temporaries(const Attend& op, const Setup& setup);
Temporaries temporaries(const CausalConv& op, const Setup& setup);
Temporaries temporaries(const DeltaRule& op, const Setup& setup);
Temporaries temporaries(const SelectiveScan& op, const Setup& setup);
Temporaries temporaries(const Route& op, const Setup& setup);
Temporaries temporaries(const Experts& op, const Setup& setup);
Temporaries temporaries(const Handoff& op, const Setup& setup);
Temporaries temporaries(const PrepareAttention& op, const Setup& setup);
template <OneOf<Embed, Splice, Norm, Activate, Combine, SumGroups, Repeat, Rope, KvWrite, PickRows,
                Pool, Keep, Recall, PickColumns, NormResidual, GatedNorm>
              Kind>
Temporaries temporaries(const Kind&, const Setup&) {
  return {};
}

}  // namespace lanner::cpu
