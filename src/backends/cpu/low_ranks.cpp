// What adapters add to a Linear. It becomes part of each row's bias, so every fusion stays.

#include "backends/cpu/products.h"

namespace lanner::cpu {
namespace {

// A task has so many ranks of a row, or so many of its outputs.
constexpr int kTaskRanks = 8, kTaskOutputs = 1024;

int most_rank(const Projection& part, const Weights& weights) {
  int rank = 0;
  for (const LowRank& low_rank : part.low_ranks) rank = std::max(rank, weights.rows(low_rank.down));
  return rank;
}

int row_floats(int width) { return round_up(width, kMaxLanes); }

// Calls body(part, first, row, thread) for each row and each `step` of a part's `counts`. Rows that
// want the same weights come one after another.
template <class Body>
void for_each_piece(const Pass& pass, int rows, std::span<const int> counts, int step,
                    int task_floats, const Body& body) {
  int pieces = 0;
  for (const int count : counts) pieces += ceil_div(count, step);
  pass.for_each_row(pieces * rows, task_floats, [&](int task, int thread) {
    int part = 0, first = task / rows * step;
    for (; first >= counts[part]; ++part) first -= round_up(counts[part], step);
    body(part, first, task % rows, thread);
  });
}

}  // namespace

int64_t low_rank_bytes(const Linear& op, const Setup& setup) {
  int64_t floats = 0;
  for (const Projection& part : op.parts) {
    if (part.low_ranks.empty()) continue;
    floats +=
        row_floats(most_rank(part, setup.weights)) + row_floats(setup.weights.rows(part.weight));
  }
  return Carver::bytes<float>(floats * setup.max_rows(op.out));
}

std::array<FloatRows, kMaxLinearParts> row_biases(const Linear& op, const Pass& pass,
                                                  Carver& shared) {
  const Weights& weights = pass.setup.weights;
  const int rows = pass.row_count(op.out), width = op.in.width;
  const auto take = [&](int count) {
    return FloatRows{shared.take<float>(int64_t{rows} * row_floats(count)), row_floats(count)};
  };
  std::array<FloatRows, kMaxLinearParts> biases{}, ranks{};
  std::array<int, kMaxLinearParts> rank_counts{}, output_counts{};
  const bool is_adapted = op.has_adapters() && pass.step.has_adapters();
  for (size_t i = 0; i < op.parts.size(); ++i) {
    const Projection& part = op.parts[i];
    biases[i] = {weights.floats(part.bias)};
    if (!is_adapted || part.low_ranks.empty()) continue;
    ranks[i] = take(rank_counts[i] = most_rank(part, weights));
    biases[i] = take(output_counts[i] = weights.rows(part.weight));
  }
  if (!is_adapted) return biases;

  const auto low_rank_of = [&](int part, int row) {
    return op.parts[part].low_rank_of(pass.step.sequences[pass.rows(op.out)[row].sequence].adapter);
  };
  const auto take_down = [&](int part, int first, int row, int thread) {
    const LowRank* low_rank = low_rank_of(part, row);
    const int count = low_rank ? std::min(kTaskRanks, weights.rows(low_rank->down) - first) : 0;
    if (count <= 0) return;
    const float* in = pass[op.in][row];
    if (op.norm) {
      float* normalized = pass.scratch(thread).take<float>(width);
      pass.kernels.normalize(pass.normalizer(*op.norm), in, width, normalized);
      in = normalized;
    }
    const FloatRows down{weights.floats(low_rank->down), width};
    pass.kernels.dot_rows(in, down.from(first, 0), count, width, ranks[part][row] + first);
  };
  const auto take_up = [&](int part, int first, int row, int) {
    const int count = std::min(kTaskOutputs, output_counts[part] - first);
    float* out = biases[part][row] + first;
    if (const float* bias = weights.floats(op.parts[part].bias)) {
      std::copy_n(bias + first, count, out);
    } else {
      std::fill_n(out, count, -0.0F);  // which changes no sum's bits
    }
    const LowRank* low_rank = low_rank_of(part, row);
    if (!low_rank) return;
    const FloatRows up{weights.floats(low_rank->up), output_counts[part]};
    pass.kernels.add_rows(ranks[part][row], up.from(0, first), weights.rows(low_rank->up), count,
                          out);
  };
  for_each_piece(pass, rows, rank_counts, kTaskRanks, kTaskRanks * width, take_down);
  for_each_piece(pass, rows, output_counts, kTaskOutputs, kTaskRanks * kTaskOutputs, take_up);
  return biases;
}

}  // namespace lanner::cpu
