// Routing, and expert MLPs grouped so that each expert's weights are read once a step. A row of
// routes is its experts' indices among those held, as floats, and then their weights.

#include <cmath>

#include "backends/cpu/products.h"
#include "base/rounded_math.h"

namespace lanner::cpu {
namespace {

constexpr int kAbsent = -1;  // the index, and the place, of an expert that another rank holds

// NaN ranks with -infinity, so that the order is total and a valid expert is always chosen.
float rank_of(float logit) { return std::isnan(logit) ? -INFINITY : logit; }

// `sums` has room for each group.
void drop_worst_groups(const Ranking& ranking, std::span<float> ranks, float* sums) {
  const size_t size = ranks.size() / ranking.groups;
  for (int group = 0; group < ranking.groups; ++group) {
    float best = -INFINITY, second = -INFINITY;
    for (const float rank : ranks.subspan(group * size, size)) {
      second = std::max(second, std::min(best, rank));
      best = std::max(best, rank);
    }
    sums[group] = rank_of(ranking.leaders == 1 ? best : best + second);
  }
  for (int group = 0; group < ranking.groups; ++group) {
    int ahead = 0;
    for (int other = 0; other < ranking.groups; ++other) {
      ahead += sums[other] > sums[group] || (sums[other] == sums[group] && other < group);
    }
    if (ahead >= ranking.kept_groups)
      std::ranges::fill(ranks.subspan(group * size, size), -INFINITY);
  }
}

void route_row(const Route& op, const Weights& weights, const float* logits, float* ranks,
               float* out) {
  const int experts = op.logits.width;
  const float *scales = weights.floats(op.expert_scales),
              *biases = weights.floats(op.ranking.biases);
  for (int i = 0; i < experts; ++i) ranks[i] = rank_of(logits[i] + (biases ? biases[i] : 0));
  if (op.ranking.kept_groups < op.ranking.groups) {
    drop_worst_groups(op.ranking, {ranks, ranks + experts}, ranks + experts);
  }
  const auto before = [&](int a, int b) {
    return ranks[a] > ranks[b] || (ranks[a] == ranks[b] && a < b);
  };
  for (int rank = 0, last = -1; rank < op.count; ++rank) {
    int best = -1;
    for (int expert = 0; expert < experts; ++expert) {
      if ((best < 0 || before(expert, best)) && (last < 0 || before(last, expert))) best = expert;
    }
    out[rank] = static_cast<float>(best);
    last = best;
  }
  const auto chosen = [&](int rank) { return static_cast<int>(out[rank]); };
  const auto mass = [&](int expert) {
    return op.ranking.softmax ? rounded_exp(logits[expert] - logits[chosen(0)]) : logits[expert];
  };
  float total = 1e-20F;
  for (int i = 0; i < (op.renormalize ? op.count : experts); ++i) {
    total += mass(op.renormalize ? chosen(i) : i);
  }
  if (!op.renormalize && !op.ranking.softmax) total = 1;
  for (int rank = 0; rank < op.count; ++rank) {
    out[op.count + rank] = mass(chosen(rank)) / total * (scales ? scales[chosen(rank)] : 1);
  }
  for (int rank = 0; op.held != 0 && rank < op.count; ++rank) {
    const int index = chosen(rank) - op.first_held;
    out[rank] = static_cast<float>(index >= 0 && index < op.held ? index : kAbsent);
  }
}

// A pair is a row and one of its experts.
struct Shape {
  int count, pairs;
  int hidden, stride;  // `stride` fits a pair's hidden row, and later its output
  InputType gate_input, down_input;

  Shape(const Experts& op, const Setup& setup, int rows)
      : count(op.routes.width / 2),
        pairs(rows * count),
        hidden(setup.weights.matrix(op.gate.weight).rows()),
        stride(round_up(std::max(hidden, op.out.width), kMaxLanes)),
        gate_input(setup.set.input_type(setup.weights.matrix(op.gate.weight).format())),
        down_input(setup.set.input_type(setup.weights.matrix(op.down.weight).format())) {}

  int64_t inputs_bytes(const Experts& op) const {
    return std::max(input_bytes(gate_input, pairs, op.in.width),
                    input_bytes(down_input, pairs, hidden));
  }
};

// Gives each pair its place among the pairs sorted by expert. Each expert's places end at `ends`.
void sort_pairs(const Shape& shape, FloatRows routes, std::span<int> ends, int* places) {
  const auto expert_of = [&](int pair) {
    return static_cast<int>(routes[pair / shape.count][pair % shape.count]);
  };
  std::ranges::fill(ends, 0);
  for (int pair = 0; pair < shape.pairs; ++pair) {
    if (expert_of(pair) != kAbsent) ++ends[expert_of(pair)];
  }
  int start = 0;
  for (int& end : ends) start += std::exchange(end, start);
  for (int pair = 0; pair < shape.pairs; ++pair) {
    places[pair] = expert_of(pair) == kAbsent ? kAbsent : ends[expert_of(pair)]++;
  }
}

}  // namespace

Temporaries temporaries(const Route& op, const Setup&) {
  return {.thread_bytes = Carver::bytes<float>(op.logits.width + op.ranking.groups)};
}

Work run(const Route& op, const Pass& pass) {
  const int rows = pass.row_count(op.out);
  pass.for_each_row(rows, op.logits.width * op.count, [&](int row, int thread) {
    route_row(op, pass.setup.weights, pass[op.logits][row], pass.scratch(thread).take<float>(0),
              pass[op.out][row]);
  });
  return {.bytes = 4.0 * rows * op.logits.width};
}

Temporaries temporaries(const Experts& op, const Setup& setup) {
  const Shape shape(op, setup, setup.max_rows(op.out));
  return {Carver::bytes<int>(op.experts) + Carver::bytes<int>(shape.pairs) +
              Carver::bytes<Product>(op.experts) + shape.inputs_bytes(op) +
              Carver::bytes<float>(int64_t{shape.pairs} * shape.stride),
          product_thread_bytes(op.in.width)};
}

Work run(const Experts& op, const Pass& pass) {
  const Weights& weights = pass.setup.weights;
  const int rows = pass.row_count(op.out);
  if (rows == 0) return {};
  const Shape shape(op, pass.setup, rows);
  Carver shared(pass.shared_memory);
  const std::span ends(shared.take<int>(op.experts), op.experts);
  int* places = shared.take<int>(shape.pairs);
  auto* products = shared.take<Product>(op.experts);
  Inputs inputs = {shared.take<std::byte>(shape.inputs_bytes(op)), shape.gate_input, shape.pairs};
  const FloatRows results = {shared.take<float>(int64_t{shape.pairs} * shape.stride), shape.stride};
  sort_pairs(shape, pass[op.routes], ends, places);

  const auto project = [&](const Projection& first, const Projection* up) {
    const PackedMatrix& weight = weights.matrix(first.weight);
    const auto bias = [&](const Projection& part, int expert) {
      return FloatRows{weights.floats(part.bias)}.from(0, int64_t{expert} * weight.rows());
    };
    Product* next = products;
    for (int expert = 0, begin = 0; expert < op.experts; begin = ends[expert++]) {
      if (begin == ends[expert]) continue;
      *next++ = {.weight = &weight,
                 .up = up ? &weights.matrix(up->weight) : nullptr,
                 .expert = expert,
                 .inputs = inputs,
                 .first_row = begin,
                 .rows = ends[expert] - begin,
                 .finish = {.bias = bias(first, expert),
                            .up_bias = up ? bias(*up, expert) : FloatRows{},
                            .out = results.from(begin, 0),
                            .activation = &first == &op.gate ? &op.activation : nullptr}};
    }
    return next == products ? Work{} : multiply(pass, {products, next});
  };

  pass.for_each_row(shape.pairs, op.in.width, [&](int pair, int thread) {
    if (places[pair] == kAbsent) return;
    prepare_row(pass, thread, pass[op.in][pair / shape.count], op.in.width, op.norm, {&inputs, 1},
                places[pair]);
  });
  const Work widening = project(op.gate, op.up ? &*op.up : nullptr);
  inputs.type = shape.down_input;
  pass.for_each_row(ends.back(), shape.hidden, [&](int place, int) {
    pass.kernels.prepare_input(results[place], shape.hidden, inputs, place);
  });
  const Work narrowing = project(op.down, nullptr);

  pass.for_each_row(rows, op.out.width, [&](int row, int) {
    float* out = pass[op.out][row];
    std::fill_n(out, op.out.width, 0.0F);
    for (int rank = 0; rank < shape.count; ++rank) {
      const int place = places[row * shape.count + rank];
      if (place == kAbsent) continue;
      pass.kernels.blend(out, 1, results[place], pass[op.routes][row][shape.count + rank],
                         op.out.width);
    }
    if (op.residual) pass.kernels.blend(out, 1, pass[op.residual][row], 1, op.out.width);
  });
  return {widening.bytes + narrowing.bytes, widening.operations + narrowing.operations};
}

}  // namespace lanner::cpu
