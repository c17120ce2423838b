// The kernels of recurrent layers.

#include "backends/cpu/kernels/entry_points.h"
#include "backends/cpu/kernels/math.h"

namespace lanner::cpu::LANNER_ISA {
namespace {

// A state's columns never meet, so a panel of them goes through all the rows in the first cache.
constexpr int kPanelColumns = kPanelStrips * kLanes;
using Panel = Floats[kPanelStrips];

LANNER_INLINE float inverse_length(const float* x, int width) {
  Floats squares = {};
  for (int i = 0; i < width; i += kLanes) {
    const Floats piece = load_up_to(x + i, width - i);
    squares = mul_add(piece, piece, squares);
  }
  return 1 / __builtin_sqrtf(sum_lanes(squares) + 1e-6F);
}

// S'k, summed exactly as update() sums it.
LANNER_INLINE void recall(const float* state, const float* key, int key_size, Panel& recalled) {
  for (int i = 0; i < key_size; ++i, state += kPanelColumns) {
    LANNER_UNROLL for (int v = 0; v < kPanelStrips; ++v) {
      recalled[v] = mul_add(load(state + v * kLanes), splat(key[i]), recalled[v]);
    }
  }
}

// One pass over the state makes S = keep * S + k change', S'q, and the next row's S'k. The last
// row has no next, and fetches the next panel instead.
template <bool IsLast>
LANNER_INLINE void update(const DeltaRun& run, int row, int64_t at, const Panel& change,
                          Panel& answer, Panel& recalled) {
  const float* from = (row == 0 ? run.from : run.to) + at;
  float* to = run.to + at;
  const float *query = run.queries[row], *key = run.keys[row], *next_key = run.keys[row + !IsLast];
  const Floats keep = splat(run.gates[row].keep);
  const int key_size = run.key_size;
  const float* next_panel = run.from + at + int64_t{key_size} * kPanelColumns;
  for (int i = 0; i < key_size; ++i) {
    const Floats q = splat(query[i]), k = splat(key[i]), next_k = splat(next_key[i]);
    LANNER_UNROLL for (int v = 0; v < kPanelStrips; ++v) {
      const int offset = i * kPanelColumns + v * kLanes;
      const Floats s = mul_add(k, change[v], load(from + offset) * keep);
      store(s, to + offset);
      answer[v] = mul_add(s, q, answer[v]);
      if constexpr (!IsLast) {
        recalled[v] = mul_add(s, next_k, recalled[v]);
      } else if (v * kVectorBytes % kLineBytes == 0) {
        __builtin_prefetch(next_panel + offset);
      }
    }
  }
}

}  // namespace

void convolve(const float* const* window, const Filter& filter, int width, FloatRows out) {
  const auto [taps, count, bias, silu] = filter;
  const float* next_input = window[count];
  const auto take = [&](int i, int left, int terms) __attribute__((always_inline)) {
    __builtin_prefetch(next_input + i);
    __builtin_prefetch(out[1] + i, 1);
    Floats sum = bias ? load_up_to(bias + i, left) : Floats{};
#pragma GCC unroll 4
    for (int t = 0; t < terms; ++t) {
      sum = mul_add(load_up_to(taps[t] + i, left), load_up_to(window[t] + i, left), sum);
    }
    store_up_to(silu ? sum * sigmoid(sum) : sum, out.data + i, left);
  };
  // With a constant count and whole vectors, the loop is unrolled.
  constexpr int kUsualTaps = 4;
  int i = 0;
  for (; count == kUsualTaps && i + kLanes <= width; i += kLanes) take(i, kLanes, kUsualTaps);
  for (; i < width; i += kLanes) take(i, width - i, count);
}

// Queries and keys stay where they are: their lengths divide the sums instead.
void delta_rule(const DeltaRun& run) {
  float query_factors[DeltaRun::kMaxRows], key_factors[DeltaRun::kMaxRows];
  const float root = __builtin_sqrtf(static_cast<float>(run.key_size));
  for (int row = 0; row < run.rows; ++row) {
    query_factors[row] = inverse_length(run.queries[row], run.key_size) / root;
    key_factors[row] = inverse_length(run.keys[row], run.key_size);
  }
  for (int column = 0; column < run.value_size; column += kPanelColumns) {
    const int64_t at = int64_t{column} * run.key_size;
    Panel recalled = {};
    recall(run.from + at, run.keys[0], run.key_size, recalled);
    for (int row = 0; row < run.rows; ++row) {
      const float kept = run.gates[row].keep * key_factors[row];
      const float strength = run.gates[row].strength * key_factors[row];
      Panel change, answer = {};
      LANNER_UNROLL for (int v = 0; v < kPanelStrips; ++v) {
        const int first = column + v * kLanes;
        const Floats value = load_up_to(run.values[row] + first, run.value_size - first);
        change[v] = (value - recalled[v] * kept) * strength;
        recalled[v] = Floats{};
        __builtin_prefetch(run.values[row + 1] + first);
        __builtin_prefetch(run.out[row] + first, 1);
      }
      if (row + 1 < run.rows) {
        update<false>(run, row, at, change, answer, recalled);
      } else {
        update<true>(run, row, at, change, answer, recalled);
      }
      LANNER_UNROLL for (int v = 0; v < kPanelStrips; ++v) {
        const int first = column + v * kLanes;
        store_up_to(answer[v] * query_factors[row], run.out[row] + first, run.value_size - first);
      }
    }
  }
}

void selective_scan(const DeltaRun& run, float skip) {
  for (int column = 0; column < run.value_size; column += kPanelColumns) {
    for (int row = 0; row < run.rows; ++row) {
      Panel values, change, answer = {}, unused;
      LANNER_UNROLL for (int v = 0; v < kPanelStrips; ++v) {
        const int first = column + v * kLanes;
        values[v] = load_up_to(run.values[row] + first, run.value_size - first);
        change[v] = values[v] * run.gates[row].strength;
        __builtin_prefetch(run.values[row + 1] + first);
      }
      update<true>(run, row, int64_t{column} * run.key_size, change, answer, unused);
      LANNER_UNROLL for (int v = 0; v < kPanelStrips; ++v) {
        const int first = column + v * kLanes;
        store_up_to(mul_add(values[v], splat(skip), answer[v]), run.out[row] + first,
                    run.value_size - first);
      }
    }
  }
}

}  // namespace lanner::cpu::LANNER_ISA
