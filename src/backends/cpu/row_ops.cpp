// The ops that treat each row on its own.

#include <numeric>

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
    const int index = table_row(op, pass.step, pass.rows(op.out)[row]);
    const FloatRows out = pass[op.out].from(row, 0);
    pass.setup.weights.look_up(op.table, index, {out.data, out.data + op.out.width});
    if (op.scale != 1)
      pass.kernels.pointwise({.in = out, .out = out, .scale = op.scale}, 1, op.out.width);
  });
}

Work run(const Splice& op, const Pass& pass) {
  return fill_rows(pass, op.out, 2, [&](int row) {
    splice_row(op, pass.step, pass.rows(op.out)[row], pass[op.in][row], pass[op.out][row]);
  });
}

Work run(const Norm& op, const Pass& pass) {
  const Normalizer norm = pass.normalizer(op.spec);
  return fill_rows(pass, op.out, 2, [&](int row) {
    for (int at = 0; at < op.out.width; at += op.group) {
      Normalizer own = norm;
      if (op.own_gains) own.gain += at;
      pass.kernels.normalize(own, pass[op.in][row] + at, op.group, pass[op.out][row] + at);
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
  if (op.b && op.b->width < op.a.width) {
    return fill_rows(pass, op.out, 2, [&](int row) {
      Pointwise scaled = whole.from(row, 0);
      scaled.scale *= *pass[op.b][row];
      pass.kernels.pointwise(scaled, 1, op.out.width);
    });
  }
  (op.kind == Combine::Kind::Add ? whole.residual : whole.up) = pass[op.b];
  return fill_rows(pass, op.out, op.b ? 3 : 2,
                   [&](int row) { pass.kernels.pointwise(whole.from(row, 0), 1, op.out.width); });
}

Work run(const SumGroups& op, const Pass& pass) {
  const int groups = op.in.width / op.group;
  pass.for_each_row(pass.row_count(op.out), op.in.width, [&](int row, int) {
    const FloatRows in{pass[op.in][row], op.group};
    float* out = pass[op.out][row];
    if (op.direction == SumGroups::Direction::Within) {
      for (int i = 0; i < groups; ++i) out[i] = std::accumulate(in[i], in[i + 1], 0.0F);
      return;
    }
    std::copy_n(in.data, op.group, out);
    for (int i = 1; i < groups; ++i) pass.kernels.blend(out, 1, in[i], 1, op.group);
  });
  return {.bytes = 4.0 * pass.row_count(op.out) * op.in.width};
}

Work run(const Repeat& op, const Pass& pass) {
  const int width = op.in.width;
  return fill_rows(pass, op.out, 2, [&](int row) {
    for (int copy = 0; copy < op.copies; ++copy) {
      float gate = 1;
      if (op.gates) {
        pass.kernels.pointwise(
            {.in = pass[op.gates].from(row, copy), .out = {&gate}, .activation = &op.activation}, 1,
            1);
      }
      const FloatRows out = pass[op.out].from(row, int64_t{copy} * width);
      pass.kernels.pointwise({.in = pass[op.in].from(row, 0), .out = out, .scale = gate * op.scale},
                             1, width);
      if (!op.residual) continue;
      pass.kernels.blend(out.data, 1, pass[op.residual][row] + int64_t{copy} * width, 1, width);
    }
  });
}

Work run(const PickRows& op, const Pass& pass) {
  return fill_rows(pass, op.out, 2, [&](int row) {
    for (int i = 0; i < op.count(); ++i) {
      std::copy_n(pass[op.in][pass.rows(op.out)[row].row + i], op.in.width,
                  pass[op.out][row] + i * op.in.width);
    }
  });
}

Work run(const Keep& op, const Pass& pass) {
  return fill_rows(pass, op.in, 2, [&](int row) {
    pass.setup.kept.keep(pass.step, pass.rows(op.in)[row], pass[op.in][row]);
  });
}

Work run(const Recall& op, const Pass& pass) {
  return fill_rows(pass, op.out, 2, [&](int row) {
    const float* before = op.in && row > 0 ? pass[op.in][row - 1] : nullptr;
    pass.setup.kept.recall(op, pass.step, pass.rows(op.out)[row], before, pass[op.out][row]);
  });
}

Work run(const PickColumns& op, const Pass& pass) {
  const std::span<const float> columns(pass.setup.weights.floats(op.columns), op.out.width);
  return fill_rows(pass, op.out, 2,
                   [&](int row) { pick_columns(pass[op.in][row], columns, pass[op.out][row]); });
}

Work run(const Pool& op, const Pass& pass) {
  const int width = op.out.width;
  pass.pool.for_each(pass.row_count(op.out), [&](int row, int) {
    const StepSequence& sequence = pass.step.sequences[pass.rows(op.out)[row].sequence];
    const FloatRows in = pass[op.in].from(sequence.first_row, 0), out = pass[op.out].from(row, 0);
    std::copy_n(in.data, width, out.data);
    for (int i = 1; i < sequence.rows; ++i) pass.kernels.blend(out.data, 1, in[i], 1, width);
    const float share = 1 / static_cast<float>(sequence.rows);
    pass.kernels.pointwise({.in = out, .out = out, .scale = share}, 1, width);
  });
  return {.bytes = 4.0 * pass.row_count(op.in) * width};
}

}  // namespace lanner::cpu
