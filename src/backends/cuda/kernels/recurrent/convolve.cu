// The short causal convolution of a recurrent layer. Bound by memory, or for few rows by its
// launch. A thread takes one column of a piece: up to 16 consecutive rows of a sequence.
//
// A sequence's last row may overwrite the state that its first rows read. So the first piece also
// saves the state after the last row.

#include <algorithm>

#include "backends/cuda/kernels/recurrent/recurrent.h"
#include "backends/cuda/kernels/values.cuh"
#include "program/step.h"

namespace lanner::cuda {
namespace {

constexpr int kThreads = 256, kPieceRows = 16;

// `Taps` is at least the op's; those that it lacks come first, and are zero.
template <int Taps>
class Column {
 public:
  LANNER_DEVICE Column(const Convolution& p, int index)
      : p_(p), index_(index), bias_(p.bias ? p.bias[index] : 0) {
#pragma unroll
    for (int i = 0; i < Taps; ++i) weights_[i] = has(i) ? p.weights[offset(i)] : 0;
  }

  // The piece that starts at `info`'s row.
  LANNER_DEVICE void convolve(const RowInfo& info, Stamp stamp) const {
    const int left = info.end_position - info.position, count = min(left, kPieceRows);
    const bool is_first = info.position == info.first_position;
    // The lanes after the piece's rows have the slot of the sequence's last row.
    const int saves = p_.rows[info.row + (lane_id() < count ? lane_id() : left - 1)].save;
    float window[kPast + kPieceRows] = {};
    if (is_first && info.state != kNoState) {
#pragma unroll
      for (int i = 0; i < kPast; ++i) window[i] = has(i) ? state(info.state)[offset(i)] : 0;
    }
    wait_for_inputs(stamp);
    if (!is_first) read_before(info.row, window);
    const float* in = row_of(p_.in, info.row) + index_;
#pragma unroll
    for (int i = 0; i < kPieceRows; ++i) window[kPast + i] = i < count ? in[i * p_.in.stride] : 0;

    float* out = row_of(p_.out, info.row) + index_;
#pragma unroll
    for (int i = 0; i < kPieceRows; ++i) {
      if (i == count) break;
      float sum = bias_;
#pragma unroll
      for (int tap = 0; tap < Taps; ++tap) sum = fmaf(weights_[tap], window[i + tap], sum);
      if (exists()) out[i * p_.out.stride] = p_.silu ? sum * logistic(sum) : sum;
      const int slot = __shfl_sync(kAllLanes, saves, i);
      if (is_first || i + 1 < left) save(slot, window + i + 1);
    }
    if (is_first && left > count) {
      read_before(info.row + left, window);
      save(__shfl_sync(kAllLanes, saves, kPieceRows), window);
    }
  }

 private:
  static constexpr int kPast = Taps - 1;

  // Spare threads repeat the last column, and store nothing.
  LANNER_DEVICE bool exists() const { return blockIdx.x * kThreads + threadIdx.x < p_.width; }
  LANNER_DEVICE bool has(int tap) const { return tap >= Taps - p_.taps; }
  // Of a tap among the weights, or of its input in a state.
  LANNER_DEVICE int offset(int tap) const { return (tap - Taps + p_.taps) * p_.width + index_; }
  LANNER_DEVICE float* state(int slot) const { return p_.states.data + slot * p_.states.stride; }

  LANNER_DEVICE void read_before(int row, float* past) const {
#pragma unroll
    for (int i = 0; i < kPast; ++i) past[i] = has(i) ? row_of(p_.in, row - kPast + i)[index_] : 0;
  }

  LANNER_DEVICE void save(int slot, const float* past) const {
    if (slot == kNoState || !exists()) return;
#pragma unroll
    for (int i = 0; i < kPast; ++i) {
      if (has(i)) state(slot)[offset(i)] = past[i];
    }
  }

  const Convolution& p_;
  int index_;
  float bias_, weights_[Taps];
};

struct Arguments {
  Convolution convolution;
  int rows, block_rows;
};

// A block takes the pieces that start among its rows. The first rows are decodes, whose blocks have
// many pieces, and so must start first.
template <int Taps>
__global__ void __launch_bounds__(kThreads, 4)
    convolve_kernel(const __grid_constant__ Arguments arguments, Stamp stamp) {
  const Convolution& p = arguments.convolution;
  let_next_kernel_start();
  const Column<Taps> column(
      p, min(static_cast<int>(blockIdx.x * kThreads + threadIdx.x), p.width - 1));
  int row = blockIdx.y * arguments.block_rows;
  const int end = min(row + arguments.block_rows, arguments.rows);
#pragma unroll 1
  while (row < end) {
    const RowInfo info = p.rows[row];
    const int within = (info.position - info.first_position) % kPieceRows;
    if (within == 0) column.convolve(info, row == 0 ? stamp : nullptr);
    row += min(kPieceRows - within, info.end_position - info.position);
  }
}

}  // namespace

void launch_convolution(Queue& queue, const Convolution& convolution, int rows, int sequences) {
  const int block_rows = std::max(std::min(rows / sequences, kPieceRows), ceil_div(rows, 65535));
  queue.launch(convolution.taps <= 4 ? convolve_kernel<4> : convolve_kernel<kMaxConvTaps>,
               {dim3(ceil_div(convolution.width, kThreads), ceil_div(rows, block_rows)), kThreads},
               Arguments{convolution, rows, block_rows},
               {"convolve", 8.0 * rows * convolution.width});
}

}  // namespace lanner::cuda
