// Routing, and expert MLPs grouped so that each expert's weights are read once a step. A row of
// routes is its experts' indices among those held, as floats, and then their weights.

#include <cmath>

#include "backends/cpu/products.h"

namespace lanner::cpu {
namespace {

constexpr int kAbsent = -1;  // the index, and the place, of an expert that another rank holds

// NaN ranks with -infinity, so that the order is total and a valid expert is always chosen.
float rank_of(float logit) { return std::isnan(logit) ? -INFINITY : logit; }

void route_row(const Route& op, const float* logits, const float* scales, float* out) {
  const int experts = op.logits.width;
  const auto before = [&](int a, int b) {
    const float first = rank_of(logits[a]), second = rank_of(logits[b]);
    return first > second || (first == second && a < b);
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
  const auto mass = [&](int expert) { return std::exp(logits[expert] - logits[chosen(0)]); };
  float total = 0;
  for (int i = 0; i < (op.renormalize ? op.count : experts); ++i) {
    total += mass(op.renormalize ? chosen(i) : i);
  }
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

Work run(const Route& op, const Pass& pass) {
  const int rows = pass.row_count(op.out);
  pass.for_each_row(rows, op.logits.width * op.count, [&](int row, int) {
    route_row(op, pass[op.logits][row], pass.setup.weights.floats(op.expert_scales),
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
                            .activation = up ? &op.activation : nullptr}};
    }
    return next == products ? Work{} : multiply(pass, {products, next});
  };

  pass.for_each_row(shape.pairs, op.in.width, [&](int pair, int thread) {
    if (places[pair] == kAbsent) return;
    prepare_row(pass, thread, pass[op.in][pair / shape.count], op.in.width, op.norm, {&inputs, 1},
                places[pair]);
  });
  const Work widening = project(op.gate, &op.up);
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
