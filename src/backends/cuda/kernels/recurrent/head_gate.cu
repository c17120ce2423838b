// Normalizes and gates each head within a warp, and writes the next product's operand. Reads
// its inputs once, and is bound by that.

#include "backends/cuda/kernels/e4m3.cuh"
#include "backends/cuda/kernels/recurrent/delta.cuh"

namespace lanner::cuda {
namespace {

constexpr int kWarps = 8, kE4m3HeadsAtOnce = 4;

template <class Number, int Size>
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
    x[i] = row_as<Number>(p.in, row)[first + at];
    gate_input[i] = row_as<Number>(p.gate, row)[first + at];
  });
  for_each([&](int i, int) { squares = fmaf(x[i], x[i], squares); });
  const float factor = rms_factor(warp_sum(squares), p.head_size, p.norm.epsilon);
  for_each([&](int i, int at) {
    store_gated(p, row, first + at, x[i] * factor * gain[i], gate_input[i]);
  });
}

// A head is a block of the operand. A warp takes several, to have enough bytes on their way.
template <class Number>
__global__ void __launch_bounds__(kWarps * 32)
    e4m3_gate_kernel(const __grid_constant__ HeadGate p, Stamp stamp) {
  using Four = Neighbours<4>;
  const int row = blockIdx.x, first_head = (blockIdx.y * kWarps + warp_id()) * kE4m3HeadsAtOnce;
  const Four gain = p.norm.gain ? Four::from(p.norm.gain + lane_id() * 4) : Four{1, 1, 1, 1};
  const auto column = [&](int i) {
    return min(first_head + i, p.heads - 1) * kE4m3Columns + lane_id() * 4;
  };
  begin_kernel(stamp);
  Four x[kE4m3HeadsAtOnce], gate_inputs[kE4m3HeadsAtOnce];
#pragma unroll
  for (int i = 0; i < kE4m3HeadsAtOnce; ++i) {
    x[i] = Four::from(row_as<Number>(p.in, row) + column(i));
    gate_inputs[i] = Four::from(row_as<Number>(p.gate, row) + column(i));
  }
#pragma unroll
  for (int i = 0; i < kE4m3HeadsAtOnce; ++i) {
    if (first_head + i >= p.heads) return;
    float *y = x[i].at, squares = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) squares = fmaf(y[j], y[j], squares);
    const float factor = rms_factor(warp_sum(squares), kE4m3Columns, p.norm.epsilon);
#pragma unroll
    for (int j = 0; j < 4; ++j) y[j] *= factor * gain.at[j];
    const float4 gated = gate(p.curve, gate_inputs[i].four(), x[i].four());
    if (p.out.floats.data)
      *reinterpret_cast<float4*>(row_of(p.out.floats, row) + column(i)) = gated;
    E4m3Block(gated).store(p.out.operand, row, first_head + i);
  }
}

}  // namespace

void launch_head_gate(Queue& queue, const HeadGate& p, int rows) {
  with_form(p.in, [&]<class Number>(Number) {
    const bool e4m3 = p.out.operand.scales;
    queue.launch(
        e4m3                 ? e4m3_gate_kernel<Number>
        : p.head_size <= 128 ? gate_kernel<Number, 128>
                             : gate_kernel<Number, kMaxDeltaHeadSize>,
        {dim3(rows, ceil_div(p.heads, kWarps * (e4m3 ? kE4m3HeadsAtOnce : 1))), kWarps * 32}, p,
        {"norm and gate", (2.0 * sizeof(Number) + 2 - e4m3) * rows * p.heads * p.head_size});
  });
}

}  // namespace lanner::cuda
