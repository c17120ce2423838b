#include "program/builder/builder.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/sizes.h"
#include "program/op_description.h"
#include "quant/weight_change.h"

namespace lanner {
namespace {

int checked_width(int64_t width, const Weight& weight) {
  if (width > kMaxValueWidth) {
    fail("{} has a dimension of {}; the limit is {}", weight.name, width, kMaxValueWidth);
  }
  return static_cast<int>(width);
}

}  // namespace

WeightId Builder::weight(Weight weight) {
  if (weight.rows <= 0 || weight.cols <= 0) fail("{} is empty", weight.name);
  checked_width(weight.cols, weight);
  const FormatInfo& format = info(weight.format);
  if (weight.cols % format.block_weights != 0) {
    fail("{} has {} columns, which is not a whole number of {} blocks of {}", weight.name,
         weight.cols, format.name, format.block_weights);
  }
  if (!weight.encoding().is_valid()) {
    fail("{} is {} with scales that lanner cannot apply", weight.name, format.name);
  }
  const auto id = static_cast<WeightId>(program_.weights.size());
  if (weight.order) {
    weight.changes = with_cols_sorted(weight, weight.order);
    orders_[id] = std::exchange(weight.order, nullptr);
  }
  program_.weights.push_back(std::move(weight));
  return id;
}

ColumnOrder Builder::order_of(WeightId id) const {
  return orders_.contains(id) ? orders_.at(id) : nullptr;
}

Value Builder::in_order_of(WeightId matrix, Value x) {
  const ColumnOrder order = order_of(matrix);
  if (!order) return x;
  for (const Reordered& known : reordered_) {
    if (known.in == x && same_order(known.order, order)) return known.out;
  }
  const Value out = pick_columns(x, (*this)[matrix].name + " (order)", *order);
  reordered_.push_back({x, order, out});
  return out;
}

void Builder::expect_no_order(WeightId id) const {
  if (!orders_.contains(id)) return;
  fail("{} reorders its inputs (desc_act, or actorder), which lanner cannot do there",
       (*this)[id].name);
}

Value Builder::input(std::string name, int width) {
  const Value value = add_buffer(program_, width, Rows::All);
  program_.inputs.push_back({std::move(name), value});
  return value;
}

void Builder::output(std::string name, Value value) {
  expect_inside(value);
  program_.outputs.push_back({std::move(name), value});
}

Value Builder::embed(WeightId table, float scale, Rows rows) {
  expect_no_order(table);
  return append(Embed{.table = table, .scale = scale}, static_cast<int>((*this)[table].cols), rows);
}

Value Builder::embed_positions(WeightId table) {
  expect_no_order(table);
  return append(Embed{.table = table, .by = Embed::By::Position},
                static_cast<int>((*this)[table].cols), Rows::All);
}

Value Builder::embed_types(WeightId table) {
  expect_no_order(table);
  return append(Embed{.table = table, .by = Embed::By::Type}, static_cast<int>((*this)[table].cols),
                Rows::All);
}

Value Builder::splice(Value x, int first, bool adds) {
  return append(Splice{.in = x, .first = first, .adds = adds}, x.width, rows(x));
}

Value Builder::norm(Value x, const NormSpec& spec, int group) {
  if (group == 0) group = x.width;
  count_heads(x, group);
  const bool own_gains =
      group < x.width && spec.gain && !spec.bias && (*this)[*spec.gain].cols == x.width;
  expect_shape(spec.gain, 1, own_gains ? x.width : group);
  expect_shape(spec.bias, 1, group);
  if (spec.bias && spec.kind == NormSpec::Kind::Rms) {
    fail("{} is a bias, which an RMS norm does not take", (*this)[*spec.bias].name);
  }
  return append(Norm{.in = x, .spec = spec, .group = group, .own_gains = own_gains}, x.width,
                rows(x));
}

Value Builder::linear(Value x, const Projection& projection) {
  const Weight& matrix = (*this)[projection.weight];
  expect_shape(projection.weight, matrix.rows, x.width);
  expect_shape(projection.bias, 1, matrix.rows);
  const int outputs = checked_width(matrix.rows, matrix);
  return append(Linear{.in = in_order_of(projection.weight, x), .parts = {projection}}, outputs,
                rows(x));
}

Value Builder::activate(Value x, const Activation& activation, std::optional<Value> up) {
  if (up) expect_alike(*up, x);
  if (!up && activation.kind == Activation::Kind::ClampedSwiglu) fail("a SwiGLU needs two inputs");
  return append(Activate{.in = x, .up = up, .activation = activation}, x.width, rows(x));
}

Value Builder::add(Value a, Value b, float scale) {
  return combine(Combine::Kind::Add, a, b, scale);
}

Value Builder::multiply(Value a, Value b, float scale) {
  return combine(Combine::Kind::Multiply, a, b, scale);
}

Value Builder::scale(Value x, float factor) {
  return factor == 1 ? x : append(Combine{.a = x, .scale = factor}, x.width, rows(x));
}

Value Builder::sum_groups(Value x, int group, SumGroups::Direction direction) {
  const int groups = count_heads(x, group);
  return append(SumGroups{.in = x, .group = group, .direction = direction},
                direction == SumGroups::Direction::Across ? group : groups, rows(x));
}

Value Builder::repeat(const Repeat& op) {
  const int64_t width = int64_t{op.copies} * op.in.width;
  if (op.copies < 1 || width > kMaxValueWidth) {
    fail("{} cannot be repeated {} times", origin(op.in), op.copies);
  }
  if (op.gates) expect_alike(*op.gates, op.in.columns(0, op.copies));
  if (op.residual) expect_alike(*op.residual, op.in.columns(0, static_cast<int>(width)));
  return append(op, static_cast<int>(width), rows(op.in));
}

Value Builder::head_linear(Value x, int heads, WeightId weights) {
  const Weight& stack = (*this)[weights];
  expect_no_order(weights);
  if (stack.cols > kMaxHeadSize) {
    fail("{} has heads of {}; the limit is {}", stack.name, stack.cols, kMaxHeadSize);
  }
  if (count_heads(x, static_cast<int>(stack.cols)) != heads || stack.rows % heads != 0) {
    fail("{} is not a matrix for each of the {} heads of {}", stack.name, heads, origin(x));
  }
  return append(HeadLinear{.in = x, .heads = heads, .weights = weights},
                checked_width(stack.rows, stack), rows(x));
}

void Builder::expect_ranking(const ExpertsSpec& spec, Value router_logits) const {
  const Ranking& ranking = spec.ranking;
  const int experts = router_logits.width;
  expect_floats(ranking.biases, experts);
  if (ranking.biases && ranking.softmax) {
    fail("{} cannot rank experts that a softmax weighs", (*this)[*ranking.biases].name);
  }
  const int size = experts / std::max(ranking.groups, 1);
  if (size * ranking.groups != experts || ranking.kept_groups > ranking.groups ||
      ranking.kept_groups * size < spec.count || ranking.leaders < 1 ||
      ranking.leaders > std::min(size, ranking.softmax ? 1 : 2)) {
    fail("{} scores {} experts, of which {} cannot be chosen from {} of {} groups",
         origin(router_logits), experts, spec.count, ranking.kept_groups, ranking.groups);
  }
}

Value Builder::experts(Value x, Value router_logits, const ExpertsSpec& spec) {
  const int experts = router_logits.width;
  expect_same_rows(router_logits, x);
  if (spec.count < 1 || spec.count > experts) {
    fail("{} scores {} experts, but each token is to use {}", origin(router_logits), experts,
         spec.count);
  }
  expect_ranking(spec, router_logits);
  const Projection second = spec.up.value_or(spec.gate);
  const Weight &gate = (*this)[spec.gate.weight], &up = (*this)[second.weight];
  const int64_t hidden = checked_width(ceil_div(gate.rows, experts), gate);
  for (const Projection& projection : {spec.gate, second}) {
    expect_shape(projection.weight, experts * hidden, x.width);
    expect_shape(projection.bias, experts, hidden);
  }
  expect_shape(spec.down.weight, int64_t{experts} * x.width, hidden);
  expect_shape(spec.down.bias, experts, x.width);
  expect_floats(spec.expert_scales, experts);
  if (gate.encoding() != up.encoding()) {
    fail("{} is {} and {} is {}, but they must have one format", gate.name, gate.encoding().name(),
         up.name, up.encoding().name());
  }
  expect_no_order(spec.down.weight);
  if (!same_order(order_of(spec.gate.weight), order_of(second.weight))) {
    fail("{} and {} order their inputs differently, but they must have one order", gate.name,
         up.name);
  }
  x = in_order_of(spec.gate.weight, x);
  const Value routes = append(Route{.logits = router_logits,
                                    .count = spec.count,
                                    .renormalize = spec.renormalize,
                                    .expert_scales = spec.expert_scales,
                                    .ranking = spec.ranking},
                              2 * spec.count, rows(x));
  return append(Experts{.in = x,
                        .routes = routes,
                        .experts = experts,
                        .gate = spec.gate,
                        .up = spec.up,
                        .down = spec.down,
                        .activation = spec.activation},
                x.width, rows(x));
}

Value Builder::pick_rows(Value x) {
  return rows(x) == Rows::Picked ? x : append(PickRows{.in = x}, x.width, Rows::Picked);
}

// A GPU's kernels read the rows as one long one, so nothing may lie between them.
Value Builder::join_rows(Value x, int count) {
  const int64_t width = int64_t{x.width} * count;
  if (rows(x) != Rows::All || x.width != program_.buffers[x.buffer].width || x.width % 4 != 0 ||
      count < 1 || width > kMaxValueWidth) {
    fail("cannot join {} rows of {}, which is {} wide", count, origin(x), x.width);
  }
  return append(PickRows{.in = x}, static_cast<int>(width), Rows::Picked);
}

Value Builder::pool(Value x) {
  if (rows(x) != Rows::All) fail("pooling needs every row of {}", origin(x));
  return append(Pool{.in = x}, x.width, Rows::Picked);
}

void Builder::keep(Value x) {
  expect_inside(x);
  if (program_.kept_width == 0) program_.kept_width = x.width;
  if (x.width != program_.kept_width) {
    fail("{} is {} wide, but the rows kept are {}", origin(x), x.width, program_.kept_width);
  }
  program_.ops.emplace_back(Keep{x});
}

Value Builder::recall(std::optional<Value> x, Recall::From from, int width) {
  if (x && rows(*x) != Rows::All) fail("a recall needs every row of {}", origin(*x));
  const bool is_kept = from != Recall::From::Nowhere;
  if (is_kept && program_.kept_width == 0) program_.kept_width = width;
  if ((x && x->width != width) || (is_kept && width != program_.kept_width)) {
    fail("the rows to recall are not {} wide", width);
  }
  return append(Recall{.in = x, .from = from}, width, Rows::All);
}

Value Builder::pick_columns(Value x, std::string name, std::span<const int> columns) {
  constexpr int kExactInFloat = 1 << 24;
  for (const int column : columns) {
    if (column >= std::min(x.width, kExactInFloat)) fail("{} has no column {}", origin(x), column);
  }
  const auto width = static_cast<int>(columns.size());
  const WeightId table = weight(
      owned_weight(std::move(name), width, std::vector<float>(columns.begin(), columns.end())));
  return append(PickColumns{.in = x, .columns = table}, width, rows(x));
}

Value Builder::hand_off(std::vector<Value> in, std::shared_ptr<Partner> partner, int width) {
  for (const Value value : in) expect_same_rows(value, in.front());
  const Rows kind = rows(in.front());
  return append(Handoff{.in = std::move(in), .partner = std::move(partner)}, width, kind);
}

Program Builder::finish(std::optional<Value> logits) && {
  if (logits &&
      (rows(*logits) != Rows::Picked || logits->width != program_.buffers[logits->buffer].width)) {
    fail("the logits from {} must be a whole buffer of picked rows", origin(*logits));
  }
  program_.logits = logits;
  return std::move(program_);
}

Value Builder::new_value(int width, Rows rows) {
  const Value value = add_buffer(program_, width, rows);
  program_.buffers.back().layer = layer_;
  return value;
}

void Builder::add_op(Op op) {
  for (const Value value : values_read(op)) expect_inside(value);
  program_.ops.push_back(std::move(op));
}

Value Builder::combine(Combine::Kind kind, Value a, Value b, float scale) {
  const bool spread = kind == Combine::Kind::Multiply && b.width == 1;
  expect_alike(b, spread ? a.columns(0, 1) : a);
  return append(Combine{.kind = kind, .a = a, .b = b, .scale = scale}, a.width, rows(a));
}

}  // namespace lanner
