// The short causal convolution before a delta rule. Bound by memory: each input is read once from
// there. In the middle of a long sequence a thread takes a run of rows, and else one at a time.
//
// The last row may overwrite the state that the first rows read, so the first row's block does the
// work of all of those, in order.

#include "backends/cuda/kernels/recurrent.h"
#include "backends/cuda/kernels/values.cuh"
#include "program/step.h"

namespace lanner::cuda {
namespace {

constexpr int kThreads = 256, kRunRows = 16, kPast = kMaxConvTaps - 1;

// One column of a sequence, by the row's place in this step. Negative places are in the state.
class Column {
 public:
  LANNER_DEVICE Column(const Convolution& p, int index) : p_(p), index_(index) {
#pragma unroll
    for (int i = 0; i < kMaxConvTaps; ++i) {
      const int tap = i - kMaxConvTaps + p.taps;
      weights_[i] = tap >= 0 ? p.weights[tap * p.width + index] : 0;
    }
  }

  // `Rows` rows from this one, whose inputs all lie in this step.
  template <int Rows>
  LANNER_DEVICE void convolve_run(int row) const {
    convolve<Rows>(row, [&](int i) { return row_of(p_.in, row + i)[index_]; });
  }

  LANNER_DEVICE void convolve_row(const RowInfo& info) const {
    const int place = info.position - info.first_position;
    const int last = info.end_position - info.first_position - 1;
    if (place > 0 && place < p_.taps - 1) return;
    const int first_row = info.row - place, end = place > 0 ? place : min(last, p_.taps - 2);
    const auto input = [&](int at) {
      if (at >= 0) return row_of(p_.in, first_row + at)[index_];
      return info.state == kNoState ? 0 : *in_slot(info.state, at + p_.taps - 1);
    };
    const auto save = [&](int at) {
      const int slot = at == place ? info.save : p_.rows[first_row + at].save;
      if (slot == kNoState) return;
      float kept[kPast];
#pragma unroll
      for (int i = 0; i < kPast; ++i) kept[i] = i < p_.taps - 1 ? input(at - i) : 0;
#pragma unroll
      for (int i = 0; i < kPast; ++i) {
        if (i < p_.taps - 1) *in_slot(slot, p_.taps - 2 - i) = kept[i];
      }
    };
    for (int at = place; at <= end; ++at) {
      convolve<1>(first_row + at, [&](int i) { return input(at + i); });
      if (at < last) save(at);
    }
    if (place == 0) save(last);
  }

 private:
  LANNER_DEVICE float* in_slot(int slot, int place) const {
    return p_.states.data + slot * p_.states.stride + place * p_.width + index_;
  }

  // input(i) is that of row + i.
  template <int Rows, class Input>
  LANNER_DEVICE void convolve(int row, Input input) const {
    float window[kPast + Rows];
#pragma unroll
    for (int i = -kPast; i < Rows; ++i) window[kPast + i] = i > -p_.taps ? input(i) : 0;
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < kMaxConvTaps; ++tap) sum = fmaf(weights_[tap], window[i + tap], sum);
      row_of(p_.out, row + i)[index_] = sum * logistic(sum);
    }
  }

  const Convolution& p_;
  int index_;
  float weights_[kMaxConvTaps];  // zeros first
};

struct Arguments {
  Convolution convolution;
  int rows, block_rows;
};

__global__ void __launch_bounds__(kThreads)
    convolve_kernel(const __grid_constant__ Arguments arguments, Stamp stamp) {
  const Convolution& p = arguments.convolution;
  let_next_kernel_start();
  const int first = blockIdx.x * arguments.block_rows;
  const int count = min(arguments.block_rows, arguments.rows - first);
  RowInfo info = p.rows[first];
  const bool saves = p.rows[first + lane_id() % count].save != kNoState;
  const bool plain = !__any_sync(kAllLanes, saves) && count == kRunRows &&
                     info.position - info.first_position >= p.taps - 1 &&
                     info.position + count <= info.end_position;
  const int index = blockIdx.y * kThreads + threadIdx.x;
  const Column column(p, min(index, p.width - 1));
  wait_for_inputs(stamp);
  if (index >= p.width) return;
  if (plain) return column.convolve_run<kRunRows>(first);
  for (int i = 1;; info = p.rows[first + i++]) {
    column.convolve_row(info);
    if (i == count) break;
  }
}

}  // namespace

void launch_convolution(Queue& queue, const Convolution& convolution, int rows) {
  const int block_rows = rows > 256 ? kRunRows : 1;
  queue.launch(convolve_kernel,
               {dim3(ceil_div(rows, block_rows), ceil_div(convolution.width, kThreads)), kThreads},
               Arguments{convolution, rows, block_rows},
               {"convolve", 8.0 * rows * convolution.width});
}

}  // namespace lanner::cuda
