#include "backends/cuda/plan.h"
#include "base/sizes.h"

namespace lanner::cuda {

StatePool Plan::place_state(int64_t floats) {
  const StatePool pool{
      reinterpret_cast<float*>(placement_.states + state_bytes * limits_.state_slots),
      round_up<int64_t>(floats, 64)};
  state_bytes += pool.stride * int64_t{sizeof(float)};
  return pool;
}

void Plan::add(const CausalConv& op) {
  const Convolution planned{.in = scratch_.floats(op.in),
                            .out = scratch_.floats(op.out),
                            .width = op.in.width,
                            .weights = weights_.vector(op.taps),
                            .taps = static_cast<int>(program_.weights[op.taps].rows),
                            .states = place_state(program_.states[op.state].floats)};
  stages.push_back({Rows::All, [=](Queue& queue, const Frame& frame, int rows) {
                      Convolution convolution = planned;
                      convolution.rows = frame.all.info;
                      launch_convolution(queue, convolution, rows);
                    }});
}

void Plan::add(const DeltaRule& op) {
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
  stages.push_back({Rows::All, [=](Queue& queue, const Frame& frame, int rows) {
                      Delta delta = planned;
                      delta.rows = frame.all.info;
                      const DeltaRuns& runs = frame.delta;
                      const int chunked = can_go_in_chunks(delta) ? runs.chunked : 0;
                      if (chunked > 0) {
                        launch_delta_chunks(queue, {delta, runs.runs, runs.chunks, prepared},
                                            chunked, runs.chunk_count);
                        rows -= runs.chunked_rows;
                      }
                      if (rows == 0) return;
                      launch_delta_rows(queue, {delta, runs.runs + chunked}, runs.count - chunked,
                                        rows);
                    }});
}

}  // namespace lanner::cuda
