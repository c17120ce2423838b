#pragma once

#include "backends/cuda/kernels/recurrent/recurrent.h"
#include "backends/cuda/kernels/values.cuh"
#include "program/step.h"

// What the two forms of the delta rule, and the gate after them, share.

namespace lanner::cuda {

// Where the query and key of a value head start.
LANNER_DEVICE int key_column(const Delta& p, int head) { return head % p.key_heads * p.key_size; }

LANNER_DEVICE float key_factor(float squares) { return rsqrtf(squares + 1e-6F); }
LANNER_DEVICE float query_factor(const Delta& p, float squares) {
  return key_factor(squares) * rsqrtf(static_cast<float>(p.key_size));
}

template <class Number>
LANNER_DEVICE float log_decay(const Delta& p, int row, int head) {
  const float x = float{row_as<Number>(p.decay, row)[head]} + p.decay_biases[head];
  return p.rates[head] * (x > 20 ? x : log1pf(expf(x)));
}
template <class Number>
LANNER_DEVICE float strength_of(const Delta& p, int row, int head) {
  return logistic(row_as<Number>(p.strength, row)[head]);
}

LANNER_DEVICE float* state_column(const Delta& p, int slot, int head, int column) {
  return p.states.data + slot * p.states.stride +
         (head * p.column_blocks() * kDeltaBlockColumns + column) * p.padded_key_size();
}

LANNER_DEVICE void store_gated(const HeadGate& p, int row, int column, float normalized,
                               float gate_input) {
  store_element(p.out, row, column, gate(p.curve, gate_input, normalized));
}

}  // namespace lanner::cuda
