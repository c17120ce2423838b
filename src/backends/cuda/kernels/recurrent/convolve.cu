// The short causal convolution of a recurrent layer. Bound by memory, or for few rows by its
// launch. A thread takes one column, or with many rows four, of a piece: up to 16 consecutive rows
// of a sequence.
//
// A sequence's last row may overwrite the state that its first rows read. So the first piece also
// saves the state after the last row.

#include <algorithm>

#include "backends/cuda/kernels/recurrent/recurrent.h"
#include "backends/cuda/kernels/values.cuh"
#include "program/step.h"

namespace lanner::cuda {
namespace {

constexpr int kPieceRows = 16, kFewRows = 32;
constexpr int threads_for(int columns) { return columns == 1 ? 256 : 128; }

// `Taps` is at least the op's; those that it lacks come first, and are zero.
template <class Number, int Taps, int Count>
class Columns {
 public:
  // Spare threads repeat the last columns, and store nothing.
  LANNER_DEVICE Columns(const Convolution& p, int first)
      : p_(p), first_(min(first, p.width - Count)), exists_(first < p.width) {
    if (p.bias) bias_ = Values::from(p.bias + first_);
#pragma unroll
    for (int i = 0; i < Taps; ++i)
      weights_[i] = has(i) ? Values::from(p.weights + offset(i)) : Values{};
  }

  // The piece that starts at `info`'s row.
  LANNER_DEVICE void convolve(const RowInfo& info, Stamp stamp) const {
    const int left = info.end_position - info.position, count = min(left, kPieceRows);
    const bool is_first = info.position == info.first_position;
    // The lanes after the piece's rows have the slot of the sequence's last row.
    const int saves = p_.rows[info.row + (lane_id() < count ? lane_id() : left - 1)].save;
    Values window[kPast + kPieceRows] = {};
    if (is_first && info.state != kNoState) {
#pragma unroll
      for (int i = 0; i < kPast; ++i) {
        if (has(i)) window[i] = Values::from(state(info.state) + offset(i));
      }
    }
    wait_for_inputs(stamp);
    if (!is_first) read_before(info.row, window);
    constexpr int kInFloat = sizeof(float) / sizeof(Number);
    const Number* in = row_as<Number>(p_.in, info.row) + first_;
    Number* out = row_as<Number>(p_.out, info.row) + first_;
    Packed<Number, Count> inputs[kPieceRows] = {};
#pragma unroll
    for (int i = 0; i < kPieceRows; ++i) {
      if (i < count) inputs[i] = Packed<Number, Count>::from(in + i * kInFloat * p_.in.stride);
    }

#pragma unroll
    for (int i = 0; i < kPieceRows; ++i) {
      if (i == count) break;
      window[kPast + i] = Values::from(inputs[i]);
      Values y = bias_;
#pragma unroll
      for (int c = 0; c < Count; ++c) {
        float& sum = y.at[c];
#pragma unroll
        for (int tap = 0; tap < Taps; ++tap)
          sum = fmaf(weights_[tap].at[c], window[i + tap].at[c], sum);
        if (p_.silu) sum *= logistic(sum);
      }
      if (exists_) y.store(out + i * kInFloat * p_.out.stride);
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
  using Values = Neighbours<Count>;

  LANNER_DEVICE bool has(int tap) const { return tap >= Taps - p_.taps; }
  // Of a tap among the weights, or of its input in a state.
  LANNER_DEVICE int offset(int tap) const { return (tap - Taps + p_.taps) * p_.width + first_; }
  LANNER_DEVICE float* state(int slot) const { return p_.states.data + slot * p_.states.stride; }

  LANNER_DEVICE void read_before(int row, Values* past) const {
#pragma unroll
    for (int i = 0; i < kPast; ++i) {
      past[i] = has(i) ? Values::from(row_as<Number>(p_.in, row - kPast + i) + first_) : Values{};
    }
  }

  LANNER_DEVICE void save(int slot, const Values* past) const {
    if (slot == kNoState || !exists_) return;
#pragma unroll
    for (int i = 0; i < kPast; ++i) {
      if (has(i)) past[i].store(state(slot) + offset(i));
    }
  }

  const Convolution& p_;
  int first_;
  bool exists_;
  Values bias_ = {}, weights_[Taps];
};

struct Arguments {
  Convolution convolution;
  int rows, lone_rows, block_rows;
};

// A block takes the pieces that start among its rows. Each of the first `lone_rows` has a block.
template <class Number, int Taps, int Count>
__global__ void __launch_bounds__(threads_for(Count), 4)
    convolve_kernel(const __grid_constant__ Arguments arguments, Stamp stamp) {
  const Convolution& p = arguments.convolution;
  let_next_kernel_start();
  const Columns<Number, Taps, Count> columns(p, (blockIdx.x * blockDim.x + threadIdx.x) * Count);
  const auto first_row = [&](int block) {
    return block + max(block - arguments.lone_rows, 0) * (arguments.block_rows - 1);
  };
  int row = first_row(blockIdx.y);
  const int end = min(first_row(blockIdx.y + 1), arguments.rows);
#pragma unroll 1
  while (row < end) {
    const RowInfo info = p.rows[row];
    const int within = (info.position - info.first_position) % kPieceRows;
    if (within == 0) columns.convolve(info, row == 0 ? stamp : nullptr);
    row += min(kPieceRows - within, info.end_position - info.position);
  }
}

}  // namespace

void launch_convolution(Queue& queue, const Convolution& p, int rows, int sequences, int decodes) {
  constexpr int kMostBlocks = 65535 / 2;
  const int lone_rows = std::min(decodes, kMostBlocks), others = rows - lone_rows;
  const int block_rows =
      std::max({std::min(others / std::max(sequences - lone_rows, 1), kPieceRows),
                ceil_div(others, kMostBlocks), 1});
  const int count = rows > kFewRows && p.taps <= 4 && p.width % 4 == 0 && is_aligned(p.in) ? 4 : 1;
  with_form(p.in, [&]<class Number>(Number) {
    queue.launch(count == 4    ? convolve_kernel<Number, 4, 4>
                 : p.taps <= 4 ? convolve_kernel<Number, 4, 1>
                               : convolve_kernel<Number, kMaxConvTaps, 1>,
                 {dim3(ceil_div(p.width, count * threads_for(count)),
                       lone_rows + ceil_div(others, block_rows)),
                  threads_for(count)},
                 Arguments{p, rows, lone_rows, block_rows},
                 {"convolve", 2.0 * sizeof(Number) * rows * p.width});
  });
}

}  // namespace lanner::cuda
