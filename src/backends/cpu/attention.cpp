// Attention, cut into blocks: some rows of one sequence, with all the query heads of one KV head.
// A query's result is its spans' parts, folded in order. So it is the same whether one thread walks
// a block's spans, or, when blocks are too few to go round, the threads share them.

#include <cmath>
#include <cstring>

#include "backends/cpu/pass.h"
#include "base/rounded_math.h"

namespace lanner::cpu {
namespace {

constexpr int kMaxSplitRows = 8;

// Copies `count` tokens, a block of them, from one page to another.
void copy_tokens(const HeadLayout& layout, HeadPage from, int from_token, HeadPage to, int to_token,
                 int count) {
  // Bytes [begin, end) are lines, each of which has `bytes` for every token of the page.
  const auto copy_lines = [&](std::byte* HeadPage::* side, int begin, int end, int64_t bytes) {
    const std::byte* source = from.*side + from_token * bytes;
    std::byte* target = to.*side + to_token * bytes;
    const auto copy = [&](auto length) {
      for (int64_t at = begin; at + kPageTokens * bytes <= end; at += kPageTokens * bytes) {
        std::memcpy(target + at, source + at, length);
      }
    };
    // A call for each of a key's short pieces would cost more than attending to it.
    if (count * bytes == 8) return copy(std::integral_constant<size_t, 8>{});
    if (count * bytes == 16) return copy(std::integral_constant<size_t, 16>{});
    copy(count * bytes);
  };
  const int64_t element = element_bytes(layout.form);
  copy_lines(&HeadPage::keys, 0, layout.key_scales_at,
             layout.form == KvForm::Pairs ? 2 * element : element);
  copy_lines(&HeadPage::keys, layout.key_scales_at, layout.key_bytes, 4);
  copy_lines(&HeadPage::values, 0, layout.value_scales_at, layout.value_stride * element);
  copy_lines(&HeadPage::values, layout.value_scales_at, layout.value_bytes,
             int64_t{4} * layout.value_groups);
}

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
  int latent_floats;       // of a padded copy of a query for the values
  int64_t gathered_bytes;  // of a span of chosen blocks
  int64_t split_parts;     // that there is room for, for each KV head

  Shape(const Attend& op, const Setup& setup)
      : layout(setup.cache.layout(op.cache)),
        kv_heads(setup.cache.heads(op.cache)),
        group(op.heads / kv_heads),
        block_rows(std::max(kCosts.block_queries / group, 1)),
        part_floats(kPartValues + layout.value_stride),
        latent_floats(op.value_queries ? layout.value_stride : 0),
        gathered_bytes(op.blocks ? kSpanPages * (layout.key_bytes + layout.value_bytes) : 0) {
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
        const Query* queries = list_queries(block, head, scratch);
        attend(block, head, span, queries, split_part(block, head, span), scratch);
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
  // Such a row is a block of its own, whose keys are counted among those that it chose.
  bool is_sparse(int row) const {
    return op_.blocks && rows_[row].position >= op_.blocks->most_keys();
  }
  int end_key(int row) const {
    if (op_.blocks) return op_.blocks->keys_among(rows_[row].position + 1);
    return lanner::end_key(op_, pass_.step, rows_[row]);
  }

  std::span<const Block> cut_blocks(Block* blocks) {
    Block* next = blocks;
    for (int first = 0, end = 0; first < std::ssize(rows_); first = end) {
      if (op_.mask && sequence_of(first).rows > op_.mask->width) {
        fail("a sequence has {} rows, but the mask covers {}", sequence_of(first).rows,
             op_.mask->width);
      }
      for (; end < std::ssize(rows_) && end - first < shape_.block_rows &&
             rows_[end].sequence == rows_[first].sequence && (end == first || !is_sparse(end));
           ++end) {
        work_.operations +=
            2.0 * op_.heads * (end_key(end) - first_key(end)) *
            (shape_.layout.key_size + shape_.layout.value_size + shape_.latent_floats);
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
    auto* latents = scratch.take<float>(int64_t{shape_.block_queries()} * shape_.latent_floats);
    const float* slopes = pass_.setup.weights.floats(op_.slopes);
    for_each_query(block, head, [&](int query, int row, int query_head) {
      const float* values = pass_[op_.queries][row] + query_head * shape_.layout.key_size;
      queries[query] = {.values = values,
                        .position = rows_[row].position,
                        .first_key = first_key(row),
                        .end_key = end_key(row),
                        .slope = slopes ? slopes[query_head] : 0,
                        .mask = pass_[op_.mask].from(row, 0).data};
      if (op_.value_queries) {
        const int64_t size = shape_.layout.value_size;
        float* padded = latents + int64_t{query} * shape_.latent_floats;
        std::fill(std::copy_n(pass_[op_.value_queries][row] + query_head * size, size, padded),
                  padded + shape_.latent_floats, 0.0F);
        queries[query].for_values = padded;
      }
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

  // Gives `view` pages in `scratch` that have a sparse row's keys side by side.
  void gather(int row, int head, Span& view, Carver scratch) const {
    const HeadLayout& layout = shape_.layout;
    const int tokens = op_.blocks->tokens;
    const int end = std::min(end_key(row) - view.position, kSpanTokens);
    for (int key = 0; key < end; key += tokens) {
      HeadPage& page = view.pages[key / kPageTokens];
      if (!page.keys) {
        page = {scratch.take<std::byte>(layout.key_bytes),
                scratch.take<std::byte>(layout.value_bytes)};
      }
      const int index = (view.position + key) / tokens;
      const int first = tokens * (index < op_.blocks->list.width
                                      ? static_cast<int>(pass_[op_.blocks->list][row][index])
                                      : rows_[row].position / tokens);
      copy_tokens(
          layout,
          pass_.setup.cache.page_at(pass_.step, op_.cache, head, rows_[row].sequence, first),
          first % kPageTokens, page, key % kPageTokens, tokens);
    }
  }

  // `span` counts from the block's first.
  void attend(const Block& block, int head, int span, const Query* queries, FloatRows parts,
              Carver scratch) const {
    const StepSequence& sequence = sequence_of(block.first_row);
    Span view = {.layout = &shape_.layout,
                 .position = (block.first_span() + span) * kSpanTokens,
                 .scale = op_.scale,
                 .softcap = op_.softcap,
                 .mask_position = sequence.position,
                 .mask_width = sequence.rows};
    if (is_sparse(block.first_row)) {
      gather(block.first_row, head, view, scratch);
      return pass_.kernels.attend_span(view, queries, shape_.group, parts);
    }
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
    const float keep = rounded_exp(sum[kPartLargest] - largest);
    const float weight = rounded_exp(part[kPartLargest] - largest);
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
      if (!split_parts_.data) attend(block, head, span, queries, parts, scratch);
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
          Carver::bytes<Query>(shape.block_queries()) + shape.gathered_bytes +
              Carver::bytes<float>(int64_t{shape.block_queries()} * shape.latent_floats) +
              Carver::bytes<std::byte>(shape.block_queries() * shape.rounded_bytes()) +
              2 * Carver::bytes<float>(int64_t{shape.block_queries()} * shape.part_floats)};
}

Work run(const Attend& op, const Pass& pass) { return Attention(op, pass).run(); }

}  // namespace lanner::cpu
