#include <array>

#include "backends/cpu/products.h"

namespace lanner::cpu {
namespace {

// The forms of the input that the parts need, each once. There is nearly always just one.
struct Forms {
  std::array<Inputs, 3> inputs;
  int count = 0;

  Forms(const Linear& op, const Setup& setup, int rows) {
    for (const Projection& part : op.parts) {
      const InputType type = setup.set.input_type(setup.weights.matrix(part.weight).format());
      if (find(type) == inputs.data() + count) inputs[count++] = {nullptr, type, rows};
    }
  }

  std::span<Inputs> all() { return {inputs.data(), inputs.data() + count}; }
  Inputs* find(InputType type) {
    return std::ranges::find(inputs.data(), inputs.data() + count, type, &Inputs::type);
  }
};

// A final layer norm can leave a few channels 100 times the rest, and rounding those rows to 8
// bits costs 4% in perplexity. So a head with no RMS norm of its own also multiplies what rounding
// lost.
bool keeps_remainders(const Linear& op, const Setup& setup) {
  return op.out == setup.logits && op.parts.size() == 1 && !op.norm && !op.activation &&
         !op.residual && has_integer_codes(setup.weights.matrix(op.parts[0].weight).format());
}

}  // namespace

Temporaries temporaries(const Linear& op, const Setup& setup) {
  int64_t bytes = Carver::bytes<Product>(std::ssize(op.parts));
  Forms forms(op, setup, setup.max_rows(op.out));
  for (const Inputs& form : forms.all()) bytes += input_bytes(form.type, form.rows, op.in.width);
  if (keeps_remainders(op, setup)) bytes *= 2;
  return {bytes + low_rank_bytes(op, setup), product_thread_bytes(op.in.width)};
}

Work run(const Linear& op, const Pass& pass) {
  const Weights& weights = pass.setup.weights;
  const int rows = pass.row_count(op.out), width = op.in.width;
  if (rows == 0) return {};
  Carver shared(pass.shared_memory);
  Forms forms(op, pass.setup, rows);
  for (Inputs& form : forms.all()) {
    form.data = shared.take<std::byte>(input_bytes(form.type, rows, width));
  }
  Inputs remainders{nullptr, InputType::Int8, rows};
  if (keeps_remainders(op, pass.setup)) {
    remainders.data = shared.take<std::byte>(input_bytes(remainders.type, rows, width));
  }
  pass.for_each_row(rows, width, [&](int row, int thread) {
    prepare_row(pass, thread, pass[op.in][row], width, op.norm, forms.all(), row);
    if (remainders.data) {
      prepare_remainder(pass, thread, pass[op.in][row], width, forms.inputs[0], remainders, row);
    }
  });

  const auto biases = row_biases(op, pass, shared);
  const std::span products(shared.take<Product>(std::ssize(op.parts)),
                           op.gated ? 1 : op.parts.size());
  for (int part = 0, column = 0; part < std::ssize(products); ++part) {
    const PackedMatrix& weight = weights.matrix(op.parts[part].weight);
    products[part] = {.weight = &weight,
                      .inputs = *forms.find(pass.setup.set.input_type(weight.format())),
                      .remainders = remainders,
                      .rows = rows,
                      .finish = {.bias = biases[part],
                                 .up = pass[op.up],
                                 .residual = pass[op.residual],
                                 .out = pass[op.out].from(0, column),
                                 .activation = op.activation ? &*op.activation : nullptr}};
    column += weight.rows();
  }
  if (op.gated) {
    products[0].up = &weights.matrix(op.parts[1].weight);
    products[0].finish.up_bias = biases[1];
  }
  return multiply(pass, products);
}

}  // namespace lanner::cpu
