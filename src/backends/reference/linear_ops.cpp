#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/reference/dot.h"
#include "backends/reference/pass.h"
#include "base/sizes.h"

namespace lanner::reference {
namespace {

// Weight rows that are decoded at once, and stay in the cache while every input row passes.
constexpr int kTileRows = 8;

// out = in x weight^T + bias, with the `index`-th matrix of a stack.
void project(const Pass& pass, const Projection& projection, int index, Matrix in, Matrix out) {
  if (in.rows == 0) return;
  const std::vector<float> bias = pass.row_or(projection.bias, out.width, 0, index);
  pass.pool.for_each(ceil_div(out.width, kTileRows), [&](int tile, int) {
    const int first = tile * kTileRows, count = std::min(kTileRows, out.width - first);
    thread_local std::vector<float> decoded;
    decoded.resize(int64_t{count} * in.width);
    pass.read_rows(projection.weight, int64_t{index} * out.width + first, decoded);
    const Matrix weights{decoded.data(), count, in.width, in.width};
    for (int r = 0; r < in.rows; ++r) {
      for (int i = 0; i < count; ++i) out[r][first + i] = dot(in[r], weights[i]) + bias[first + i];
    }
  });
}

struct OwnedMatrix {
  OwnedMatrix(int rows, int width)
      : floats(int64_t{rows} * width), view{floats.data(), rows, width, width} {}
  OwnedMatrix(const OwnedMatrix&) = delete;

  std::vector<float> floats;
  Matrix view;
};

// The indices of `ranks`, best first and the lower on a tie. A NaN counts as -infinity.
std::vector<int> best_first(std::span<const float> ranks) {
  std::vector<int> order(ranks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{},
                           [&](int i) { return std::isnan(ranks[i]) ? -INFINITY : ranks[i]; });
  return order;
}

void drop_worst_groups(const Ranking& ranking, std::span<float> ranks) {
  const size_t size = ranks.size() / ranking.groups;
  std::vector<float> sums(ranking.groups);
  for (int group = 0; group < ranking.groups; ++group) {
    const auto own = ranks.subspan(group * size, size);
    const std::vector<int> order = best_first(own);
    for (int i = 0; i < ranking.leaders; ++i) sums[group] += own[order[i]];
  }
  const std::vector<int> order = best_first(sums);
  for (int i = ranking.kept_groups; i < ranking.groups; ++i) {
    std::ranges::fill(ranks.subspan(order[i] * size, size), -INFINITY);
  }
}

}  // namespace

void run(const Pass& pass, const Linear& op) {
  const Matrix in = pass.matrix(op.in), out = pass.matrix(op.out);
  project(pass, op.parts[0], 0, in, out);
  for (const LowRank& low_rank : op.parts[0].low_ranks) {
    std::vector<float> downs = pass.program.weights[low_rank.down].floats();
    std::vector<float> ups = pass.program.weights[low_rank.up].floats();
    const auto ranks = static_cast<int>(pass.program.weights[low_rank.down].rows);
    const Matrix down{downs.data(), ranks, in.width, in.width};
    const Matrix up{ups.data(), ranks, out.width, out.width};
    for (int r = 0; r < in.rows; ++r) {
      const int adapter = pass.step.sequences[pass.rows_of(op.out)[r].sequence].adapter;
      for (int rank = 0; rank < ranks && adapter == low_rank.adapter; ++rank) {
        const float weight = dot(in[r], down[rank]);
        for (int i = 0; i < out.width; ++i) out[r][i] += weight * up[rank][i];
      }
    }
  }
}

void run(const Pass& pass, const HeadLinear& op) {
  const int inputs = op.in.width / op.heads, outputs = op.out.width / op.heads;
  for (int head = 0; head < op.heads; ++head) {
    project(pass, {op.weights}, head, pass.matrix(op.in.columns(head * inputs, inputs)),
            pass.matrix(op.out.columns(head * outputs, outputs)));
  }
}

// A row of routes is the experts' indices among those held, best first, and then their weights. An
// expert that is not held has the index -1.
void run(const Pass& pass, const Route& op) {
  const Matrix in = pass.matrix(op.logits), out = pass.matrix(op.out);
  const std::vector<float> scales = pass.row_or(op.expert_scales, in.width, 1);

  for (int r = 0; r < in.rows; ++r) {
    const std::span<const float> logits = in[r];
    std::vector<float> ranks = pass.row_or(op.ranking.biases, in.width, 0);
    for (int e = 0; e < in.width; ++e) ranks[e] += logits[e];
    drop_worst_groups(op.ranking, ranks);
    const std::vector<int> ranked = best_first(ranks);
    const auto mass = [&](int rank) {
      const float logit = logits[ranked[rank]];
      return op.ranking.softmax ? std::exp(logit - logits[ranked[0]]) : logit;
    };
    float total = 1e-20F;
    for (int rank = 0; rank < (op.renormalize ? op.count : in.width); ++rank) total += mass(rank);
    if (!op.renormalize && !op.ranking.softmax) total = 1;
    for (int rank = 0; rank < op.count; ++rank) {
      const int index = ranked[rank] - op.first_held;
      const bool held = index >= 0 && (op.held == 0 || index < op.held);
      out[r][rank] = static_cast<float>(held ? index : -1);
      out[r][op.count + rank] = mass(rank) / total * scales[ranked[rank]];
    }
  }
}

void run(const Pass& pass, const Experts& op) {
  const Matrix in = pass.matrix(op.in), routes = pass.matrix(op.routes), out = pass.matrix(op.out);
  const int count = routes.width / 2;
  const auto hidden = static_cast<int>(pass.program.weights[op.gate.weight].rows / op.experts);

  // Each expert takes all its rows at once, so that its weights are decoded once. Choice c is row
  // c / count's expert of rank c % count.
  std::vector<std::vector<int>> choices(op.experts);
  for (int c = 0; c < in.rows * count; ++c) {
    const auto expert = static_cast<int>(routes[c / count][c % count]);
    if (expert >= 0) choices[expert].push_back(c);
  }
  const OwnedMatrix answers(in.rows * count, out.width);
  for (int e = 0; e < op.experts; ++e) {
    const auto rows = static_cast<int>(choices[e].size());
    OwnedMatrix x(rows, in.width), gate(rows, hidden), up(rows, hidden), y(rows, out.width);
    for (int r = 0; r < rows; ++r) std::ranges::copy(in[choices[e][r] / count], x.view[r].begin());
    project(pass, op.gate, e, x.view, gate.view);
    if (op.up) project(pass, *op.up, e, x.view, up.view);
    for (size_t i = 0; i < gate.floats.size(); ++i) {
      gate.floats[i] = activate(op.activation, gate.floats[i], op.up ? up.floats[i] : 1);
    }
    project(pass, op.down, e, gate.view, y.view);
    for (int r = 0; r < rows; ++r)
      std::ranges::copy(y.view[r], answers.view[choices[e][r]].begin());
  }

  for (int r = 0; r < out.rows; ++r) {
    std::ranges::fill(out[r], 0.0F);
    for (int rank = 0; rank < count; ++rank) {
      if (routes[r][rank] < 0) continue;
      const float weight = routes[r][count + rank];
      for (int i = 0; i < out.width; ++i) out[r][i] += weight * answers.view[r * count + rank][i];
    }
  }
}

}  // namespace lanner::reference
