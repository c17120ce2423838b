#include <algorithm>
#include <cmath>

#include "backends/reference/dot.h"
#include "backends/reference/pass.h"

namespace lanner::reference {
namespace {

// Calls advance(row, state) for each sequence's rows in order, from and to the slots of the step.
template <class Advance>
void recur(const Pass& pass, StateId id, const Advance& advance) {
  Slots& slots = pass.states[id];
  for (const StepSequence& sequence : pass.step.sequences) {
    std::vector<float> state(pass.program.states[id].floats);
    if (sequence.state != kNoState) std::ranges::copy(slots.read(sequence.state), state.begin());
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      advance(row, std::span(state));
      const int32_t slot = pass.step.saves.at(row);
      if (slot != kNoState) std::ranges::copy(state, slots.write(slot).begin());
    }
  }
}

std::vector<float> with_length(std::span<const float> x, float length) {
  const float factor = length / std::sqrt(dot(x, x) + 1e-6F);
  std::vector<float> scaled(x.begin(), x.end());
  for (float& value : scaled) value *= factor;
  return scaled;
}

float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

// The state is the last rows, oldest first.
void run(const Pass& pass, const CausalConv& op) {
  const Matrix in = pass.matrix(op.in), out = pass.matrix(op.out);
  std::vector<float> taps(pass.program.weights[op.taps].rows * in.width);
  pass.read_rows(op.taps, 0, taps);
  const std::vector<float> bias = pass.row_or(op.bias, in.width, 0);
  recur(pass, op.state, [&](int row, std::span<float> state) {
    std::vector<float> window(state.begin(), state.end());
    window.insert(window.end(), in[row].begin(), in[row].end());
    for (int column = 0; column < in.width; ++column) {
      float sum = bias[column];
      for (size_t at = column; at < window.size(); at += in.width) sum += taps[at] * window[at];
      out[row][column] = op.silu ? activate({Activation::Kind::Silu}, sum, 1) : sum;
    }
    std::copy(window.begin() + in.width, window.end(), state.begin());
  });
}

// The state is S' for each head: [value heads, value size, key size].
void run(const Pass& pass, const DeltaRule& op) {
  const size_t key_size = op.keys.width / op.key_heads;
  const size_t value_size = op.values.width / op.value_heads;
  const std::vector<float> rates = pass.row_or(op.rates, op.value_heads, 0);
  const std::vector<float> biases = pass.row_or(op.decay_biases, op.value_heads, 0);
  recur(pass, op.state, [&](int row, std::span<float> state) {
    const auto of = [&](Value value) { return pass.matrix(value)[row]; };
    for (int head = 0; head < op.value_heads; ++head) {
      const int key_head = head % op.key_heads;
      const auto q = with_length(of(op.queries).subspan(key_head * key_size, key_size),
                                 1 / std::sqrt(static_cast<float>(key_size)));
      const auto k = with_length(of(op.keys).subspan(key_head * key_size, key_size), 1);
      const float keep = std::exp(rates[head] * softplus(of(op.decay)[head] + biases[head]));
      const float strength = activate({Activation::Kind::Sigmoid}, of(op.strength)[head], 1);
      for (size_t column = head * value_size; column < (head + 1) * value_size; ++column) {
        const std::span<float> s = state.subspan(column * key_size, key_size);
        for (float& value : s) value *= keep;
        const float change = strength * (of(op.values)[column] - dot(s, k));
        for (size_t i = 0; i < key_size; ++i) s[i] += k[i] * change;
        of(op.out)[column] = dot(s, q);
      }
    }
  });
}

// The state is laid out as the delta rule's.
void run(const Pass& pass, const SelectiveScan& op) {
  const int heads = op.heads();
  const size_t key_size = op.key_size(), value_size = op.value_size();
  const std::vector<float> rates = pass.row_or(op.rates, heads, 0);
  const std::vector<float> biases = pass.row_or(op.step_biases, heads, 0);
  const std::vector<float> skips = pass.row_or(op.skips, heads, 0);
  recur(pass, op.state, [&](int row, std::span<float> state) {
    const auto of = [&](Value value) { return pass.matrix(value)[row]; };
    for (int head = 0; head < heads; ++head) {
      const size_t first = head / (heads / op.groups) * key_size;
      const auto q = of(op.queries).subspan(first, key_size),
                 k = of(op.keys).subspan(first, key_size);
      const float step = softplus(of(op.steps)[head] + biases[head]);
      const float keep = std::exp(rates[head] * step);
      for (size_t column = head * value_size; column < (head + 1) * value_size; ++column) {
        const std::span<float> s = state.subspan(column * key_size, key_size);
        const float value = of(op.values)[column];
        for (size_t i = 0; i < key_size; ++i) s[i] = s[i] * keep + k[i] * (step * value);
        of(op.out)[column] = dot(s, q) + skips[head] * value;
      }
    }
  });
}

}  // namespace lanner::reference
