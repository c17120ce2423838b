#include <algorithm>
#include <cmath>
#include <complex>
#include <numeric>

#include "backends/reference/dot.h"
#include "backends/reference/pass.h"
#include "base/error.h"

namespace lanner::reference {

void run(const Pass& pass, const Rope& op) {
  const Matrix in = pass.matrix(op.in), out = pass.matrix(op.out);
  const std::vector<float> frequencies = pass.program.weights[op.spec.frequencies].floats();
  const auto pairs = static_cast<int>(pass.program.weights[op.spec.frequencies].cols);
  for (int r = 0; r < out.rows; ++r) {
    std::ranges::copy(in[r], out[r].begin());
    for (int i = 0; i < pairs; ++i) {
      const int axis = op.spec.has_axes ? static_cast<int>(frequencies[pairs + i]) : 0;
      const int position = details_of(pass.step, pass.rows_of(op.in)[r]).rope[axis];
      const float angle = static_cast<float>(position) * frequencies[i];
      const float cos = std::cos(angle) * op.spec.factor, sin = std::sin(angle) * op.spec.factor;
      for (int head = 0; head < out.width; head += op.head_size) {
        const float x = in[r][head + i], y = in[r][head + i + pairs];
        out[r][head + i] = x * cos - y * sin;
        out[r][head + i + pairs] = y * cos + x * sin;
      }
    }
  }
}

void run(const Pass& pass, const KvWrite& op) {
  for (const RowInfo& row : pass.rows.all) {
    pass.caches[op.cache].write(pass.step, row.sequence, row.position,
                                pass.matrix(op.keys)[row.row], pass.matrix(op.values)[row.row]);
  }
}

// A block's key is kept at its first position.
void run(const Pass& pass, const ChooseBlocks& op) {
  KvCache& cache = pass.caches[op.cache];
  const std::vector<float> frequencies = pass.program.weights[op.rope.frequencies].floats();
  const size_t pairs = pass.program.weights[op.rope.frequencies].cols, size = op.keys.width;
  for (const RowInfo& row : pass.rows.all) {
    if (const int first = row.position + 1 - op.block_tokens; first % op.block_tokens == 0) {
      const std::span<const float> in = pass.matrix(op.keys)[row.row];
      std::vector<float> key(in.begin(), in.end());
      for (size_t i = 0; i < pairs; ++i) {
        const auto turned = std::complex(in[i], in[i + pairs]) *
                            std::polar(op.rope.factor, static_cast<float>(first) * frequencies[i]);
        key[i] = turned.real(), key[i + pairs] = turned.imag();
      }
      cache.write(pass.step, row.sequence, first, key, {});
    }

    const std::span<float> queries = pass.matrix(op.queries)[row.row];
    const int whole = (row.position + 1) / op.block_tokens;
    std::vector<float> scores(std::max(whole, op.out.width));
    for (int block = 0; block < whole; ++block) {
      const auto key = cache.read(pass.step, row.sequence, block * op.block_tokens);
      for (size_t at = 0; at < queries.size(); at += size) {
        scores[block] += std::max(0.0F, dot(queries.subspan(at, size), key));
      }
    }
    std::vector<int> blocks(scores.size());
    std::iota(blocks.begin(), blocks.end(), 0);
    std::ranges::stable_sort(blocks, std::greater{}, [&](int block) { return scores[block]; });
    blocks.resize(op.out.width);
    std::ranges::sort(blocks);
    std::ranges::copy(blocks, pass.matrix(op.out)[row.row].begin());
  }
}

// One query at a time, so the only scores held are those of one head.
void run(const Pass& pass, const Attend& op) {
  const Cache& shape = pass.program.caches[op.cache];
  const Matrix queries = pass.matrix(op.queries), outs = pass.matrix(op.out);
  const std::vector<float> slopes = pass.row_or(op.slopes, op.heads, 0);
  const std::vector<float> sinks = pass.row_or(op.sinks, op.heads, -INFINITY);

  pass.pool.for_each(queries.rows, [&](int r, int) {
    const RowInfo& row = pass.rows_of(op.queries)[r];
    const StepSequence& sequence = pass.step.sequences[row.sequence];
    const int first = op.window == 0 ? 0 : std::max(0, row.position - op.window + 1);
    const int end = end_key(op, pass.step, row);
    std::vector<std::span<const float>> tokens;
    for (int position = first; position < end; ++position) {
      tokens.push_back(pass.caches[op.cache].read(pass.step, row.sequence, position));
    }
    const std::span<const float> mask = op.mask ? pass.matrix(*op.mask)[r] : std::span<float>{};
    if (op.mask && sequence.rows > op.mask->width) {
      fail("a sequence has {} rows, but the mask covers {}", sequence.rows, op.mask->width);
    }

    const auto is_hidden = [&](int position) {
      if (!op.blocks) return false;
      const int block = position / op.blocks->tokens;
      return block < end / op.blocks->tokens &&
             !std::ranges::binary_search(pass.matrix(op.blocks->list)[r],
                                         static_cast<float>(block));
    };

    std::vector<float> scores(tokens.size());
    for (int head = 0; head < op.heads; ++head) {
      const int kv_head = head / (op.heads / shape.heads);
      const int key_at = kv_head * shape.key_size;
      const int value_at = shape.heads * shape.key_size + kv_head * shape.value_size;
      const auto query = queries[r].subspan(head * shape.key_size, shape.key_size);
      const auto out = outs[r].subspan(head * shape.value_size, shape.value_size);

      float top = sinks[head];
      for (int position = first; position < end; ++position) {
        const std::span<const float> token = tokens[position - first];
        float s = dot(query, token.subspan(key_at, shape.key_size));
        if (op.value_queries) {
          s += dot(pass.matrix(*op.value_queries)[r].subspan(head * out.size(), out.size()),
                   token.subspan(value_at, out.size()));
        }
        s = is_hidden(position) ? -INFINITY : s * op.scale;
        if (op.softcap != 0) s = op.softcap * std::tanh(s / op.softcap);
        s += slopes[head] * static_cast<float>(position - row.position);
        if (op.mask && position >= sequence.position) s += mask[position - sequence.position];
        scores[position - first] = s;
        top = std::max(top, s);
      }

      std::ranges::fill(out, 0.0F);
      if (top == -INFINITY) continue;  // the mask hides every key
      float total = std::exp(sinks[head] - top);
      for (size_t t = 0; t < tokens.size(); ++t) {
        const float mass = std::exp(scores[t] - top);
        total += mass;
        for (int i = 0; i < shape.value_size; ++i) out[i] += mass * tokens[t][value_at + i];
      }
      for (float& x : out) x /= total;
    }
  });
}

}  // namespace lanner::reference
