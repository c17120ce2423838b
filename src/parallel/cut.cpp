#include "parallel/cut.h"

#include <numeric>

#include "base/error.h"
#include "base/option_name.h"
#include "program/op_description.h"

namespace lanner {
namespace {

// Kernels are fastest on round widths, which are worth a little unevenness.
constexpr int kRoundWidth = 256, kLeastUnitsForRank = 8;

Portion deal(int count, int unit, int rank, int ranks) {
  const auto start = [&](int64_t r) { return static_cast<int>(count / unit * r / ranks * unit); };
  return {start(rank), start(rank + 1) - start(rank)};
}

// The heads that `value` comes from, through ops that treat each head on its own.
std::optional<Cut> find_heads(const Program& program, const Writers& writers, Value value) {
  if (const auto* op = writers.as<Attend>(value)) {
    const Cache& cache = program.caches[op->cache];
    return Cut{"attention heads", op->heads, cache.value_size, 1, op->heads / cache.heads};
  }
  if (const auto* op = writers.as<DeltaRule>(value)) {
    return Cut{"recurrent heads", op->value_heads, op->out.width / op->value_heads, 1,
               op->key_heads};
  }
  if (const auto* op = writers.as<SelectiveScan>(value)) {
    return Cut{"groups of recurrent heads", op->groups, op->out.width / op->groups};
  }
  if (const auto* op = writers.as<HeadLinear>(value)) {
    return Cut{"attention heads", op->heads, op->out.width / op->heads};
  }
  const auto* norm = writers.as<Norm>(value);
  const auto* combine = writers.as<Combine>(value);
  if ((norm && norm->group < value.width) || writers.as<Activate>(value) ||
      (combine && combine->kind == Combine::Kind::Multiply)) {
    for (const Value operand : values_read(writers.of(value))) {
      if (auto heads = find_heads(program, writers, operand)) return heads;
    }
  }
  return std::nullopt;
}

// `width` is that of the MLP's result.
std::optional<Cut> find_mlp(const Writers& writers, Value value, int width) {
  const auto* scaled = writers.as<Combine>(value);
  const bool is_shared_expert = scaled && scaled->b && scaled->b->width == 1;
  if (is_shared_expert) value = scaled->a;
  const auto projected = [&](Value in) { return std::holds_alternative<Linear>(writers.of(in)); };
  const auto* op = writers.as<Activate>(value);
  if (!op || !projected(op->in) || (op->up && !projected(*op->up))) return std::nullopt;
  // A low-rank gate is less work than the sum that it would need.
  if (!op->up && value.width < width) return std::nullopt;
  return Cut{.what = "MLP columns", .count = value.width, .may_stay_whole = is_shared_expert};
}

}  // namespace

int Cut::most_ranks() const { return count / (group % unit == 0 ? unit : std::lcm(unit, group)); }

Portion Cut::portion(int rank, int ranks) const {
  int step = std::lcm(unit, group);
  if (ranks <= count / step) {
    while (step * width < kRoundWidth && count % (2 * step) == 0 &&
           count / (2 * step) >= kLeastUnitsForRank * ranks) {
      step *= 2;
    }
    return deal(count, step, rank, ranks);
  }
  // There are more ranks than groups, so the ranks are dealt out among those.
  for (int index = 0;; ++index) {
    const Portion sharers = deal(ranks, 1, index, count / group);
    if (rank >= sharers.first + sharers.count) continue;
    const Portion part = deal(group, unit, rank - sharers.first, sharers.count);
    return {index * group + part.first, part.count};
  }
}

Writers::Writers(const Program& program) : ops_(program.buffers.size()) {
  if (!program.inputs.empty()) fail("only a whole model can be split among ranks");
  for (const Op& op : program.ops) {
    if (const std::optional<Value> out = value_written(op)) ops_[out->buffer] = &op;
  }
}

std::optional<Cut> find_cut(const Program& program, const Writers& writers, const Op& op) {
  if (const auto* experts = std::get_if<Experts>(&op)) return Cut{"experts", experts->experts};
  const auto* linear = std::get_if<Linear>(&op);
  if (!linear) return std::nullopt;
  std::optional<Cut> cut = find_heads(program, writers, linear->in);
  if (!cut) cut = find_mlp(writers, linear->in, linear->out.width);
  const int block = info(program.weights[linear->parts[0].weight].format).block_weights;
  if (cut) cut->unit = block / std::gcd(block, cut->width);
  return cut;
}

void check_cuts(const Program& program, int ranks) {
  const Writers writers(program);
  std::optional<Cut> tightest;
  for (const Op& op : ops_of_pass(program, 0)) {
    const std::optional<Cut> cut = find_cut(program, writers, op);
    if (!cut || cut->may_stay_whole) continue;
    if (!tightest || cut->most_ranks() < tightest->most_ranks()) tightest = cut;
  }
  if (!tightest || ranks <= tightest->most_ranks()) return;
  const int most = tightest->most_ranks();
  const std::string reason = most == tightest->count
                                 ? ""
                                 : str(", which its quantization blocks tie together in sets of {}",
                                       tightest->count / most);
  fail("{} is too many: a layer of this model has {} {}{}; {}",
       option_setting("tensor_parallel", ranks), tightest->count, tightest->what, reason,
       most == 1 ? "only 1 fits" : str("1 to {} fit", most));
}

}  // namespace lanner
