// The ops that treat each row on its own.

#include "backends/cpu/pass.h"

namespace lanner::cpu {
namespace {

// Calls body(row) for each row of `out`. The op passes over `arrays` as large as that.
template <class Body>
Work fill_rows(const Pass& pass, Value out, int arrays, const Body& body) {
  pass.for_each_row(pass.row_count(out), out.width, [&](int row, int) { body(row); });
  return {.bytes = 4.0 * arrays * pass.row_count(out) * out.width};
}

}  // namespace

Work run(const Embed& op, const Pass& pass) {
  return fill_rows(pass, op.out, 1, [&](int row) {
    const RowInfo& info = pass.rows(op.out)[row];
    const FloatRows out = pass[op.out].from(row, 0);
    pass.setup.weights.look_up(op.table, op.by == Embed::By::Token ? info.token : info.position,
                               {out.data, out.data + op.out.width});
    if (op.scale != 1)
      pass.kernels.pointwise({.in = out, .out = out, .scale = op.scale}, 1, op.out.width);
  });
}

Work run(const Norm& op, const Pass& pass) {
  const Normalizer norm = pass.normalizer(op.spec);
  return fill_rows(pass, op.out, 2, [&](int row) {
    for (int at = 0; at < op.out.width; at += op.group) {
      pass.kernels.normalize(norm, pass[op.in][row] + at, op.group, pass[op.out][row] + at);
    }
  });
}

Work run(const NormResidual& op, const Pass& pass) {
  const Normalizer norm = pass.normalizer(op.spec);
  return fill_rows(pass, op.out, 3, [&](int row) {
    const FloatRows out = pass[op.out].from(row, 0), residual = pass[op.residual].from(row, 0);
    pass.kernels.normalize(norm, pass[op.in][row], op.out.width, out.data);
    pass.kernels.pointwise({.in = out, .residual = residual, .out = out, .scale = op.scale}, 1,
                           op.out.width);
  });
}

Work run(const Activate& op, const Pass& pass) {
  const Pointwise whole = {
      .in = pass[op.in], .up = pass[op.up], .out = pass[op.out], .activation = &op.activation};
  return fill_rows(pass, op.out, op.up ? 3 : 2,
                   [&](int row) { pass.kernels.pointwise(whole.from(row, 0), 1, op.out.width); });
}

Work run(const Combine& op, const Pass& pass) {
  Pointwise whole = {.in = pass[op.a], .out = pass[op.out], .scale = op.scale};
  (op.kind == Combine::Kind::Add ? whole.residual : whole.up) = pass[op.b];
  return fill_rows(pass, op.out, op.b ? 3 : 2,
                   [&](int row) { pass.kernels.pointwise(whole.from(row, 0), 1, op.out.width); });
}

Work run(const PickRows& op, const Pass& pass) {
  return fill_rows(pass, op.out, 2, [&](int row) {
    std::copy_n(pass[op.in][pass.rows(op.out)[row].row], op.out.width, pass[op.out][row]);
  });
}

}  // namespace lanner::cpu
