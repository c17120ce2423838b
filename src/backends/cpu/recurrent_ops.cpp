// The ops that carry a state along a sequence, and where their states lie.

#include <cmath>

#include "backends/cpu/pass.h"
#include "base/rounded_math.h"
#include "program/op_description.h"

namespace lanner::cpu {
namespace {

// A task of the convolution. Only a sequence's first block of rows reaches back into its state.
constexpr int kConvRows = 16, kConvColumns = 1024;
static_assert(kConvRows >= kMaxConvTaps);

// Below this logarithm a head keeps nothing, rather than subnormal floats, which are slow.
constexpr float kForgets = -40;

// The heads of a DeltaRule or a SelectiveScan, whose states have one layout.
struct Heads {
  Value queries, keys, values, out;
  StateId state;
  int count, key_size, value_size;

  int64_t head_floats(const Kernels& kernels) const {
    return int64_t{key_size} * round_up(value_size, kernels.panel_strips * kernels.lanes);
  }
};

Heads heads_of(const DeltaRule& op) {
  return {op.queries,
          op.keys,
          op.values,
          op.out,
          op.state,
          op.value_heads,
          op.keys.width / op.key_heads,
          op.values.width / op.value_heads};
}

Heads heads_of(const SelectiveScan& op) {
  return {op.queries, op.keys,    op.values,     op.out,
          op.state,   op.heads(), op.key_size(), op.value_size()};
}

float softplus(float x) { return std::max(x, 0.F) + rounded_log1p(rounded_exp(-std::abs(x))); }

float share_kept(float logarithm) { return logarithm < kForgets ? 0 : rounded_exp(logarithm); }

// How many states the step reads and writes.
double slots_moved(const Step& step) {
  return static_cast<double>(std::ssize(step.sequences) + std::ssize(step.saves) -
                             std::ranges::count(step.saves, kNoState));
}

// Takes one head of a sequence through runs of rows, each of which ends at a save or at the limit.
template <class GatesOf, class Kernel>
void advance_head(const Heads& heads, const Pass& pass, const StepSequence& sequence, int head,
                  int key_head, float* unsaved, const GatesOf& gates_of, const Kernel& kernel) {
  const int key_size = heads.key_size, value_size = heads.value_size;
  const auto in_slot = [&](int32_t slot) {
    return pass.setup.states.at(slot, heads.state) + head * heads.head_floats(pass.kernels);
  };

  DeltaRun run{.key_size = key_size, .value_size = value_size, .to = in_slot(sequence.state)};
  for (int row = sequence.first_row, end = row + sequence.rows; row < end;) {
    run.queries = pass[heads.queries].from(row, int64_t{key_head} * key_size);
    run.keys = pass[heads.keys].from(row, int64_t{key_head} * key_size);
    run.values = pass[heads.values].from(row, int64_t{head} * value_size);
    run.out = pass[heads.out].from(row, int64_t{head} * value_size);
    int32_t save = kNoState;
    for (run.rows = 0; run.rows < DeltaRun::kMaxRows && row < end && save == kNoState; ++row) {
      run.gates[run.rows++] = gates_of(row);
      save = pass.step.saves[row];
    }
    run.from = std::exchange(run.to, save == kNoState ? unsaved : in_slot(save));
    kernel(run);
  }
}

// Calls advance(sequence, head, room for a state) for each head of each sequence.
template <class Advance>
Work advance_heads(const Heads& heads, const Pass& pass, int operations, const Advance& advance) {
  const int64_t floats = heads.head_floats(pass.kernels);
  const auto sequences = static_cast<int>(pass.step.sequences.size());
  pass.pool.for_each(sequences * heads.count, [&](int task, int thread) {
    advance(pass.step.sequences[task / heads.count], task % heads.count,
            pass.scratch(thread).take<float>(floats));
  });
  const double rows = pass.row_count(heads.out), state = static_cast<double>(floats) * heads.count;
  return {4 * (state * slots_moved(pass.step) + 2 * rows * (heads.keys.width + heads.values.width)),
          operations * state * rows};
}

}  // namespace

StateSlots::StateSlots(const Program& program, const Kernels& kernels)
    : offsets_(program.states.size()) {
  for (const Op& op : program.ops) {
    const std::optional<StateId> state = describe_op(op).state;
    if (!state) continue;
    std::optional<Heads> padded;
    if (const auto* rule = std::get_if<DeltaRule>(&op)) padded = heads_of(*rule);
    if (const auto* scan = std::get_if<SelectiveScan>(&op)) padded = heads_of(*scan);
    const int64_t floats =
        padded ? padded->count * padded->head_floats(kernels) : program.states[*state].floats;
    offsets_[*state] = std::exchange(slot_bytes_, slot_bytes_ + Carver::bytes<float>(floats));
  }
}

Temporaries temporaries(const CausalConv&, const Setup& setup) {
  return {.shared_bytes = Carver::bytes<int>(setup.limits.rows)};
}

Temporaries temporaries(const DeltaRule& op, const Setup& setup) {
  return {.thread_bytes = Carver::bytes<float>(heads_of(op).head_floats(setup.set.kernels))};
}

Temporaries temporaries(const SelectiveScan& op, const Setup& setup) {
  return {.thread_bytes = Carver::bytes<float>(heads_of(op).head_floats(setup.set.kernels))};
}

// The state is the last rows of the input, oldest first.
Work run(const CausalConv& op, const Pass& pass) {
  const int width = op.in.width, taps = pass.setup.weights.rows(op.taps);
  int* block_starts = Carver(pass.shared_memory).take<int>(pass.row_count(op.in));
  int blocks = 0;
  for (const StepSequence& sequence : pass.step.sequences) {
    for (int i = 0; i < sequence.rows; i += kConvRows) {
      block_starts[blocks++] = sequence.first_row + i;
    }
  }
  const int pieces = ceil_div(width, kConvColumns);
  pass.pool.for_each(blocks * pieces, [&](int task, int) {
    const int start = block_starts[task / pieces], column = task % pieces * kConvColumns;
    const int columns = std::min(kConvColumns, width - column);
    const StepSequence& sequence = pass.step.sequences[pass.rows(op.in)[start].sequence];
    const int end = sequence.first_row + sequence.rows;
    const auto in_slot = [&](int32_t slot) {
      return FloatRows{pass.setup.states.at(slot, op.state) + column, width};
    };
    const auto input = [&](int row) -> const float* {
      if (row >= sequence.first_row) return pass[op.in][row] + column;
      return in_slot(sequence.state)[row - sequence.first_row + taps - 1];
    };
    const Filter filter{{pass.setup.weights.floats(op.taps) + column, width},
                        taps,
                        op.bias ? pass.setup.weights.floats(op.bias) + column : nullptr,
                        op.silu};
    for (int row = start; row < std::min(start + kConvRows, end); ++row) {
      const float* window[kMaxConvTaps + 1];
      for (int t = 0; t <= taps; ++t) window[t] = input(row - (taps - 1) + t);
      pass.kernels.convolve(window, filter, columns, pass[op.out].from(row, column));
    }
    // The task that reads the state makes all the saves, since the last may overwrite it.
    if (start != sequence.first_row) return;
    for (int row = start; row < end; ++row) {
      if (pass.step.saves[row] == kNoState) continue;
      for (int t = 0; t < taps - 1; ++t) {
        std::copy_n(input(row - (taps - 2) + t), columns, in_slot(pass.step.saves[row])[t]);
      }
    }
  });
  const double rows = pass.row_count(op.in);
  return {4.0 * width * (2 * rows + taps + (taps - 1) * slots_moved(pass.step)),
          2.0 * taps * width * rows};
}

Work run(const DeltaRule& op, const Pass& pass) {
  const Heads heads = heads_of(op);
  const float* rates = pass.setup.weights.floats(op.rates);
  const float* biases = pass.setup.weights.floats(op.decay_biases);
  return advance_heads(heads, pass, 7, [&](const StepSequence& sequence, int head, float* unsaved) {
    const auto gates_of = [&](int row) -> DeltaGates {
      return {share_kept(rates[head] * softplus(pass[op.decay][row][head] + biases[head])),
              1 / (1 + rounded_exp(-pass[op.strength][row][head]))};
    };
    advance_head(heads, pass, sequence, head, head % op.key_heads, unsaved, gates_of,
                 pass.kernels.delta_rule);
  });
}

Work run(const SelectiveScan& op, const Pass& pass) {
  const Heads heads = heads_of(op);
  const float* rates = pass.setup.weights.floats(op.rates);
  const float* biases = pass.setup.weights.floats(op.step_biases);
  const float* skips = pass.setup.weights.floats(op.skips);
  return advance_heads(heads, pass, 5, [&](const StepSequence& sequence, int head, float* unsaved) {
    const auto gates_of = [&](int row) -> DeltaGates {
      const float step = softplus(pass[op.steps][row][head] + biases[head]);
      return {share_kept(rates[head] * step), step};
    };
    advance_head(heads, pass, sequence, head, head / (heads.count / op.groups), unsaved, gates_of,
                 [&](const DeltaRun& run) { pass.kernels.selective_scan(run, skips[head]); });
  });
}

}  // namespace lanner::cpu
