// Attention, cut into blocks: some rows of one sequence, with all the query heads of one KV head.
// A query's result is its spans' parts, folded in order. So it is the same whether one thread walks
// a block's spans, or, when blocks are too few to go round, the threads share them.

#include <cmath>

#include "backends/cpu/pass.h"

namespace lanner::cpu {
namespace {

constexpr int kMaxSplitRows = 8;

struct Block {
  int first_row, rows;
  int first_key, end_key;  // that any of them sees
  // Among those of one KV head, when the spans are shared.
  int first_task;
  int64_t first_part;

  int first_span() const { return first_key / kSpanTokens; }
  int spans() const { return ceil_div(end_key, kSpanTokens) - first_span(); }
};

struct Shape {
  const HeadLayout& layout;
  int kv_heads, group;  // query heads for each of them
  int block_rows, part_floats;
  int64_t split_parts;  // that there is room for, for each KV head

  Shape(const Attend& op, const Setup& setup)
      : layout(setup.cache.layout(op.cache)),
        kv_heads(setup.cache.heads(op.cache)),
        group(op.heads / kv_heads),
        block_rows(std::max(kCosts.block_queries / group, 1)),
        part_floats(kPartValues + layout.value_stride) {
    const int rows =
        std::min(ceil_div(kCosts.tasks_per_thread * setup.threads, kv_heads), kMaxSplitRows);
    const int keys =
        op.window > 0 ? std::min(op.window, setup.limits.context) : setup.limits.context;
    split_parts = int64_t{rows} * group * (keys / kSpanTokens + 2);
  }

  int block_queries() const { return block_rows * group; }
  // Of a query's copy in bf16, where the kernel wants one.
  int64_t rounded_bytes() const {
    if (layout.form != KvForm::Pairs) return 0;
    return ceil_div(layout.key_size, kGroupColumns) * group_bytes(InputType::BF16);
  }
};

class Attention {
 public:
  Attention(const Attend& op, const Pass& pass)
      : op_(op), pass_(pass), shape_(op, pass.setup), rows_(pass.rows(op.out)) {}

  Work run() {
    Carver shared(pass_.shared_memory);
    const std::span blocks = cut_blocks(shared.take<Block>(std::ssize(rows_)));
    const int count = static_cast<int>(blocks.size()), heads = shape_.kv_heads;
    const bool split = count * heads < kCosts.tasks_per_thread * pass_.pool.threads() * 2 &&
                       pass_.pool.threads() > 1 && head_tasks_ > count &&
                       head_parts_ <= shape_.split_parts;
    if (split) {
      split_parts_ = {shared.take<float>(0), shape_.part_floats};
      pass_.pool.for_each(heads * head_tasks_, [&](int task, int thread) {
        const int head = task / head_tasks_, own = task % head_tasks_;
        const Block& block = std::ranges::upper_bound(blocks, own, {}, &Block::first_task)[-1];
        Carver scratch = pass_.scratch(thread);
        const int span = own - block.first_task;
        attend(block, head, span, list_queries(block, head, scratch),
               split_part(block, head, span));
      });
    }
    pass_.pool.for_each(heads * count, [&](int task, int thread) {
      finish(blocks[task % count], task / count, pass_.scratch(thread));
    });
    return work_;
  }

 private:
  const StepSequence& sequence_of(int row) const {
    return pass_.step.sequences[rows_[row].sequence];
  }
  int first_key(int row) const {
    return op_.window > 0 ? std::max(rows_[row].position - op_.window + 1, 0) : 0;
  }
  int end_key(int row) const { return lanner::end_key(op_, pass_.step, rows_[row]); }

  std::span<const Block> cut_blocks(Block* blocks) {
    Block* next = blocks;
    for (int first = 0, end = 0; first < std::ssize(rows_); first = end) {
      if (op_.mask && sequence_of(first).rows > op_.mask->width) {
        fail("a sequence has {} rows, but the mask covers {}", sequence_of(first).rows,
             op_.mask->width);
      }
      for (; end < std::ssize(rows_) && end - first < shape_.block_rows &&
             rows_[end].sequence == rows_[first].sequence;
           ++end) {
        work_.operations += 2.0 * op_.heads * (end_key(end) - first_key(end)) *
                            (shape_.layout.key_size + shape_.layout.value_size);
      }
      const Block block = *next++ = {first,       end - first, first_key(first), end_key(end - 1),
                                     head_tasks_, head_parts_};
      head_tasks_ += block.spans();
      head_parts_ += int64_t{block.spans()} * block.rows * shape_.group;
      work_.bytes += 1.0 * (block.end_key - block.first_key) * shape_.kv_heads *
                     (shape_.layout.key_bytes + shape_.layout.value_bytes) / kPageTokens;
    }
    return {blocks, next};
  }

  // Calls visit(query's index in the block, row, query head).
  template <class Visit>
  void for_each_query(const Block& block, int head, Visit visit) const {
    for (int row = block.first_row, query = 0; row < block.first_row + block.rows; ++row) {
      for (int i = 0; i < shape_.group; ++i) visit(query++, row, head * shape_.group + i);
    }
  }

  const Query* list_queries(const Block& block, int head, Carver& scratch) const {
    auto* queries = scratch.take<Query>(shape_.block_queries());
    auto* rounded = scratch.take<std::byte>(shape_.block_queries() * shape_.rounded_bytes());
    const float* slopes = pass_.setup.weights.floats(op_.slopes);
    for_each_query(block, head, [&](int query, int row, int query_head) {
      const float* values = pass_[op_.queries][row] + query_head * shape_.layout.key_size;
      queries[query] = {.values = values,
                        .position = rows_[row].position,
                        .first_key = first_key(row),
                        .end_key = end_key(row),
                        .slope = slopes ? slopes[query_head] : 0,
                        .mask = pass_[op_.mask].from(row, 0).data};
      if (shape_.rounded_bytes() == 0) return;
      const Inputs copy = {rounded + query * shape_.rounded_bytes(), InputType::BF16, 1};
      pass_.kernels.prepare_input(values, shape_.layout.key_size, copy, 0);
      queries[query].values = copy.data;
    });
    return queries;
  }

  FloatRows split_part(const Block& block, int head, int span) const {
    return split_parts_.from(
        head * head_parts_ + block.first_part + int64_t{span} * block.rows * shape_.group, 0);
  }

  // `span` counts from the block's first.
  void attend(const Block& block, int head, int span, const Query* queries, FloatRows parts) const {
    const StepSequence& sequence = sequence_of(block.first_row);
    Span view = {.layout = &shape_.layout,
                 .position = (block.first_span() + span) * kSpanTokens,
                 .scale = op_.scale,
                 .softcap = op_.softcap,
                 .mask_position = sequence.position,
                 .mask_width = sequence.rows};
    const auto page_at = [&](int position) -> HeadPage {
      if (position + kPageTokens <= block.first_key || position >= block.end_key) return {};
      return pass_.setup.cache.page_at(pass_.step, op_.cache, head, rows_[block.first_row].sequence,
                                       position);
    };
    for (int page = 0; page < kSpanPages; ++page) {
      view.pages[page] = page_at(view.position + page * kPageTokens);
      view.next_pages[page] = page_at(view.position + kSpanTokens + page * kPageTokens);
    }
    pass_.kernels.attend_span(view, queries, block.rows * shape_.group, parts);
  }

  void fold(float* sum, const float* part) const {
    if (part[kPartTotal] == 0) return;  // the query sees none of this span
    const float largest = std::max(sum[kPartLargest], part[kPartLargest]);
    const float keep = std::exp(sum[kPartLargest] - largest);
    const float weight = std::exp(part[kPartLargest] - largest);
    sum[kPartLargest] = largest;
    sum[kPartTotal] = sum[kPartTotal] * keep + part[kPartTotal] * weight;
    pass_.kernels.blend(sum + kPartValues, keep, part + kPartValues, weight,
                        shape_.layout.value_stride);
  }

  void finish(const Block& block, int head, Carver scratch) const {
    const int count = block.rows * shape_.group, floats = shape_.part_floats;
    const Query* queries = list_queries(block, head, scratch);
    const FloatRows sums = {scratch.take<float>(int64_t{count} * floats), floats};
    const FloatRows own_parts = {scratch.take<float>(int64_t{count} * floats), floats};
    // A sink is a key with no value.
    const float* sinks = pass_.setup.weights.floats(op_.sinks);
    std::fill_n(sums.data, int64_t{count} * floats, 0.0F);
    for_each_query(block, head, [&](int query, int, int query_head) {
      sums[query][kPartLargest] = sinks ? sinks[query_head] : -INFINITY;
      sums[query][kPartTotal] = 1;
    });
    for (int span = 0; span < block.spans(); ++span) {
      const FloatRows parts = split_parts_.data ? split_part(block, head, span) : own_parts;
      if (!split_parts_.data) attend(block, head, span, queries, parts);
      for (int query = 0; query < count; ++query) fold(sums[query], parts[query]);
    }
    const int width = shape_.layout.value_size;
    for_each_query(block, head, [&](int query, int row, int query_head) {
      pass_.kernels.pointwise({.in = sums.from(query, kPartValues),
                               .out = pass_[op_.out].from(row, query_head * width),
                               .scale = 1 / sums[query][kPartTotal]},
                              1, width);
    });
  }

  const Attend& op_;
  const Pass& pass_;
  Shape shape_;
  std::span<const RowInfo> rows_;
  int head_tasks_ = 0;
  int64_t head_parts_ = 0;
  FloatRows split_parts_;
  Work work_;
};

}  // namespace

Temporaries temporaries(const Attend& op, const Setup& setup) {
  const Shape shape(op, setup);
  return {Carver::bytes<Block>(setup.max_rows(op.out)) +
              Carver::bytes<float>(shape.kv_heads * shape.split_parts * shape.part_floats),
          Carver::bytes<Query>(shape.block_queries()) +
              Carver::bytes<std::byte>(shape.block_queries() * shape.rounded_bytes()) +
              2 * Carver::bytes<float>(int64_t{shape.block_queries()} * shape.part_floats)};
}

Work run(const Attend& op, const Pass& pass) { return Attention(op, pass).run(); }

}  // namespace lanner::cpu
