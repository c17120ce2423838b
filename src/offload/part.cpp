#include "offload/part.h"

#include <algorithm>
#include <map>
#include <utility>

#include <cassert>
#include "base/error.h"
#include "program/op_description.h"

namespace lanner {
namespace {

// Copies ops into a new program, renumbering their buffers, weights and caches by first use.
class Cutter {
 public:
  Part part;

  explicit Cutter(const Program& whole) : whole_(whole) {}

  // The whole buffers `in` lie side by side in one input, and no rows count as picked.
  void take_rows(std::span<const Value> in) {
    rowwise_ = true;
    int width = 0;
    for (const Value value : in) width += value.width;
    Value rest = add_input("rows", width);
    for (const Value value : in) {
      buffers_[value.buffer] = rest.columns(0, value.width);
      rest = rest.columns(value.width, rest.width - value.width);
    }
  }

  void add(std::span<const Op> ops) {
    for (const Op& op : ops) add(op);
  }

  Value read(Value value) {
    if (!buffers_.contains(value.buffer)) {
      const Buffer& buffer = whole_.buffers[value.buffer];
      Value input = add_input(str("crossing{}", value.buffer), buffer.width);
      part.inputs.push_back(value.buffer);
      if (buffer.rows == Rows::Picked) {
        const Value picked = add_buffer(part.program, buffer.width, Rows::Picked);
        part.program.ops.emplace_back(PickRows{std::exchange(input, picked), picked});
      }
      buffers_[value.buffer] = input;
    }
    return buffers_[value.buffer].columns(value.offset, value.width);
  }

  void output_if_written(BufferId buffer) {
    if (!buffers_.contains(buffer) || std::ranges::count(part.inputs, buffer) > 0) return;
    part.program.outputs.push_back({str("crossing{}", buffer), buffers_[buffer]});
    part.outputs.push_back(buffer);
  }

 private:
  using Numbers = std::map<int32_t, int32_t>;

  // Changes `id` to its number in the new program. Returns true if its item had to be copied there.
  template <class Item>
  static bool renumber(int32_t& id, Numbers& numbers, const std::vector<Item>& from,
                       std::vector<Item>& to) {
    const auto [entry, is_new] = numbers.try_emplace(id, static_cast<int32_t>(to.size()));
    if (is_new) to.push_back(from[id]);
    id = entry->second;
    return is_new;
  }

  Value add_input(std::string name, int width) {
    const Value value = add_buffer(part.program, width, Rows::All);
    part.program.inputs.push_back({std::move(name), value});
    return value;
  }

  void renumber_cache(CacheId& cache) {
    if (!renumber(cache, caches_, whole_.caches, part.program.caches)) return;
    int& group = part.program.caches.back().group;
    const int original = group;
    if (renumber(group, groups_, whole_.groups, part.program.groups)) {
      part.groups.push_back(original);
    }
  }

  void add(Op op) {
    Program& program = part.program;
    const OpFields fields = fields_of(op);
    for (Value* value : fields.reads) *value = read(*value);
    for (WeightId* id : fields.weights) renumber(*id, weights_, whole_.weights, program.weights);
    if (Value* out = fields.written) {
      const Rows rows = rowwise_ ? Rows::All : whole_.buffers[out->buffer].rows;
      Value& renumbered = buffers_[out->buffer];
      const int pass = whole_.buffers[out->buffer].pass;
      *out = renumbered = add_buffer(program, out->width, rows);
      program.buffers.back().pass = pass;
    }
    if (fields.cache) renumber_cache(*fields.cache);
    if (fields.state) renumber(*fields.state, states_, whole_.states, program.states);
    program.ops.push_back(std::move(op));
  }

  const Program& whole_;
  bool rowwise_ = false;
  std::map<BufferId, Value> buffers_;
  Numbers weights_, caches_, groups_, states_;
};

}  // namespace

Part cut_part(const Program& whole, std::span<const Op> ops, std::span<const BufferId> wanted) {
  Cutter cutter(whole);
  cutter.add(ops);
  for (const BufferId buffer : wanted) cutter.output_if_written(buffer);
  return std::move(cutter.part);
}

Part cut_last_part(const Program& whole, std::span<const Op> ops) {
  Cutter cutter(whole);
  cutter.add(ops);
  for (const auto& [name, value] : whole.outputs) {
    cutter.part.program.outputs.push_back({name, cutter.read(value)});
  }
  if (whole.logits) cutter.part.program.logits = cutter.read(*whole.logits);
  for (const Value logits : whole.draft_logits) {
    cutter.part.program.draft_logits.push_back(cutter.read(logits));
  }
  cutter.part.program.kept_width = whole.kept_width;
  return std::move(cutter.part);
}

Program cut_rowwise(const Program& whole, std::span<const Op> ops, std::span<const Value> in) {
  assert(
      std::ranges::all_of(ops, [](const Op& op) { return describe_op(op).reach == Reach::Row; }));
  Cutter cutter(whole);
  cutter.take_rows(in);
  cutter.add(ops);
  cutter.output_if_written(value_written(ops.back())->buffer);
  return std::move(cutter.part.program);
}

}  // namespace lanner
