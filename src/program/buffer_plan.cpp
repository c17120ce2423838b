#include "program/buffer_plan.h"

#include <algorithm>
#include <numeric>

#include "base/sizes.h"
#include "program/op_description.h"

namespace lanner {

std::vector<Lifetime> buffer_lifetimes(const Program& program, int rows, int picked_rows) {
  std::vector<Lifetime> lifetimes;
  for (const Buffer& buffer : program.buffers) {
    const int64_t height = buffer.rows == Rows::All ? rows : picked_rows;
    lifetimes.push_back({height * buffer.width * int64_t{sizeof(float)}, 0, 0});
  }
  const int end = static_cast<int>(program.ops.size());
  for (int i = 0; i < end; ++i) {
    for (const Value value : values_read(program.ops[i])) lifetimes[value.buffer].last_op = i;
    if (const auto out = value_written(program.ops[i])) {
      lifetimes[out->buffer].first_op = lifetimes[out->buffer].last_op = i;
    }
  }
  for (const NamedValue& output : program.outputs) lifetimes[output.value.buffer].last_op = end;
  const std::vector<OpRange> passes = pass_ranges(program);
  for (int pass = 0; pass < program.passes(); ++pass) {
    const std::optional<Value> logits = program.logits_of(pass);
    if (logits) lifetimes[logits->buffer].last_op = passes[pass].end;
  }
  return lifetimes;
}

// The largest go first, each into the lowest gap among those placed that it meets in time.
BufferPlan plan_buffers(std::span<const Lifetime> lifetimes, int64_t alignment) {
  std::vector<int> by_size(lifetimes.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, std::greater{}, [&](int i) { return lifetimes[i].bytes; });

  BufferPlan plan{.offsets = std::vector<int64_t>(lifetimes.size())};
  const auto offset_of = [&](int i) { return plan.offsets[i]; };
  std::vector<int> placed;  // by offset
  for (const int i : by_size) {
    const Lifetime& next = lifetimes[i];
    int64_t offset = 0;
    for (const int j : placed) {
      const Lifetime& other = lifetimes[j];
      if (other.last_op < next.first_op || next.last_op < other.first_op) continue;
      if (offset + next.bytes <= plan.offsets[j]) break;
      offset = std::max(offset, round_up(plan.offsets[j] + other.bytes, alignment));
    }
    plan.offsets[i] = offset;
    plan.bytes = std::max(plan.bytes, round_up(offset + next.bytes, alignment));
    placed.insert(std::ranges::upper_bound(placed, offset, {}, offset_of), i);
  }
  return plan;
}

}  // namespace lanner
