// Buffers have padded rows and a partner takes dense ones, so both ways are copied.

#include "backends/cpu/pass.h"
#include "program/partner.h"

namespace lanner::cpu {
namespace {

int64_t input_width(const Handoff& op) {
  int64_t width = 0;
  for (const Value value : op.in) width += value.width;
  return width;
}

}  // namespace

Temporaries temporaries(const Handoff& op, const Setup& setup) {
  const int64_t rows = setup.max_rows(op.out);
  return {Carver::bytes<float>(rows * input_width(op)) + Carver::bytes<float>(rows * op.out.width)};
}

Work run(const Handoff& op, const Pass& pass) {
  const int rows = pass.row_count(op.out);
  if (rows == 0) return {};
  const int64_t in_width = input_width(op), out_width = op.out.width;
  Carver carver(pass.shared_memory);
  const std::span in(carver.take<float>(rows * in_width), rows * in_width);
  const std::span out(carver.take<float>(rows * out_width), rows * out_width);
  pass.for_each_row(rows, static_cast<int>(in_width), [&](int row, int) {
    float* next = &in[row * in_width];
    for (const Value value : op.in) next = std::copy_n(pass[value][row], value.width, next);
  });
  op.partner->run(pass.step, rows, in, out);
  pass.for_each_row(rows, op.out.width, [&](int row, int) {
    std::copy_n(&out[row * out_width], out_width, pass[op.out][row]);
  });
  return {.bytes = static_cast<double>(in.size_bytes() + out.size_bytes())};
}

}  // namespace lanner::cpu
