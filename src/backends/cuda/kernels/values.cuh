#pragma once

#include "backends/cuda/kernels/device.cuh"
#include "backends/cuda/kernels/values.h"

namespace lanner::cuda {

LANNER_DEVICE float* row_of(const Floats& floats, int row) {
  return floats.data + int64_t{row} * floats.stride;
}

LANNER_DEVICE uint16_t* element_of(const Operand& operand, int row, unsigned column) {
  return operand.data + (int64_t{column / 64} * operand.pitch + row) * 64 +
         (column % 64 ^ (row & 7) * 8);
}

// For a target whose operand has no norm.
LANNER_DEVICE void store_element(const Target& out, int row, int column, float y) {
  if (out.floats.data) row_of(out.floats, row)[column] = y;
  if (out.operand.data) *element_of(out.operand, row, column) = to_bf16_pair(y, 0);
}

LANNER_DEVICE uint4 to_bf16(float4 a, float4 b) {
  return {to_bf16_pair(a.x, a.y), to_bf16_pair(a.z, a.w), to_bf16_pair(b.x, b.y),
          to_bf16_pair(b.z, b.w)};
}

// As store_element(), for eight columns from a multiple of 8.
LANNER_DEVICE void store_eight(const Target& out, int row, int column, float4 a, float4 b) {
  if (out.floats.data) {
    auto* to = reinterpret_cast<float4*>(row_of(out.floats, row) + column);
    to[0] = a, to[1] = b;
  }
  if (!out.operand.data) return;
  *reinterpret_cast<uint4*>(element_of(out.operand, row, column)) = to_bf16(a, b);
}

LANNER_DEVICE float rms_factor(float sum_of_squares, int width, float epsilon) {
  return rsqrtf(sum_of_squares / static_cast<float>(width) + epsilon);
}

LANNER_DEVICE float logistic(float x) { return __fdividef(1, 1 + fast_exp2(-kLog2E * x)); }

LANNER_DEVICE float sigmoid_curve(const Curve& curve, float x) {
  x = fminf(x, curve.limit);
  const float exponent = x * fmaf(x * x, -kLog2E * curve.cubic, -kLog2E * curve.linear);
  return __fdividef(x, 1 + fast_exp2(exponent));
}

LANNER_DEVICE float sigmoid_gate(const Curve& curve, float x, float up) {
  return sigmoid_curve(curve, x) * (fminf(fmaxf(up, -curve.limit), curve.limit) + curve.up_shift);
}

LANNER_DEVICE float activate(const Curve& curve, float x) {
  switch (curve.kind) {
    case Curve::Kind::Sigmoid: return sigmoid_curve(curve, x);
    case Curve::Kind::Erf: return 0.5F * x * (1 + erff(x * 0.7071067812F));
    case Curve::Kind::Softcap: return curve.limit * tanhf(__fdividef(x, curve.limit));
    case Curve::Kind::Logistic: return logistic(x);
    case Curve::Kind::ReluSquared: return fmaxf(x, 0) * x;
    case Curve::Kind::LogisticOfRoot: return logistic(x * rsqrtf(fmaxf(fabsf(x), 1e-30F)));
    case Curve::Kind::Clamp: return fminf(fmaxf(x, curve.linear), curve.limit);
    case Curve::Kind::None: break;
  }
  return x;
}

// Padding must stay zero, which the logistic curve would not leave it.
LANNER_DEVICE float activate(const Curve& curve, float x, int column, int width) {
  return column < width ? activate(curve, x) : 0;
}

LANNER_DEVICE float gate(const Curve& curve, float x, float up) {
  return curve.kind == Curve::Kind::Sigmoid ? sigmoid_gate(curve, x, up) : activate(curve, x) * up;
}

}  // namespace lanner::cuda
