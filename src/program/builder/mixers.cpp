// The Builder's ops that mix a sequence's tokens: attention, and the recurrent layers.

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "program/builder/builder.h"

namespace lanner {
namespace {

bool is_block_size(int tokens) {
  return tokens >= 2 && tokens <= kMaxBlockTokens && std::has_single_bit<unsigned>(tokens);
}

bool is_plain_causal(const Attend& op) {
  return op.causal && op.window == 0 && op.softcap == 0 && !op.slopes && !op.sinks && !op.mask &&
         !op.sees_spans;
}

}  // namespace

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
  if (width > kMaxValueWidth) fail("{} has too many heads: {}", origin(op.queries), op.heads);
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

StateId Builder::add_state(Value source, int64_t floats) {
  if (rows(source) != Rows::All) fail("a recurrent layer needs every row of {}", origin(source));
  program_.states.push_back({floats});
  return static_cast<StateId>(program_.states.size() - 1);
}

}  // namespace lanner
