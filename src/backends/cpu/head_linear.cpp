// A matrix for each head. The stack is packed as experts are, and each head's rows are its inputs.
#include "backends/cpu/products.h"

namespace lanner::cpu {
namespace {

InputType input_type(const HeadLinear& op, const Setup& setup) {
  return setup.set.input_type(setup.weights.matrix(op.weights).format());
}

}  // namespace

Temporaries temporaries(const HeadLinear& op, const Setup& setup) {
  const int size = op.in.width / op.heads;
  return {Carver::bytes<Product>(op.heads) +
              op.heads * input_bytes(input_type(op, setup), setup.max_rows(op.out), size),
          product_thread_bytes(size)};
}

Work run(const HeadLinear& op, const Pass& pass) {
  const int rows = pass.row_count(op.out), size = op.in.width / op.heads;
  if (rows == 0) return {};
  const PackedMatrix& weight = pass.setup.weights.matrix(op.weights);
  const InputType type = input_type(op, pass.setup);
  Carver shared(pass.shared_memory);
  const std::span products(shared.take<Product>(op.heads), op.heads);
  for (int head = 0; head < op.heads; ++head) {
    products[head] = {.weight = &weight,
                      .expert = head,
                      .inputs = {shared.take<std::byte>(input_bytes(type, rows, size)), type, rows},
                      .rows = rows,
                      .finish = {.out = pass[op.out].from(0, int64_t{head} * weight.rows())}};
  }
  pass.for_each_row(rows, op.in.width, [&](int row, int) {
    for (int head = 0; head < op.heads; ++head) {
      pass.kernels.prepare_input(pass[op.in][row] + int64_t{head} * size, size,
                                 products[head].inputs, row);
    }
  });
  return multiply(pass, products);
}

}  // namespace lanner::cpu
