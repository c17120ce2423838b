#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "backends/reference/dot.h"
#include "backends/reference/pass.h"
#include "base/error.h"

namespace lanner::reference {

float activate(const Activation& activation, float x, float up) {
  const float limit = activation.limit;
  switch (activation.kind) {
    case Activation::Kind::Silu: return x / (1 + std::exp(-x)) * up;
    case Activation::Kind::Sigmoid: return up / (1 + std::exp(-x));
    case Activation::Kind::ReluSquared: return std::max(x, 0.0F) * x * up;
    case Activation::Kind::SigmoidOfRoot:
      return up / (1 + std::exp(-std::copysign(std::sqrt(std::abs(x)), x)));
    case Activation::Kind::GeluTanh: {
      const float inner = std::sqrt(2 / std::numbers::pi_v<float>) * (x + 0.044715F * x * x * x);
      return 0.5F * x * (1 + std::tanh(inner)) * up;
    }
    case Activation::Kind::GeluErf:
      return 0.5F * x * (1 + std::erf(x / std::numbers::sqrt2_v<float>)) * up;
    case Activation::Kind::Softcap: return limit * std::tanh(x / limit) * up;
    case Activation::Kind::Clamp: return std::min(std::max(x, activation.alpha), limit) * up;
    case Activation::Kind::ClampedSwiglu: {
      const float gate = std::min(x, limit);
      const float clamped_up = std::max(-limit, std::min(up, limit));
      return gate / (1 + std::exp(-activation.alpha * gate)) * (clamped_up + 1);
    }
  }
  __builtin_unreachable();
}

void run(const Pass& pass, const Embed& op) {
  const Weight& table = pass.program.weights[op.table];
  const Matrix out = pass.matrix(op.out);
  for (int r = 0; r < out.rows; ++r) {
    const int index = table_row(op, pass.step, pass.rows_of(op.out)[r]);
    if (index < 0 || index >= table.rows) fail("{} has no row {}", table.name, index);
    pass.read_rows(op.table, index, out[r]);
    for (float& x : out[r]) x *= op.scale;
  }
}

void run(const Pass& pass, const Splice& op) {
  const Matrix in = pass.matrix(op.in), out = pass.matrix(op.out);
  for (int r = 0; r < out.rows; ++r) {
    splice_row(op, pass.step, pass.rows_of(op.out)[r], in[r].data(), out[r].data());
  }
}

void run(const Pass& pass, const Norm& op) {
  const Matrix in = pass.matrix(op.in), out = pass.matrix(op.out);
  const std::vector<float> gain = pass.row_or(op.spec.gain, op.own_gains ? in.width : op.group, 1);
  const std::vector<float> bias = pass.row_or(op.spec.bias, op.group, 0);
  const auto count = static_cast<float>(op.group);
  for (int r = 0; r < out.rows; ++r) {
    std::ranges::copy(in[r], out[r].begin());
    for (int first = 0; first < out.width; first += op.group) {
      const std::span<float> x = out[r].subspan(first, op.group);
      if (op.spec.kind == NormSpec::Kind::Layer) {
        const float mean = std::accumulate(x.begin(), x.end(), 0.0F) / count;
        for (float& value : x) value -= mean;
      }
      const float factor = 1 / std::sqrt(dot(x, x) / count + op.spec.epsilon);
      for (int i = 0; i < op.group; ++i)
        x[i] = x[i] * factor * gain[(first + i) % gain.size()] + bias[i];
    }
  }
}

void run(const Pass& pass, const Activate& op) {
  const Matrix out = pass.matrix(op.out);
  pass.pool.for_each(out.rows, [&](int r, int) {
    const std::span<const float> x = pass.matrix(op.in)[r];
    const std::span<const float> up = op.up ? pass.matrix(*op.up)[r] : std::span<float>{};
    for (int i = 0; i < out.width; ++i)
      out[r][i] = activate(op.activation, x[i], op.up ? up[i] : 1);
  });
}

void run(const Pass& pass, const Combine& op) {
  const Matrix a = pass.matrix(op.a), b = pass.matrix(op.b.value_or(op.a));
  const Matrix out = pass.matrix(op.out);
  for (int r = 0; r < out.rows; ++r) {
    for (int i = 0; i < out.width; ++i) {
      float x = a[r][i];
      if (op.b) x = op.kind == Combine::Kind::Add ? x + b[r][i] : x * b[r][i % b.width];
      out[r][i] = x * op.scale;
    }
  }
}

void run(const Pass& pass, const SumGroups& op) {
  const Matrix in = pass.matrix(op.in), out = pass.matrix(op.out);
  const bool across = op.direction == SumGroups::Direction::Across;
  for (int r = 0; r < out.rows; ++r) {
    std::ranges::fill(out[r], 0.0F);
    for (int i = 0; i < in.width; ++i) out[r][across ? i % op.group : i / op.group] += in[r][i];
  }
}

void run(const Pass& pass, const Repeat& op) {
  const Matrix in = pass.matrix(op.in), out = pass.matrix(op.out);
  for (int r = 0; r < out.rows; ++r) {
    for (int i = 0; i < out.width; ++i) {
      float x = in[r][i % in.width] * op.scale;
      if (op.gates) x = activate(op.activation, pass.matrix(*op.gates)[r][i / in.width], x);
      out[r][i] = op.residual ? x + pass.matrix(*op.residual)[r][i] : x;
    }
  }
}

void run(const Pass& pass, const PickRows& op) {
  const Matrix in = pass.matrix(op.in), out = pass.matrix(op.out);
  for (int r = 0; r < out.rows; ++r) {
    for (int i = 0; i < op.count(); ++i) {
      std::ranges::copy(in[pass.rows.picked[r].row + i], out[r].begin() + i * in.width);
    }
  }
}

void run(const Pass& pass, const Keep& op) {
  const Matrix in = pass.matrix(op.in);
  for (int r = 0; r < in.rows; ++r) pass.kept.keep(pass.step, pass.rows_of(op.in)[r], in[r].data());
}

void run(const Pass& pass, const Recall& op) {
  const Matrix out = pass.matrix(op.out);
  for (int r = 0; r < out.rows; ++r) {
    const float* before = op.in && r > 0 ? pass.matrix(*op.in)[r - 1].data() : nullptr;
    pass.kept.recall(op, pass.step, pass.rows.all[r], before, out[r].data());
  }
}

void run(const Pass& pass, const PickColumns& op) {
  const Matrix in = pass.matrix(op.in), out = pass.matrix(op.out);
  const std::vector<float> columns = pass.row_or(op.columns, out.width, 0);
  for (int r = 0; r < out.rows; ++r) pick_columns(in[r].data(), columns, out[r].data());
}

void run(const Pass& pass, const Pool& op) {
  const Matrix in = pass.matrix(op.in), out = pass.matrix(op.out);
  for (int r = 0; r < out.rows; ++r) {
    const StepSequence& sequence = pass.step.sequences[pass.rows.picked[r].sequence];
    for (int i = 0; i < out.width; ++i) {
      float sum = 0;
      for (int row = 0; row < sequence.rows; ++row) sum += in[sequence.first_row + row][i];
      out[r][i] = sum / static_cast<float>(sequence.rows);
    }
  }
}

}  // namespace lanner::reference
