#include "backends/cuda/plan/narrow_buffers.h"

#include <algorithm>

#include "backends/cuda/weights.h"
#include "program/op_description.h"

namespace lanner::cuda {
namespace {

bool is_recurrent(const Op& op) {
  return std::holds_alternative<CausalConv>(op) || std::holds_alternative<DeltaRule>(op);
}

bool can_write(const Program& program, const Op& op) {
  const auto* linear = std::get_if<Linear>(&op);
  return is_recurrent(op) || (linear && has_e4m3_weights(program, *linear) && !linear->activation &&
                              !linear->residual && !linear->has_adapters());
}

bool can_read(const Op& op) {
  if (!std::holds_alternative<PrepareAttention>(op)) {
    return is_recurrent(op) || std::holds_alternative<GatedNorm>(op);
  }
  const auto* attend = std::get_if<Attend>(&op + 1);
  return attend && !attend->value_queries && !attend->blocks;
}

}  // namespace

std::vector<bool> find_narrow_buffers(const Program& program) {
  std::vector<bool> narrow(program.buffers.size());
  // A kernel takes all of its values in one form.
  std::vector<std::vector<Value>> tied;
  for (const Op& op : program.ops) {
    const OpDescription about = describe_op(op);
    const bool reads_narrow = can_read(op);
    for (const Value& value : about.reads) {
      if (!reads_narrow || value.offset % 8 != 0) narrow[value.buffer] = false;
    }
    if (can_write(program, op)) narrow[about.written->buffer] = about.written->width <= INT16_MAX;
    if (reads_narrow) tied.push_back(about.reads);
    if (is_recurrent(op)) tied.back().push_back(*about.written);
  }
  for (const NamedValue& output : program.outputs) narrow[output.value.buffer] = false;
  for (int pass = 0; program.logits && pass < program.passes(); ++pass) {
    narrow[program.logits_of(pass)->buffer] = false;
  }

  const auto is_narrow = [&](const Value& value) -> bool { return narrow[value.buffer]; };
  const auto widens = [&](const std::vector<Value>& values) {
    if (std::ranges::all_of(values, is_narrow)) return false;
    for (const Value& value : values) narrow[value.buffer] = false;
    return true;
  };
  while (std::erase_if(tied, widens) > 0) {
  }
  return narrow;
}

}  // namespace lanner::cuda
