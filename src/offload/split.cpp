#include "offload/split.h"

#include <algorithm>
#include <cassert>
#include <set>
#include "program/op_description.h"

namespace lanner {
namespace {

// A layer may read the cache of a donor that is on the other side. The tail then keeps a copy of
// that cache, which is less traffic than attending across the bus.
void copy_donors_writes(std::span<const Op> front, std::vector<Op>& tail) {
  std::set<CacheId> written;
  std::vector<Op> copies;
  for (const Op& op : tail) {
    if (const auto* write = std::get_if<KvWrite>(&op)) written.insert(write->cache);
    const auto* attend = std::get_if<Attend>(&op);
    if (!attend || !written.insert(attend->cache).second) continue;
    copies.push_back(*std::find_if(front.rbegin(), front.rend(), [&](const Op& earlier) {
      const auto* write = std::get_if<KvWrite>(&earlier);
      return write && write->cache == attend->cache;
    }));
  }
  tail.insert(tail.begin(), copies.begin(), copies.end());
}

// A Route goes with its Experts, which follows it, since only one backend knows its layout. A GPU
// that streams keeps both too.
std::vector<std::shared_ptr<HostExperts>> hand_off_experts(const Program& whole,
                                                           const Offload& offload,
                                                           std::vector<Op>& ops) {
  std::vector<std::shared_ptr<HostExperts>> partners;
  const auto whole_buffer = [&](Value value) {
    return Value{.buffer = value.buffer, .width = whole.buffers[value.buffer].width};
  };
  for (int64_t i = std::ssize(ops) - 2; i >= 0 && std::ssize(partners) < offload.expert_layers;
       --i) {
    const auto* route = std::get_if<Route>(&ops[i]);
    if (!route || whole.buffers[route->out.buffer].in_head) continue;
    auto& experts = std::get<Experts>(ops[i + 1]);
    const std::vector<Value> in = {whole_buffer(experts.in), whole_buffer(route->logits)};
    partners.push_back(std::make_shared<HostExperts>(cut_rowwise(whole, {&ops[i], 2}, in)));
    if (offload.streamed_rows > 0) {
      experts.hosted = {in, partners.back()};
      continue;
    }
    ops[i] = Handoff{in, partners.back(), experts.out};
    ops.erase(ops.begin() + i + 1);
  }
  return partners;
}

// A step reads only a few rows of a token table, so the table stays on the CPU unless the GPU's
// output head or draft head reads it too.
std::vector<Op> take_lookups(const Program& whole, std::vector<Op>& ops) {
  const auto table_of = [&](const Op& op) {
    const auto* embed = std::get_if<Embed>(&op);
    if (!embed || embed->by != Embed::By::Token) return -1;
    const Buffer& out = whole.buffers[embed->out.buffer];
    return out.rows == Rows::All && !out.in_head ? embed->table : -1;
  };
  std::set<WeightId> needed = {-1};
  for (const Op& op : ops) {
    if (table_of(op) >= 0) continue;
    for (const WeightUse& use : describe_op(op).weights) needed.insert(use.id);
  }
  const auto moves = [&](const Op& op) { return !needed.contains(table_of(op)); };
  std::vector<Op> lookups;
  std::ranges::copy_if(ops, std::back_inserter(lookups), moves);
  std::erase_if(ops, moves);
  return lookups;
}

}  // namespace

// Experts neither sample nor look at positions, so a step's rows pass as one sequence.
SizedProgram HostExperts::size(const Device& cpu, const Limits& limits) const {
  const int rows = std::max(limits.rows, limits.outputs);
  return cpu.size(
      program_,
      {.rows = rows, .sequences = 1, .outputs = 1, .context = rows, .kv_type = limits.kv_type});
}

void HostExperts::run(const Step&, int rows, std::span<const float> in, std::span<float> out) {
  step_.tokens.resize(rows);
  step_.sequences = {{.rows = rows}};
  step_.inputs.resize(1);
  step_.inputs[0].assign(in.begin(), in.end());
  executor_->submit(step_);
  executor_->sample({});
  std::ranges::copy(executor_->wait().values[0], out.begin());
}

HostMatrix HostExperts::matrix(int part) const {
  const auto& op = std::get<Experts>(program_.ops.back());
  const Projection& stack = part == kGate ? op.gate : part == kUp ? op.up.value() : op.down;
  return weights_->host_matrix(stack.weight).value();
}

Split split_program(const Program& whole, const Offload& offload) {
  assert(whole.inputs.empty());
  const auto cut = whole.ops.begin() + static_cast<int64_t>(tail_start(whole, offload));
  std::vector<Op> middle(whole.ops.begin(), cut), tail(cut, whole.ops.end());
  copy_donors_writes(middle, tail);

  Split split;
  split.experts = hand_off_experts(whole, offload, middle);
  const std::vector<Op> lookups = take_lookups(whole, middle);
  if (!tail.empty()) split.tail = cut_last_part(whole, tail);
  split.middle =
      split.tail ? cut_part(whole, middle, split.tail->inputs) : cut_last_part(whole, middle);
  std::vector<BufferId> looked_up;
  for (const Op& op : lookups) looked_up.push_back(std::get<Embed>(op).out.buffer);
  if (!lookups.empty()) split.lookups = cut_part(whole, lookups, looked_up);
  return split;
}

}  // namespace lanner
