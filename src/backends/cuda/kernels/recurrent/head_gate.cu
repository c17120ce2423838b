// Normalizes and gates each head, a warp to a head, and writes the next product's operand. Reads
// its inputs once, and is bound by that.

#include "backends/cuda/kernels/e4m3.cuh"
#include "backends/cuda/kernels/recurrent/delta.cuh"

namespace lanner::cuda {
namespace {

constexpr int kWarps = 8;

template <int Size>
__global__ void __launch_bounds__(kWarps * 32)
    gate_kernel(const __grid_constant__ HeadGate p, Stamp stamp) {
  let_next_kernel_start();
  const int row = blockIdx.x, head = blockIdx.y * kWarps + warp_id(), first = head * p.head_size;
  const auto for_each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < Size / 32; ++i) {
      if (const int at = i * 32 + lane_id(); at < p.head_size) visit(i, at);
    }
  };
  float x[Size / 32], gate_input[Size / 32], gain[Size / 32], squares = 0;
  for_each([&](int i, int at) { gain[i] = p.norm.gain ? p.norm.gain[at] : 1; });
  wait_for_inputs(stamp);
  if (head >= p.heads) return;
  for_each([&](int i, int at) {
    x[i] = row_of(p.in, row)[first + at], gate_input[i] = row_of(p.gate, row)[first + at];
  });
  for_each([&](int i, int) { squares = fmaf(x[i], x[i], squares); });
  const float factor = rms_factor(warp_sum(squares), p.head_size, p.norm.epsilon);
  if (Size == kE4m3Columns && p.out.operand.scales) {
    float largest = 0;
    for_each([&](int i, int at) {
      x[i] = gate(p.curve, gate_input[i], x[i] * factor * gain[i]);
      largest = fmaxf(largest, fabsf(x[i]));
      if (p.out.floats.data) row_of(p.out.floats, row)[first + at] = x[i];
    });
    const E4m3Scale scale(warp_max(largest));
    for_each([&](int i, int at) {
      const int place = at / 64 * 64 + at % 8 / 2 * 16 + at % 64 / 8 * 2 + at % 2;
      *e4m3_byte(p.out.operand, row, head, place) = scale.round(x[i], 0);
    });
    if (lane_id() == 0)
      p.out.operand.scales[int64_t{head} * p.out.operand.pitch + row] = scale.scale;
    return;
  }
  for_each([&](int i, int at) {
    store_gated(p, row, first + at, x[i] * factor * gain[i], gate_input[i]);
  });
}

}  // namespace

void launch_head_gate(Queue& queue, const HeadGate& p, int rows) {
  queue.launch(p.head_size <= 128 ? gate_kernel<128> : gate_kernel<kMaxDeltaHeadSize>,
               {dim3(rows, ceil_div(p.heads, kWarps)), kWarps * 32}, p,
               {"norm and gate", 10.0 * rows * p.heads * p.head_size});
}

}  // namespace lanner::cuda
