// The kernels that pass over rows once, and the table of all kernels.

#include "backends/cpu/kernels/entry_points.h"
#include "backends/cpu/kernels/math.h"

namespace lanner::cpu::LANNER_ISA {
namespace {

// Calls visit(first column, columns left), so that only the last call has to check for the end.
template <class Visit>
LANNER_INLINE void for_each_vector(int width, Visit visit) {
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) visit(i, kLanes);
  if (i < width) visit(i, width - i);
}

// f(x, up) is the activation.
template <class Function>
[[gnu::flatten]] void pointwise_with(const Pointwise& whole, int rows, int columns, Function f) {
  for (int row = 0; row < rows; ++row) {
    const Pointwise op = whole.from(row, 0);
    // A product's tile is short pieces of distant rows, which no hardware prefetcher follows.
    const int ahead = row + kRowsAhead < rows ? kRowsAhead : 0;
    for_each_vector(columns, [&](int i, int left) {
      __builtin_prefetch(op.out[ahead] + i, 1);
      Floats x = load_up_to(op.in.data + i, left), up = splat(1.F);
      if (op.bias.data) x += load_up_to(op.bias.data + i, left);
      if (op.up.data) up = load_up_to(op.up.data + i, left);
      if (op.up_bias.data) up += load_up_to(op.up_bias.data + i, left);
      x = f(x, up);
      if (op.residual.data) {
        __builtin_prefetch(op.residual[ahead] + i);
        x += load_up_to(op.residual.data + i, left);
      }
      store_up_to(x * op.scale, op.out.data + i, left);
    });
  }
}

LANNER_INLINE void quantize_input(const Group& group, Int8Group& out) {
  Ints codes[Group::kVectors], halves[2] = {};
  out.scale = group.quantize(codes);
  LANNER_UNROLL for (int v = 0; v < Group::kVectors; ++v) {
    store_int8(codes[v], out.codes + v * kLanes);
    halves[v * 2 / Group::kVectors] -= codes[v];
  }
  out.negated_sum = dot_constant(halves[0] + halves[1]);
  out.negated_half_sums[0] = dot_constant(halves[0]);
  out.negated_half_sums[1] = dot_constant(halves[1]);
}

void read_memory(const std::byte* data, int64_t bytes) {
  Words seen = {};
  for (int64_t at = 0; at < bytes; at += kLineBytes) {
    __builtin_prefetch(data + at + kStreamAheadBytes);
    seen |= load<Words>(data + at);
  }
  [[maybe_unused]] const volatile Words kept = seen;
}

int64_t repeat_dot_products(int repeats) {
  constexpr int kChains = 12;
  const volatile int32_t unknown = 1;
  Ints sums[kChains], x = splat(unknown);
  LANNER_UNROLL for (Ints& sum : sums) sum = splat(unknown);
  for (int i = 0; i < repeats; ++i) {
    LANNER_UNROLL for (Ints& sum : sums) sum = dot_add<false>(sum, as<Words>(sum), x);
  }
  LANNER_UNROLL for (const Ints sum : sums) x ^= sum;
  [[maybe_unused]] const volatile Ints kept = x;
  return int64_t{repeats} * kChains * kVectorBytes * 2;
}

}  // namespace

void pointwise(const Pointwise& op, int rows, int columns) {
  const auto with = [&](auto f) { pointwise_with(op, rows, columns, f); };
  if (!op.activation) return with([](Floats x, Floats up) { return x * up; });
  const float limit = op.activation->limit, alpha = op.activation->alpha;
  switch (op.activation->kind) {
    case Activation::Kind::Silu:
      return with([](Floats x, Floats up) { return x * sigmoid(x) * up; });
    case Activation::Kind::Sigmoid:
      return with([](Floats x, Floats up) { return sigmoid(x) * up; });
    case Activation::Kind::ReluSquared:
      return with([](Floats x, Floats up) { return max(Floats{}, x) * x * up; });
    case Activation::Kind::SigmoidOfRoot:
      return with([](Floats x, Floats up) {
        Floats root = max(x, -x);
        for (int i = 0; i < kLanes; ++i) root[i] = __builtin_sqrtf(root[i]);
        return sigmoid(x < 0 ? -root : root) * up;
      });
    case Activation::Kind::GeluTanh:
      return with([](Floats x, Floats up) {
        return x * sigmoid(x * mul_add(x * x, splat(0.0713548163F), splat(1.59576912F))) * up;
      });
    case Activation::Kind::GeluErf:
      return with([](Floats x, Floats up) { return x * cumulative_normal(x) * up; });
    case Activation::Kind::Softcap:
      return with([=](Floats x, Floats up) { return softcap(x, limit) * up; });
    case Activation::Kind::Clamp:
      return with(
          [=](Floats x, Floats up) { return min(splat(limit), max(splat(alpha), x)) * up; });
    case Activation::Kind::ClampedSwiglu:
      return with([=](Floats x, Floats up) {
        x = min(splat(limit), x);
        return x * sigmoid(alpha * x) * (clamp(up, limit) + 1);
      });
  }
}

void normalize(const Normalizer& norm, const float* in, int width, float* out) {
  float mean = 0;
  if (norm.centered) {
    Floats sum = {};
    for (int i = 0; i < width; i += kLanes) sum += load_up_to(in + i, width - i);
    mean = sum_lanes(sum) / static_cast<float>(width);
  }
  Floats squares = {};
  for (int i = 0; i < width; i += kLanes) {
    const Floats x = lane_indices() < width - i ? load_up_to(in + i, width - i) - mean : Floats{};
    squares = mul_add(x, x, squares);
  }
  const float factor =
      1 / __builtin_sqrtf(sum_lanes(squares) / static_cast<float>(width) + norm.epsilon);
  for (int i = 0; i < width; i += kLanes) {
    Floats x = (load_up_to(in + i, width - i) - mean) * factor;
    if (norm.gain) x *= load_up_to(norm.gain + i, width - i);
    if (norm.bias) x += load_up_to(norm.bias + i, width - i);
    store_up_to(x, out + i, width - i);
  }
}

void rotate(const float* turns, int pairs, float* head) {
  for (int i = 0; i < pairs; i += kLanes) {
    const int left = pairs - i;
    const Floats cos = load_up_to(turns + i, left), sin = load_up_to(turns + pairs + i, left);
    const Floats x = load_up_to(head + i, left), y = load_up_to(head + pairs + i, left);
    store_up_to(x * cos - y * sin, head + i, left);
    store_up_to(y * cos + x * sin, head + pairs + i, left);
  }
}

void blend(float* sum, float keep, const float* term, float weight, int width) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats kept = load_up_to(sum + i, width - i) * keep;
    store_up_to(mul_add(load_up_to(term + i, width - i), splat(weight), kept), sum + i, width - i);
  }
}

[[gnu::flatten]] void dot_rows(const float* x, FloatRows rows, int count, int width, float* out) {
  constexpr int kAtOnce = 8;
  for (int first = 0; first < count; first += kAtOnce) {
    Floats sums[kAtOnce] = {};
    for_each_vector(width, [&](int i, int left) {
      const Floats own = load_up_to(x + i, left);
      LANNER_UNROLL for (int k = 0; k < kAtOnce; ++k) {
        sums[k] = mul_add(load_up_to(rows[min(first + k, count - 1)] + i, left), own, sums[k]);
      }
    });
    for (int k = 0; k < min(kAtOnce, count - first); ++k) out[first + k] = sum_lanes(sums[k]);
  }
}

[[gnu::flatten]] void add_rows(const float* weights, FloatRows rows, int count, int width,
                               float* sum) {
  // More rows at a time would be more streams than a prefetcher follows.
  constexpr int kAtOnce = 8;
  for (int first = 0; first < count; first += kAtOnce) {
    const int end = min(first + kAtOnce, count);
    for_each_vector(width, [&](int i, int left) {
      Floats total = load_up_to(sum + i, left);
      for (int k = first; k < end; ++k) {
        total = mul_add(load_up_to(rows[k] + i, left), splat(weights[k]), total);
      }
      store_up_to(total, sum + i, left);
    });
  }
}

void prepare_input(const float* in, int width, const Inputs& inputs, int row) {
  for (int i = 0; i < width; i += kGroupColumns) {
    const Group group(in + i, width - i);
    std::byte* out = inputs.at(row, i / kGroupColumns);
    if (inputs.type == InputType::Int8) {
      quantize_input(group, *reinterpret_cast<Int8Group*>(out));
      continue;
    }
    LANNER_UNROLL for (int v = 0; v < Group::kVectors; ++v) {
      if (inputs.type == InputType::F32) {
        store(group.vectors[v], out + v * kVectorBytes);
      } else {
        store_bf16(group.vectors[v], out + v * kVectorBytes / 2);
      }
    }
  }
}

extern constinit const Kernels kKernels = {
    .lanes = kLanes,
    .panel_strips = kPanelStrips,
    .pointwise = pointwise,
    .normalize = normalize,
    .rotate = rotate,
    .blend = blend,
    .dot_rows = dot_rows,
    .add_rows = add_rows,
    .prepare_input = prepare_input,
    .multiply_floats = multiply_floats,
    .multiply_quantized = multiply_quantized,
    .store_key = store_key,
    .store_value = store_value,
    .attend_span = attend_span,
    .score_blocks = score_blocks,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .selective_scan = selective_scan,
    .read_memory = read_memory,
    .repeat_dot_products = repeat_dot_products,
};

}  // namespace lanner::cpu::LANNER_ISA
