// Chooses each row's blocks of keys. A page holds its blocks' keys as floats, one after another.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "backends/cpu/pass.h"
#include "base/rounded_math.h"

namespace lanner::cpu {
namespace {

// Rows are scored a slab at a time, and a task takes some pages of one row.
constexpr int kSlabRows = 32, kTaskPages = 32;

class BlockChooser {
 public:
  BlockChooser(const ChooseBlocks& op, const Pass& pass)
      : op_(op), pass_(pass), rows_(pass.rows(op.out)), size_(op.keys.width) {}

  static int64_t score_stride(const ChooseBlocks& op, const Setup& setup) {
    return round_up(setup.limits.context, kPageTokens) / op.block_tokens;
  }

  Work run() const {
    const auto count = static_cast<int>(rows_.size());
    pass_.for_each_row(count, size_, [&](int row, int) { store(row); });
    const FloatRows scores{Carver(pass_.shared_memory).take<float>(0),
                           score_stride(op_, pass_.setup)};
    double scored = 0;
    for (int first = 0; first < count; first += kSlabRows) {
      const int rows = std::min(kSlabRows, count - first);
      int most = 0;
      for (int row = first; row < first + rows; ++row) {
        most = std::max(most, candidates(row));
        scored += candidates(row);
      }
      const int pieces = ceil_div(most * op_.block_tokens, kTaskPages * kPageTokens);
      pass_.pool.for_each(pieces * rows, [&](int task, int) {
        score(first + task % rows, task / rows * kTaskPages, scores[task % rows]);
      });
      pass_.for_each_row(rows, most + op_.out.width, [&](int row, int thread) {
        choose(first + row, scores[row], pass_.scratch(thread).take<float>(0));
      });
    }
    return {4 * scored * size_, 2 * scored * op_.queries.width};
  }

 private:
  // None if the row takes all that it has.
  int candidates(int row) const {
    const int blocks = (rows_[row].position + 1) / op_.block_tokens;
    return blocks > op_.out.width ? blocks : 0;
  }

  float* key_at(int row, int position) const {
    const HeadPage page =
        pass_.setup.cache.page_at(pass_.step, op_.cache, 0, rows_[row].sequence, position);
    return reinterpret_cast<float*>(page.keys) +
           int64_t{position % kPageTokens / op_.block_tokens} * size_;
  }

  void store(int row) const {
    const int first = rows_[row].position + 1 - op_.block_tokens;
    if (first % op_.block_tokens != 0) return;
    const float* frequencies = pass_.setup.weights.floats(op_.rope.frequencies);
    const int pairs = pass_.setup.weights.columns(op_.rope.frequencies);
    float turns[kMaxHeadSize];
    for (int i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(first) * frequencies[i];
      turns[i] = rounded_cos(angle) * op_.rope.factor;
      turns[pairs + i] = rounded_sin(angle) * op_.rope.factor;
    }
    float* key = key_at(row, first);
    std::copy_n(pass_[op_.keys][row], size_, key);
    pass_.kernels.rotate(turns, pairs, key);
  }

  void score(int row, int first_page, float* scores) const {
    const int in_page = kPageTokens / op_.block_tokens;
    const int end = std::min(candidates(row), (first_page + kTaskPages) * in_page);
    for (int block = first_page * in_page; block < end; block += in_page) {
      pass_.kernels.score_blocks({pass_[op_.queries][row], size_}, op_.queries.width / size_,
                                 {key_at(row, block * op_.block_tokens), size_},
                                 std::min(in_page, end - block), scores + block);
    }
  }

  void choose(int row, const float* scores, float* sorted) const {
    const int blocks = candidates(row), wanted = op_.out.width;
    float* out = pass_[op_.out][row];
    if (blocks == 0) return std::iota(out, out + wanted, 0.0F);
    std::copy_n(scores, blocks, sorted);
    std::nth_element(sorted, sorted + wanted - 1, sorted + blocks, std::greater{});
    const float least = sorted[wanted - 1];
    auto ties = std::count(sorted, sorted + wanted, least);
    for (int block = 0; block < blocks; ++block) {
      if (scores[block] > least || (scores[block] == least && ties-- > 0)) {
        *out++ = static_cast<float>(block);
      }
    }
  }

  const ChooseBlocks& op_;
  const Pass& pass_;
  std::span<const RowInfo> rows_;
  int size_;
};

}  // namespace

Temporaries temporaries(const ChooseBlocks& op, const Setup& setup) {
  const int64_t row_bytes = Carver::bytes<float>(BlockChooser::score_stride(op, setup));
  return {std::min(kSlabRows, setup.limits.rows) * row_bytes, row_bytes};
}

Work run(const ChooseBlocks& op, const Pass& pass) { return BlockChooser(op, pass).run(); }

}  // namespace lanner::cpu
