#include "program/builder.h"

#include <algorithm>
#include <utility>

#include <bit>

#include "base/error.h"
#include "base/sizes.h"
#include "program/op_description.h"
#include "quant/weight_change.h"

namespace lanner {
namespace {

// Far above any vocabulary, and low enough that sums of widths fit an int.
constexpr int64_t kMaxWidth = 1 << 26;

int checked_width(int64_t width, const Weight& weight) {
  if (width > kMaxWidth) {
    fail("{} has a dimension of {}; the limit is {}", weight.name, width, kMaxWidth);
  }
  return static_cast<int>(width);
}

bool is_block_size(int tokens) {
  return tokens >= 2 && tokens <= kMaxBlockTokens && std::has_single_bit<unsigned>(tokens);
}

bool is_plain_causal(const Attend& op) {
  return op.causal && op.window == 0 && op.softcap == 0 && !op.slopes && !op.sinks && !op.mask &&
         !op.sees_spans;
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
  if (op.copies < 1 || width > kMaxWidth) {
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

void Builder::expect_rope(const RopeSpec& spec, int head_size) const {
  const Weight& frequencies = (*this)[spec.frequencies];
  expect_shape(spec.frequencies, spec.has_axes ? 2 : 1, frequencies.cols);
  if (!spec.has_axes) expect_floats(spec.frequencies, frequencies.cols);
  if (2 * frequencies.cols > head_size) {
    fail("{} turns {} columns, but a head has {}", frequencies.name, 2 * frequencies.cols,
         head_size);
  }
}

Value Builder::rope(Value x, int head_size, const RopeSpec& spec) {
  count_heads(x, head_size);
  expect_rope(spec, head_size);
  return append(Rope{.in = x, .head_size = head_size, .spec = spec}, x.width, rows(x));
}

CacheId Builder::write_cache(Value keys, Value values, int heads, int window) {
  if (window < 0) fail("the attention window is {}", window);
  for (const Value value : {keys, values}) {
    expect_inside(value);
    if (rows(value) != Rows::All) fail("a cache needs every row of {}", origin(value));
    if (heads <= 0 || value.width % heads != 0) {
      fail("{} is {} wide, which is not {} whole heads", origin(value), value.width, heads);
    }
    if (value.width / heads > kMaxHeadSize) {
      fail("{} has heads of {}; the limit is {}", origin(value), value.width / heads, kMaxHeadSize);
    }
  }
  const CacheId cache = add_cache({heads, keys.width / heads, values.width / heads}, window);
  program_.ops.emplace_back(KvWrite{cache, keys, values});
  return cache;
}

CacheId Builder::add_cache(Cache cache, int window) {
  auto& groups = program_.groups;
  cache.group =
      static_cast<int>(std::ranges::find(groups, window, &CacheGroup::window) - groups.begin());
  if (cache.group == std::ssize(groups)) groups.push_back({window});
  program_.caches.push_back(cache);
  return static_cast<CacheId>(program_.caches.size() - 1);
}

Value Builder::choose_blocks(ChooseBlocks op, int count) {
  const int size = op.keys.width;
  count_heads(op.queries, size);
  expect_rope(op.rope, size);
  expect_same_rows(op.queries, op.keys);
  if (rows(op.keys) != Rows::All) fail("a cache needs every row of {}", origin(op.keys));
  if (size > kMaxHeadSize || size % 4 != 0) {
    fail("{} is {} wide, expected a multiple of 4 up to {}", origin(op.keys), size, kMaxHeadSize);
  }
  if (!is_block_size(op.block_tokens) || count < 1) {
    fail("attention cannot choose {} blocks of {} tokens", count, op.block_tokens);
  }
  op.cache = add_cache({.heads = 1, .key_size = size, .block_tokens = op.block_tokens}, 0);
  return append(op, count, Rows::All);
}

Value Builder::attend(Attend op) {
  Cache& cache = program_.caches.at(op.cache);
  op.heads = count_heads(op.queries, cache.key_size);
  if (op.heads % cache.heads != 0) {
    fail("{} has {} heads, which is not a multiple of the {} key heads", origin(op.queries),
         op.heads, cache.heads);
  }
  const int kept = program_.groups[cache.group].window;
  if (op.window == 0) op.window = kept;
  if (op.window < 0 || (kept != 0 && op.window > kept)) {
    fail("attention has a window of {}, but its cache keeps {} tokens", op.window, kept);
  }
  expect_floats(op.slopes, op.heads);
  expect_floats(op.sinks, op.heads);
  if (op.mask) expect_same_rows(*op.mask, op.queries);
  const int64_t width = int64_t{op.heads} * cache.value_size;
  if (width > kMaxWidth) fail("{} has too many heads: {}", origin(op.queries), op.heads);
  if ((op.value_queries || op.blocks) &&
      (!is_plain_causal(op) || (op.value_queries && op.blocks))) {
    fail("latent and sparse attention take no other variation, as {} has", origin(op.queries));
  }
  if (op.value_queries) {
    expect_alike(*op.value_queries, op.queries.columns(0, static_cast<int>(width)));
    cache.is_latent = true;
  } else if (cache.is_latent) {
    fail("{} attends to a latent, but has no queries for it", origin(op.queries));
  }
  if (op.blocks) {
    expect_same_rows(op.blocks->list, op.queries);
    if (!is_block_size(op.blocks->tokens)) fail("a block cannot have {} tokens", op.blocks->tokens);
  }
  return append(op, static_cast<int>(width), rows(op.queries));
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
      count < 1 || width > kMaxWidth) {
    fail("cannot join {} rows of {}, which is {} wide", count, origin(x), x.width);
  }
  return append(PickRows{.in = x}, static_cast<int>(width), Rows::Picked);
}

Value Builder::pool(Value x) {
  if (rows(x) != Rows::All) fail("pooling needs every row of {}", origin(x));
  return append(Pool{.in = x}, x.width, Rows::Picked);
}

Value Builder::causal_conv(CausalConv op) {
  const Weight& found = (*this)[op.taps];
  const int width = op.in.width;
  expect_shape(op.taps, found.rows, width);
  expect_floats(op.bias, width);
  if (found.format != Format::F32 || found.rows < 2 || found.rows > kMaxConvTaps) {
    fail("{} has {} taps of {}, expected 2 to {} of f32", found.name, found.rows,
         info(found.format).name, kMaxConvTaps);
  }
  op.state = add_state(op.in, (found.rows - 1) * width);
  return append(op, width, Rows::All);
}

Value Builder::selective_scan(SelectiveScan op) {
  const int heads = op.heads();
  if (op.groups <= 0 || heads % op.groups != 0 || op.keys.width % op.groups != 0 ||
      op.values.width % heads != 0 || op.key_size() > kMaxDeltaHeadSize) {
    fail("{} does not divide into {} heads in {} groups, with keys of at most {}",
         origin(op.values), heads, op.groups, kMaxDeltaHeadSize);
  }
  expect_alike(op.queries, op.keys);
  for (const Value value : {op.keys, op.steps}) expect_same_rows(value, op.values);
  for (const WeightId id : {op.rates, op.step_biases, op.skips}) expect_floats(id, heads);
  op.state = add_state(op.values, int64_t{op.key_size()} * op.values.width);
  return append(op, op.values.width, Rows::All);
}

Value Builder::delta_rule(DeltaRule op) {
  if (op.key_heads <= 0 || op.value_heads <= 0 || op.value_heads % op.key_heads != 0) {
    fail("{} has {} value heads, which is not a multiple of the {} key heads", origin(op.values),
         op.value_heads, op.key_heads);
  }
  const int key_size = op.keys.width / op.key_heads, value_size = op.values.width / op.value_heads;
  if (key_size * op.key_heads != op.keys.width || value_size * op.value_heads != op.values.width ||
      std::max(key_size, value_size) > kMaxDeltaHeadSize) {
    fail("{} does not divide into recurrent heads of at most {}", origin(op.values),
         kMaxDeltaHeadSize);
  }
  expect_alike(op.queries, op.keys);
  expect_alike(op.strength, op.decay);
  if (op.decay.width != op.value_heads) {
    fail("{} is {} wide, expected {}", origin(op.decay), op.decay.width, op.value_heads);
  }
  for (const Value value : {op.keys, op.decay}) expect_same_rows(value, op.values);
  expect_floats(op.rates, op.value_heads);
  expect_floats(op.decay_biases, op.value_heads);
  op.state = add_state(op.values, int64_t{key_size} * op.values.width);
  return append(op, op.values.width, Rows::All);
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

template <class Kind>
Value Builder::append(Kind op, int width, Rows rows) {
  const Value out = op.out = add_buffer(program_, width, rows);
  program_.buffers.back().layer = layer_;
  for (const Value value : values_read(op)) expect_inside(value);
  program_.ops.emplace_back(std::move(op));
  return out;
}

Value Builder::combine(Combine::Kind kind, Value a, Value b, float scale) {
  const bool spread = kind == Combine::Kind::Multiply && b.width == 1;
  expect_alike(b, spread ? a.columns(0, 1) : a);
  return append(Combine{.kind = kind, .a = a, .b = b, .scale = scale}, a.width, rows(a));
}

StateId Builder::add_state(Value source, int64_t floats) {
  if (rows(source) != Rows::All) fail("a recurrent layer needs every row of {}", origin(source));
  program_.states.push_back({floats});
  return static_cast<StateId>(program_.states.size() - 1);
}

int Builder::count_heads(Value value, int head_size) const {
  if (head_size <= 0 || value.width % head_size != 0) {
    fail("{} is {} wide, which is not a whole number of heads of {}", origin(value), value.width,
         head_size);
  }
  return value.width / head_size;
}

void Builder::expect_shape(std::optional<WeightId> id, int64_t rows, int64_t cols) const {
  if (!id) return;
  const Weight& found = (*this)[*id];
  if (found.rows != rows || found.cols != cols) {
    fail("{} has shape [{}, {}], expected [{}, {}]", found.name, found.rows, found.cols, rows,
         cols);
  }
}

void Builder::expect_floats(std::optional<WeightId> id, int64_t count) const {
  expect_shape(id, 1, count);
  if (id && (*this)[*id].format != Format::F32) {
    fail("{} is {}, expected f32", (*this)[*id].name, info((*this)[*id].format).name);
  }
}

void Builder::expect_inside(Value value) const {
  const int width = program_.buffers.at(value.buffer).width;
  if (value.offset < 0 || value.width <= 0 || value.width > width - value.offset) {
    fail("{} is {} wide, but {} columns from column {} are read", origin(value), width, value.width,
         value.offset);
  }
}

void Builder::expect_same_rows(Value value, Value model) const {
  if (rows(value) != rows(model)) {
    fail("only one of {} and {} has picked rows", origin(value), origin(model));
  }
}

void Builder::expect_alike(Value value, Value model) const {
  expect_same_rows(value, model);
  if (value.width != model.width) {
    fail("{} is {} wide, but {} is {} wide", origin(value), value.width, origin(model),
         model.width);
  }
}

// Follows first operands back to the weight that gave the value its width.
std::string Builder::origin(Value value) const {
  for (auto op = program_.ops.rbegin(); op != program_.ops.rend(); ++op) {
    const auto out = value_written(*op);
    if (!out || out->buffer != value.buffer) continue;
    std::optional<WeightId> source;
    if (const auto* linear = std::get_if<Linear>(&*op)) source = linear->parts[0].weight;
    if (const auto* embed = std::get_if<Embed>(&*op)) source = embed->table;
    if (source) return str("the output of {}", (*this)[*source].name);
    if (values_read(*op).empty()) break;
    value = values_read(*op).front();
  }
  for (const NamedValue& input : program_.inputs) {
    if (input.value.buffer == value.buffer) return str("input {}", input.name);
  }
  return "a value";
}

}  // namespace lanner
