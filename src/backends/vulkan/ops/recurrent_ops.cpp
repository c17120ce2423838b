// The ops that carry a state along a sequence, and where their states lie.

#include "backends/vulkan/ops/pass.h"
#include "base/sizes.h"
#include "program/op_description.h"

namespace lanner::vulkan {
namespace {

constexpr uint32_t kConvThreads = 128;

uint key_size(const DeltaRule& op) { return op.keys.width / op.key_heads; }
uint value_size(const DeltaRule& op) { return op.values.width / op.value_heads; }

int64_t state_floats(int64_t heads, uint key_size, uint value_size) {
  return heads * round_up(key_size, 8 * kDeltaSharers) * round_up(value_size, kDeltaColumns);
}

int64_t state_floats(const DeltaRule& op) {
  return state_floats(op.value_heads, key_size(op), value_size(op));
}

int64_t state_floats(const SelectiveScan& op) {
  return state_floats(op.heads(), op.key_size(), op.value_size());
}

}  // namespace

StateSlots::StateSlots(const Program& program) : offsets_(program.states.size()) {
  for (const Op& op : program.ops) {
    const std::optional<StateId> state = describe_op(op).state;
    if (!state) continue;
    int64_t floats = program.states[*state].floats;
    // These pad their heads.
    if (const auto* rule = std::get_if<DeltaRule>(&op)) floats = state_floats(*rule);
    if (const auto* scan = std::get_if<SelectiveScan>(&op)) floats = state_floats(*scan);
    offsets_[*state] = static_cast<uint>(slot_bytes_);
    slot_bytes_ += round_up(4 * floats, 256);
    if (slot_bytes_ > INT32_MAX) fail("the model's recurrent state is too large for a slot");
  }
}

void StateSlots::allocate(const LogicalDevice& device, int slots) {
  if (slot_bytes_ == 0) return;
  memory_ = Memory(device, Where::Device, std::vector(slots, slot_bytes_), "recurrent states");
}

void record(const Pass& pass, const CausalConv& op) {
  const auto taps = static_cast<uint32_t>(pass.program.weights[op.taps].rows);
  const ConvArguments arguments{.source = pass.address(op.in),
                                .taps = pass.weights.floats(op.taps),
                                .bias = pass.weights.floats(op.bias),
                                .result = pass.address(op.out),
                                .rows = pass.frame.recurrent_rows,
                                .source_stride = pass.stride(op.in),
                                .width = static_cast<uint>(op.in.width),
                                .offset = pass.states.offset(op.state),
                                .silu = op.silu};
  pass.commands.dispatch({"causal_conv", kConvThreads, {taps}},
                         {pass.frame.all.count, ceil_div(arguments.width, kConvThreads)}, arguments,
                         {"causal conv", 2 * pass.bytes(op.out)});
}

void record(const Pass& pass, const DeltaRule& op) {
  const DeltaArguments arguments{.queries = pass.address(op.queries),
                                 .keys = pass.address(op.keys),
                                 .values = pass.address(op.values),
                                 .decay = pass.address(op.decay),
                                 .strength = pass.address(op.strength),
                                 .rates = pass.weights.floats(op.rates),
                                 .decay_biases = pass.weights.floats(op.decay_biases),
                                 .result = pass.address(op.out),
                                 .rows = pass.frame.recurrent_rows,
                                 .first_rows = pass.frame.first_rows.infos,
                                 .query_stride = pass.stride(op.queries),
                                 .key_stride = pass.stride(op.keys),
                                 .value_stride = pass.stride(op.values),
                                 .decay_stride = pass.stride(op.decay),
                                 .strength_stride = pass.stride(op.strength),
                                 .key_heads = static_cast<uint>(op.key_heads),
                                 .value_size = value_size(op),
                                 .offset = pass.states.offset(op.state)};
  const uint32_t sequences = pass.frame.first_rows.count;
  const auto floats = static_cast<double>(state_floats(op));
  pass.commands.dispatch(
      {"delta_rule", kDeltaSharers * kDeltaColumns, {key_size(op)}},
      {ceil_div(value_size(op), kDeltaColumns), static_cast<uint32_t>(op.value_heads), sequences},
      arguments,
      {"delta rule", 8 * floats * sequences + 2 * (pass.bytes(op.keys) + pass.bytes(op.out)),
       7 * floats * pass.frame.all.count});
}

void record(const Pass& pass, const SelectiveScan& op) {
  const DeltaArguments arguments{.queries = pass.address(op.queries),
                                 .keys = pass.address(op.keys),
                                 .values = pass.address(op.values),
                                 .decay = pass.address(op.steps),
                                 .strength = pass.weights.floats(op.skips),
                                 .rates = pass.weights.floats(op.rates),
                                 .decay_biases = pass.weights.floats(op.step_biases),
                                 .result = pass.address(op.out),
                                 .rows = pass.frame.recurrent_rows,
                                 .first_rows = pass.frame.first_rows.infos,
                                 .query_stride = pass.stride(op.queries),
                                 .key_stride = pass.stride(op.keys),
                                 .value_stride = pass.stride(op.values),
                                 .decay_stride = pass.stride(op.steps),
                                 .key_heads = static_cast<uint>(op.groups),
                                 .value_size = static_cast<uint>(op.value_size()),
                                 .offset = pass.states.offset(op.state)};
  const uint32_t sequences = pass.frame.first_rows.count;
  const auto floats = static_cast<double>(state_floats(op));
  pass.commands.dispatch(
      {"delta_rule", kDeltaSharers * kDeltaColumns, {static_cast<uint32_t>(op.key_size()), true}},
      {ceil_div(arguments.value_size, kDeltaColumns), static_cast<uint32_t>(op.heads()), sequences},
      arguments, {"selective scan", 8 * floats * sequences, 5 * floats * pass.frame.all.count});
}

}  // namespace lanner::vulkan
