#pragma once

#include <type_traits>

#include "backends/cuda/kernels/device.cuh"
#include "backends/cuda/kernels/values.h"

namespace lanner::cuda {

LANNER_DEVICE float* row_of(const Floats& floats, int row) {
  return floats.data + int64_t{row} * floats.stride;
}

// `Number` is __nv_bfloat16 if they are in that form, and else float.
template <class Number>
LANNER_DEVICE Number* row_as(const Floats& floats, int row) {
  return reinterpret_cast<Number*>(row_of(floats, row));
}

// Calls visit(a Number of the floats' form).
template <class Visit>
void with_form(const Floats& floats, Visit visit) {
  floats.is_bf16 ? visit(__nv_bfloat16{}) : visit(0.0F);
}

// A few aligned neighbours as they lie in memory, which move in the widest instructions. They are
// widened only when used, so that many can be on their way.
template <class Number, int Count>
struct alignas(Count * sizeof(Number) < 16 ? Count * sizeof(Number) : 16) Packed {
  static constexpr bool kPairs = sizeof(Number) == 2 && Count > 1;
  std::conditional_t<kPairs, uint32_t, Number> words[kPairs ? Count / 2 : Count];

  static LANNER_DEVICE Packed from(const Number* first) {
    return *reinterpret_cast<const Packed*>(first);
  }
  LANNER_DEVICE float operator[](int i) const {
    if constexpr (kPairs) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    } else {
      return words[i];
    }
  }
};

template <int Count>
struct Neighbours {
  float at[Count];

  template <class Number>
  static LANNER_DEVICE Neighbours from(Packed<Number, Count> packed) {
    Neighbours x;
#pragma unroll
    for (int i = 0; i < Count; ++i) x.at[i] = packed[i];
    return x;
  }
  template <class Number>
  static LANNER_DEVICE Neighbours from(const Number* first) {
    return from(Packed<Number, Count>::from(first));
  }
  template <class Number>
  LANNER_DEVICE void store(Number* first) const {
    Packed<Number, Count> packed;
#pragma unroll
    for (int i = 0; i < sizeof packed / sizeof packed.words[0]; ++i) {
      if constexpr (Packed<Number, Count>::kPairs) {
        packed.words[i] = to_bf16_pair(at[2 * i], at[2 * i + 1]);
      } else {
        packed.words[i] = at[i];
      }
    }
    *reinterpret_cast<Packed<Number, Count>*>(first) = packed;
  }
  LANNER_DEVICE float4 four() const { return {at[0], at[1], at[2], at[3]}; }
};

template <class Number>
LANNER_DEVICE float4 four_at(const Number* first) {
  return Neighbours<4>::from(first).four();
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

LANNER_DEVICE float4 gate(const Curve& curve, float4 x, float4 up) {
  const auto each = [&](auto one) {
    return float4{one(x.x, up.x), one(x.y, up.y), one(x.z, up.z), one(x.w, up.w)};
  };
  if (curve.kind == Curve::Kind::Sigmoid) {
    return each([&](float a, float b) { return sigmoid_gate(curve, a, b); });
  }
  if (curve.kind == Curve::Kind::Logistic)
    return each([](float a, float b) { return logistic(a) * b; });
  return each([&](float a, float b) { return activate(curve, a) * b; });
}

}  // namespace lanner::cuda
