#include <utility>

#include "backends/cuda/kernels/products/product.h"
#include "backends/cuda/kernels/recurrent/scan.h"
#include "backends/cuda/plan/plan.h"
#include "base/sizes.h"

namespace lanner::cuda {
namespace {

HeadGate sized(const Queue& queue, HeadGate gate, int rows) {
  if (!multiplies_e4m3(queue, rows)) gate.out.operand.scales = nullptr;
  gate.out.operand = sized_for(gate.out.operand, rows, false);
  take_form(queue, rows, {&gate.in, &gate.gate});
  return gate;
}

struct DeltaStage {
  Delta planned;
  uint8_t* prepared;
  std::optional<HeadGate> gate;

  void operator()(Queue& queue, const Frame& frame, int rows) const {
    Delta delta = planned;
    delta.rows = frame.all.info;
    take_form(
        queue, rows,
        {&delta.queries, &delta.keys, &delta.values, &delta.decay, &delta.strength, &delta.out});
    const DeltaRuns& runs = frame.delta;
    const int chunked = can_go_in_chunks(delta) ? runs.chunked : 0;
    if (chunked > 0) {
      launch_delta_chunks(queue, {delta, runs.runs, runs.chunks, prepared}, chunked,
                          runs.chunk_count);
    }
    // A lone block is no cluster, and may not use a cluster's instructions. In a batch, blocks that
    // wait for each other cost more than a launch.
    const bool few = queue.deterministic() || runs.count <= 8;
    const bool gates_itself = gate && few && chunked == 0 && queue.card().hopper &&
                              delta.column_blocks() > 1 &&
                              !sized(queue, *gate, rows).out.operand.scales;
    if (chunked < runs.count) {
      launch_delta_rows(
          queue,
          {delta, runs.runs + chunked, gates_itself ? sized(queue, *gate, rows) : HeadGate{}},
          runs.count - chunked, rows - (chunked ? runs.chunked_rows : 0));
    }
    if (gate && !gates_itself) launch_head_gate(queue, sized(queue, *gate, rows), rows);
  }
};

struct ScanStage {
  Scan planned;
  uint8_t* prepared;

  void operator()(Queue& queue, const Frame& frame, int rows) const {
    Scan scan = planned;
    scan.rows = frame.all.info;
    const DeltaRuns& runs = frame.delta;
    const int chunked = can_go_in_chunks(scan) ? runs.chunked : 0;
    if (chunked > 0) {
      launch_scan_chunks(queue, {scan, runs.runs, runs.chunks, prepared}, chunked,
                         runs.chunk_count);
      rows -= runs.chunked_rows;
    }
    if (rows > 0) launch_scan_rows(queue, {scan, runs.runs + chunked}, runs.count - chunked, rows);
  }
};

}  // namespace

StatePool Plan::place_state(int64_t floats) {
  const StatePool pool{reinterpret_cast<float*>(memory_.states + state_bytes * limits_.state_slots),
                       round_up<int64_t>(floats, 64)};
  strips.push_back({static_cast<int>(program_.groups.size()),
                    memory_.states + state_bytes * limits_.state_slots,
                    pool.stride * int64_t{sizeof(float)}});
  state_bytes += strips.back().page_bytes;
  return pool;
}

void Plan::add(const CausalConv& op) {
  const Convolution planned{.in = scratch_.floats(op.in),
                            .out = scratch_.floats(op.out),
                            .width = op.in.width,
                            .weights = weights_.vector(op.taps),
                            .taps = static_cast<int>(program_.weights[op.taps].rows),
                            .bias = weights_.vector(op.bias),
                            .silu = op.silu,
                            .states = place_state(program_.states[op.state].floats)};
  stages.push_back({Rows::All, [=](Queue& queue, const Frame& frame, int rows) {
                      Convolution convolution = planned;
                      convolution.rows = frame.all.info;
                      take_form(queue, rows, {&convolution.in, &convolution.out});
                      launch_convolution(queue, convolution, rows, frame.delta.count,
                                         frame.first_decodes);
                    }});
}

void Plan::add(const SelectiveScan& op) {
  Scan planned{.queries = scratch_.floats(op.queries),
               .keys = scratch_.floats(op.keys),
               .values = scratch_.floats(op.values),
               .steps = scratch_.floats(op.steps),
               .out = scratch_.floats(op.out),
               .groups = op.groups,
               .heads = op.heads(),
               .key_size = op.key_size(),
               .value_size = op.value_size(),
               .rates = weights_.vector(op.rates),
               .step_biases = weights_.vector(op.step_biases),
               .skips = weights_.vector(op.skips)};
  planned.states = place_state(planned.state_floats());
  auto* prepared = scratch_.temporary<uint8_t>(limits_.rows / kLeastDeltaChunkRows *
                                               prepared_chunk_bytes(planned));
  stages.push_back({Rows::All, ScanStage{planned, prepared}});
}

HeadGate Plan::head_gate(const GatedNorm& op) {
  return {.in = scratch_.floats(op.in),
          .gate = scratch_.floats(op.gate),
          .head_size = op.group,
          .heads = op.in.width / op.group,
          .norm = scratch_.norm(op.spec),
          .curve = curve_of(op.activation),
          .out = op.group == kE4m3Columns && op.in.offset % 4 == 0 && op.gate.offset % 4 == 0
                     ? scratch_.target(op.out, Scratch::Writes::PlainOperand, true)
                     : plain_target(op.out)};
}

void Plan::add(const GatedNorm& op) {
  const HeadGate gate = head_gate(op);
  if (const DeltaRule* delta = std::exchange(delta_, nullptr)) return add_delta(*delta, gate);
  stages.push_back({scratch_.rows_of(op.out), [=](Queue& queue, const Frame&, int rows) {
                      launch_head_gate(queue, sized(queue, gate, rows), rows);
                    }});
}

void Plan::add(const DeltaRule& op) {
  const auto* next = std::get_if<GatedNorm>(next_op_);
  if (next && next->in == op.out && next->group == op.values.width / op.value_heads &&
      next->gate.buffer != op.out.buffer) {
    delta_ = &op;
  } else {
    add_delta(op, std::nullopt);
  }
}

void Plan::add_delta(const DeltaRule& op, const std::optional<HeadGate>& gate) {
  Delta planned{.queries = scratch_.floats(op.queries),
                .keys = scratch_.floats(op.keys),
                .values = scratch_.floats(op.values),
                .decay = scratch_.floats(op.decay),
                .strength = scratch_.floats(op.strength),
                .out = scratch_.floats(op.out),
                .key_heads = op.key_heads,
                .value_heads = op.value_heads,
                .key_size = op.keys.width / op.key_heads,
                .value_size = op.values.width / op.value_heads,
                .rates = weights_.vector(op.rates),
                .decay_biases = weights_.vector(op.decay_biases)};
  planned.states = place_state(planned.state_floats());
  auto* prepared = scratch_.temporary<uint8_t>(int64_t{limits_.rows / kLeastDeltaChunkRows} *
                                               op.value_heads * prepared_chunk_bytes());
  stages.push_back({Rows::All, DeltaStage{planned, prepared, gate}});
}

}  // namespace lanner::cuda
