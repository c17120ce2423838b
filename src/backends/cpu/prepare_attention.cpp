// What comes before attention: the heads' norms, rope, and writing the cache.

#include <cmath>

#include "backends/cpu/pass.h"
#include "base/rounded_math.h"

namespace lanner::cpu {
namespace {

// A head's rows lie far apart, where no hardware prefetcher follows.
void prefetch_later_row(FloatRows rows, int row, int column, int width) {
  constexpr int kRowsAhead = 2;
  for (int i = 0; i < width; i += kMaxLanes)
    __builtin_prefetch(rows[row + kRowsAhead] + column + i);
}

// Normalizes and turns one head of a row.
class HeadTransform {
 public:
  HeadTransform(const Pass& pass, Value rows, int size, const std::optional<NormSpec>& norm,
                const std::optional<RopeSpec>& rope)
      : kernels_(pass.kernels), size_(size) {
    if (norm) norm_ = pass.normalizer(*norm);
    if (!rope) return;
    pairs_ = pass.setup.weights.columns(rope->frequencies);
    turns_ = {find_turns(pass, *rope, rows), 2 * pairs_};
  }

  void write(const float* in, int row, float* out) const {
    if (norm_) {
      kernels_.normalize(*norm_, in, size_, out);
    } else {
      std::copy_n(in, size_, out);
    }
    if (pairs_ > 0) kernels_.rotate(turns_[row], pairs_, out);
  }

  // Returns `in` itself if there is nothing to do.
  const float* apply(const float* in, int row, float* scratch) const {
    if (!norm_ && pairs_ == 0) return in;
    write(in, row, scratch);
    return scratch;
  }

 private:
  float* find_turns(const Pass& pass, const RopeSpec& spec, Value value) const {
    const Rows kind = pass.setup.buffers[value.buffer].rows;
    auto turns = std::ranges::find_if(
        pass.turns, [&](const Turns& known) { return known.spec == spec && known.rows == kind; });
    if (turns == pass.turns.end()) {
      turns = pass.turns.insert(turns, {spec, kind});
      turns->table.resize(int64_t{pass.setup.max_rows(value)} * 2 * pairs_);
    }
    const FloatRows table = {turns->table.data(), 2 * pairs_};
    if (std::exchange(turns->current, true)) return table.data;
    const float* frequencies = pass.setup.weights.floats(spec.frequencies);
    constexpr int kCostOfATurn = 32;  // in floats passed over
    pass.for_each_row(pass.row_count(value), kCostOfATurn * pairs_, [&](int row, int) {
      const RowDetails details = details_of(pass.step, pass.rows(value)[row]);
      for (int i = 0; i < pairs_; ++i) {
        const int axis = spec.has_axes ? static_cast<int>(frequencies[pairs_ + i]) : 0;
        const float angle = static_cast<float>(details.rope[axis]) * frequencies[i];
        table[row][i] = rounded_cos(angle) * spec.factor;
        table[row][pairs_ + i] = rounded_sin(angle) * spec.factor;
      }
    });
    return table.data;
  }

  const Kernels& kernels_;
  int size_, pairs_ = 0;
  std::optional<Normalizer> norm_;
  FloatRows turns_;
};

// Calls body(row, head, thread). A task has a page's worth of one head's rows, since the keys of
// neighbouring rows share their lines. Attention cuts its work by head too, so a thread mostly
// reads what it wrote.
template <class Body>
void for_each_head(const Pass& pass, int rows, int heads, const Body& body) {
  const int blocks = ceil_div(rows, kPageTokens);
  pass.pool.for_each(heads * blocks, [&](int task, int thread) {
    const int first = task % blocks * kPageTokens, end = std::min(first + kPageTokens, rows);
    for (int row = first; row < end; ++row) body(row, task / blocks, thread);
  });
}

class CacheWriter {
 public:
  CacheWriter(const Pass& pass, const KvWrite& op, const PrepareAttention& transforms)
      : pass_(pass),
        op_(op),
        layout_(pass.setup.cache.layout(op.cache)),
        keys_(pass, op.keys, layout_.key_size, transforms.key_norm, transforms.rope),
        values_(pass, op.values, layout_.value_size, transforms.value_norm, std::nullopt) {}

  void write(int row, int head, int thread) const {
    const RowInfo& info = pass_.rows(op_.keys)[row];
    const HeadPage page =
        pass_.setup.cache.page_at(pass_.step, op_.cache, head, info.sequence, info.position);
    const int token = info.position % kPageTokens;
    float* scratch = pass_.scratch(thread).take<float>(0);
    prefetch_later_row(pass_[op_.keys], row, head * layout_.key_size, layout_.key_size);
    prefetch_later_row(pass_[op_.values], row, head * layout_.value_size, layout_.value_size);
    const float* key = pass_[op_.keys][row] + head * layout_.key_size;
    pass_.kernels.store_key(layout_, keys_.apply(key, row, scratch), page.keys, token);
    const float* value = pass_[op_.values][row] + head * layout_.value_size;
    pass_.kernels.store_value(layout_, values_.apply(value, row, scratch), page.values, token);
  }

  double bytes() const {
    return 4.0 * pass_.row_count(op_.keys) * (op_.keys.width + op_.values.width);
  }

 private:
  const Pass& pass_;
  const KvWrite& op_;
  const HeadLayout& layout_;
  HeadTransform keys_, values_;
};

}  // namespace

Work run(const Rope& op, const Pass& pass) {
  return run(
      PrepareAttention{.queries = op.in, .head_size = op.head_size, .rope = op.spec, .out = op.out},
      pass);
}

Work run(const KvWrite& op, const Pass& pass) {
  const CacheWriter writer(pass, op, {});
  for_each_head(pass, pass.row_count(op.keys), pass.setup.cache.heads(op.cache),
                [&](int row, int head, int thread) { writer.write(row, head, thread); });
  return {writer.bytes()};
}

Temporaries temporaries(const PrepareAttention& op, const Setup& setup) {
  if (!op.write) return {};
  const HeadLayout& layout = setup.cache.layout(op.write->cache);
  return {.thread_bytes = Carver::bytes<float>(std::max(layout.key_size, layout.value_size))};
}

Work run(const PrepareAttention& op, const Pass& pass) {
  const HeadTransform queries(pass, op.out, op.head_size, op.query_norm, op.rope);
  std::optional<CacheWriter> writer;
  if (op.write) writer.emplace(pass, *op.write, op);
  const int query_heads = op.out.width / op.head_size, rows = pass.row_count(op.out);
  const int heads = op.write ? pass.setup.cache.heads(op.write->cache) : query_heads;
  const int share = op.out.width / heads;
  for_each_head(pass, rows, heads, [&](int row, int head, int thread) {
    if (writer) writer->write(row, head, thread);
    for (int at = head * share; at < (head + 1) * share; at += op.head_size) {
      prefetch_later_row(pass[op.queries], row, at, op.head_size);
      prefetch_later_row(pass[op.out], row, at, op.head_size);
      queries.write(pass[op.queries][row] + at, row, pass[op.out][row] + at);
    }
  });
  return {8.0 * rows * op.out.width + (writer ? writer->bytes() : 0)};
}

}  // namespace lanner::cpu
