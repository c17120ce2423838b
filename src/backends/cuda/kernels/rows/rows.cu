// Element-wise work and norms. Each reads its inputs once and is bound by memory, or for few rows
// by its launch, so one kernel does all that lies between two products and writes the next operand.

#include <algorithm>

#include "backends/cuda/kernels/e4m3.cuh"
#include "backends/cuda/kernels/products/product.h"
#include "backends/cuda/kernels/routing.cuh"
#include "backends/cuda/kernels/rows/rows.h"

namespace lanner::cuda {
namespace {

LANNER_DEVICE float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}
LANNER_DEVICE float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}
LANNER_DEVICE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
LANNER_DEVICE float squares_of(float4 a) {
  return fmaf(a.x, a.x, a.y * a.y) + fmaf(a.z, a.z, a.w * a.w);
}

// What a variant of the kernel can do. The general one's branches keep its loads from overlapping.
enum class Variant { Copy, Sum, SumBf16, General };

// Zeros past the width. A slice may start at any column, and so be unaligned.
template <Variant V>
LANNER_DEVICE float4 load4(const float* row, int column, int width) {
  const float* at = row + column;
  if (V != Variant::General)
    return column < width ? *reinterpret_cast<const float4*>(at) : float4{};
  if (column + 4 <= width && reinterpret_cast<uintptr_t>(at) % 16 == 0) {
    return *reinterpret_cast<const float4*>(at);
  }
  return {column < width ? at[0] : 0, column + 1 < width ? at[1] : 0,
          column + 2 < width ? at[2] : 0, column + 3 < width ? at[3] : 0};
}

LANNER_DEVICE float4 gain4(const RmsNorm& norm, int column) {
  return norm.gain ? *reinterpret_cast<const float4*>(norm.gain + column) : float4{1, 1, 1, 1};
}

template <Variant V>
LANNER_DEVICE float4 load_term(const float* row, int column, int width) {
  if (V != Variant::SumBf16) return load4<V>(row, column, width);
  const uint2 four = column < width ? reinterpret_cast<const uint2*>(row)[column / 4] : uint2{};
  const float2 low = __bfloat1622float2(pair_of(four.x)),
               high = __bfloat1622float2(pair_of(four.y));
  return {low.x, low.y, high.x, high.y};
}

// `weights` is null for a plain sum.
template <Variant V>
LANNER_DEVICE float4 sum_terms(const RowMap& p, const float* row, int column, int width,
                               const float* weights) {
  constexpr int kAtOnce = V == Variant::Sum ? 8 : 4;
  if (V == Variant::Copy || (p.terms == 1 && !weights)) return load_term<V>(row, column, width);
  float4 sum = {};
#pragma unroll 1
  for (int first = 0; first < p.terms; first += kAtOnce) {
    float4 terms[kAtOnce];  // from a product's own scratch, whose rows are aligned and padded
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      // An expert that another rank holds has no weight, and has written nothing.
      const bool present = first + i < p.terms && (!weights || weights[first + i] != 0);
      terms[i] = load_term<V == Variant::General ? Variant::Sum : V>(
          row + (first + i) * p.term_stride, column, present ? width : 0);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sum = sum + terms[i] * (weights ? weights[first + i] : 1);
  }
  return {sum.x, column + 1 < width ? sum.y : 0, column + 2 < width ? sum.z : 0,
          column + 3 < width ? sum.w : 0};
}

template <Variant V>
LANNER_DEVICE float4 activated(const RowMap& p, const float* in, int row, int column,
                               const float* weights) {
  if (V != Variant::General) return sum_terms<V>(p, in, column, p.width, weights);
  float4 x, up;
  if (p.gated) {
    const float4 a = sum_terms<V>(p, in, 2 * column, 2 * p.width, nullptr);
    const float4 b = sum_terms<V>(p, in, 2 * column + 4, 2 * p.width, nullptr);
    x = {a.x, a.z, b.x, b.z}, up = {a.y, a.w, b.y, b.w};
  } else {
    x = sum_terms<V>(p, in, column, p.width, weights);
    if (!p.up.data) {
      if (p.curve.kind == Curve::Kind::None) return x;
      const auto curved = [&](float y, int i) { return activate(p.curve, y, column + i, p.width); };
      return {curved(x.x, 0), curved(x.y, 1), curved(x.z, 2), curved(x.w, 3)};
    }
    if (p.one_up) return x * *row_of(p.up, row);
    up = load4<V>(row_of(p.up, row), column, p.width);
  }
  return {gate(p.curve, x.x, up.x), gate(p.curve, x.y, up.y), gate(p.curve, x.z, up.z),
          gate(p.curve, x.w, up.w)};
}

LANNER_DEVICE void store_operand(const Operand& operand, int row, int column, float4 y) {
  if (operand.scales) return E4m3Block(y).store(operand, row, column / kE4m3Columns);
  *reinterpret_cast<uint2*>(element_of(operand, row, column)) = {to_bf16_pair(y.x, y.y),
                                                                 to_bf16_pair(y.z, y.w)};
}

// Leaves the norm's factor to the product. Four lanes have a tile's columns.
LANNER_DEVICE void store_with_squares(const Operand& operand, int row, int column, float4 y,
                                      float4 gain) {
  store_operand(operand, row, column, y * gain);
  const unsigned four = 0xfU << lane_id() / 4 * 4;
  float sum = squares_of(y);
  sum += __shfl_xor_sync(four, sum, 1);
  sum += __shfl_xor_sync(four, sum, 2);
  const int padded = round_up(operand.width, kChunkColumns);
  if (lane_id() % 4 == 0) operand.squares[(int64_t{row} * padded + column) / kTileRows] = sum;
}

constexpr int kFewRows = 256;

// A block should fit beside a product's, so that neither waits for room.
constexpr int most_threads(Variant variant) { return variant == Variant::Copy ? 768 : 512; }

template <Variant V>
__global__ void __maxnreg__(V == Variant::Copy ? 40 : 64)
    row_map_kernel(const RowMap p, Stamp stamp) {
  extern __shared__ float4 kept[];  // between a norm's two passes; a thread reads back only its own
  __shared__ float partial[2][32], expert_weights[kMaxChosenExperts];
  let_next_kernel_start();
  const int row = blockIdx.x, padded = round_up(p.width, kChunkColumns);
  const int first = (blockIdx.y * blockDim.x + threadIdx.x) * 4,
            stride = gridDim.y * blockDim.x * 4;
  const float* in = row_of(p.in, p.picks ? p.picks[row].row : row);
  const Operand& operand = p.out.operand;
  const bool leaves_squares = V != Variant::Copy && operand.squares;
  if (first < padded) {
    if (p.norm.gain) prefetch_to_l2(p.norm.gain + first);
    if (operand.norm.gain) prefetch_to_l2(operand.norm.gain + first);
  }
  if (gridDim.y == 1 && gridDim.x > kFewRows) {
    wait_for_inputs(nullptr);
    for (int i = 0; i < p.terms; ++i) {
      prefetch_row(in + i * p.term_stride, p.width * (V == Variant::SumBf16 ? 2 : 4));
    }
    if (p.residual.data) prefetch_row(row_of(p.residual, row), 4 * p.width);
  }
  // The experts' products start no kernel before the router's logits are complete.
  const float* weights = V != Variant::Copy && p.routing.experts ? expert_weights : nullptr;
  if (weights) {
    if (threadIdx.x < 32) {
      const Choice choice = choose_experts(p.routing, row, p.routing.chosen);
      expert_weights[threadIdx.x] = expert_weight(p.routing, row, choice);
    }
    __syncthreads();
  }
  wait_for_inputs(stamp);

  const auto residual_at = [&](int column) {
    return p.residual.data ? load4<V>(row_of(p.residual, row), column, p.width) : float4{};
  };
  // With few rows a thread has one turn, and the time goes in waiting for one load after another.
  float4 residual = {}, gain = {}, operand_gain = {};
  if (first < padded) {
    residual = residual_at(first), gain = gain4(p.norm, first);
    operand_gain = gain4(operand.norm, first);
  }

  float factor = 1;
  if (p.norm.on) {
    float squares = 0;
    for (int column = first; column < padded; column += stride) {
      squares += squares_of(kept[column / 4] = activated<V>(p, in, row, column, weights));
    }
    factor = rms_factor(block_sum(squares, partial[0]), p.width, p.norm.epsilon);
  }
  float squares = 0;
  for (int column = first; column < padded; column += stride) {
    if (column != first) residual = residual_at(column), gain = gain4(p.norm, column);
    float4 y =
        p.norm.on ? kept[column / 4] * factor * gain : activated<V>(p, in, row, column, weights);
    y = (y + residual) * p.scale;
    if (p.out.floats.data && column < p.width) {  // whole buffers are padded to four columns
      *reinterpret_cast<float4*>(row_of(p.out.floats, row) + column) = y;
    }
    if (leaves_squares) {
      store_with_squares(operand, row, column, y, operand_gain);
    } else if (operand.norm.on) {
      squares += squares_of(kept[column / 4] = y);
    } else if (operand.data) {
      store_operand(operand, row, column, y);
    }
  }
  if (!operand.norm.on || leaves_squares) return;
  factor = rms_factor(block_sum(squares, partial[1]), p.width, operand.norm.epsilon);
  for (int column = first; column < padded; column += stride) {
    if (column != first) operand_gain = gain4(operand.norm, column);
    store_operand(operand, row, column, kept[column / 4] * factor * operand_gain);
  }
}

// The commonest map of many rows: terms join the residual stream, which is normalized into an
// operand. A thread asks for many of its inputs at once.
constexpr int kHeldFours = 4, kMostResidualThreads = 512;

template <Variant V>
__global__ void __launch_bounds__(kMostResidualThreads, 2)
    residual_kernel(const __grid_constant__ RowMap p, Stamp stamp) {
  __shared__ float partial[32];
  begin_kernel(stamp);
  const int row = blockIdx.x;
  const auto column = [&](int i) -> int { return (i * blockDim.x + threadIdx.x) * 4; };
  float4 y[kHeldFours], gains[kHeldFours];
  if (p.terms == 1 && !p.weights) {
#pragma unroll
    for (int i = 0; i < kHeldFours; ++i) {
      y[i] = load_term<V>(row_of(p.in, row), column(i), p.width) +
             load4<V>(row_of(p.residual, row), column(i), p.width);
    }
  } else {
    const float own = p.weights && lane_id() < p.terms ? p.weights[row * p.terms + lane_id()] : 1;
#pragma unroll
    for (int i = 0; i < kHeldFours; ++i)
      y[i] = load4<V>(row_of(p.residual, row), column(i), p.width);
    for (int term = 0; term < p.terms; ++term) {
      prefetch_row(row_of(p.in, row) + term * p.term_stride, p.width * (p.in.is_bf16 ? 2 : 4));
    }
#pragma unroll 2
    for (int term = 0; term < p.terms; ++term) {
      // An expert that another rank holds has no weight, and has written nothing.
      const float weight = __shfl_sync(kAllLanes, own, term);
#pragma unroll
      for (int i = 0; i < kHeldFours; ++i) {
        y[i] = y[i] + load_term<V>(row_of(p.in, row) + term * p.term_stride, column(i),
                                   weight != 0 ? p.width : 0) *
                          weight;
      }
    }
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kHeldFours; ++i) {
    if (column(i) >= p.width) continue;
    gains[i] = gain4(p.out.operand.norm, column(i));
    *reinterpret_cast<float4*>(row_of(p.out.floats, row) + column(i)) = y[i];
    squares += squares_of(y[i]);
  }
  const float factor = rms_factor(block_sum(squares, partial), p.width, p.out.operand.norm.epsilon);
#pragma unroll
  for (int i = 0; i < kHeldFours; ++i) {
    if (column(i) < p.width) store_operand(p.out.operand, row, column(i), y[i] * factor * gains[i]);
  }
}

bool only_joins_residual(const RowMap& map) {
  return (map.weights || !map.routing.experts) && !map.picks && !map.norm.on && map.scale == 1 &&
         map.residual.data && map.out.floats.data && map.out.operand.norm.on &&
         !map.out.operand.squares && map.width % kChunkColumns == 0 &&
         map.width <= 4 * kHeldFours * kMostResidualThreads;
}

// Likewise for a gate whose result is only an operand.
constexpr int kGateThreads = 256;

template <Variant V>
__global__ void __launch_bounds__(kGateThreads)
    gate_kernel(const __grid_constant__ RowMap p, Stamp stamp) {
  begin_kernel(stamp);
  const int row = blockIdx.x;
  const auto column = [&](int i) -> int {
    return ((blockIdx.y * kHeldFours + i) * kGateThreads + threadIdx.x) * 4;
  };
  float4 x[kHeldFours], ups[kHeldFours];
#pragma unroll
  for (int i = 0; i < kHeldFours; ++i) {
    x[i] = load_term<V>(row_of(p.in, row), column(i), p.width);
    ups[i] = load4<V>(row_of(p.up, row), column(i), p.width);
  }
#pragma unroll
  for (int i = 0; i < kHeldFours; ++i) {
    if (column(i) < p.width)
      store_operand(p.out.operand, row, column(i), gate(p.curve, x[i], ups[i]));
  }
}

bool only_gates(const Queue& queue, const RowMap& map, int rows) {
  return has_many_rows(queue, rows) && map.terms == 1 && map.up.data && !map.one_up && !map.picks &&
         !map.norm.on && map.scale == 1 && !map.residual.data && !map.out.floats.data &&
         !map.out.operand.norm.on && map.width % kChunkColumns == 0 && is_aligned(map.in) &&
         is_aligned(map.up);
}

Variant variant_for(const RowMap& map) {
  if (map.width % 4 || !is_aligned(map.in) || !is_aligned(map.residual) || map.up.data ||
      map.curve.kind != Curve::Kind::None) {
    return Variant::General;
  }
  if (map.in.is_bf16) return Variant::SumBf16;
  return map.terms > 1 || map.routing.experts || map.out.operand.squares ? Variant::Sum
                                                                         : Variant::Copy;
}

__global__ void splice_kernel(const RowSplice p, Stamp stamp) {
  begin_kernel(stamp);
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= p.width) return;
  float y = row_of(p.in, blockIdx.x)[column];
  if (const float* own = p.rows[blockIdx.x].spliced) y = own[p.first + column] + (p.adds ? y : 0);
  row_of(p.out, blockIdx.x)[column] = y;
}

__global__ void mean_kernel(const RowMean p, Stamp stamp) {
  begin_kernel(stamp);
  const RowInfo info = p.picks[blockIdx.x];
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= p.width) return;
  const int first = info.row - (info.position - info.first_position);
  const int count = info.end_position - info.first_position;
  float sum = 0;
#pragma unroll 16
  for (int i = 0; i < count; ++i) sum += row_of(p.in, first + i)[column];
  row_of(p.out, blockIdx.x)[column] = sum / static_cast<float>(count);
}

}  // namespace

bool can_read_bf16(const Queue& queue, const RowMap& map, int rows) {
  return variant_for(map) != Variant::General || only_gates(queue, map, rows);
}

void launch_row_map(Queue& queue, RowMap map, int rows, const char* name) {
  if (!multiplies_e4m3(queue, rows)) map.out.operand.scales = nullptr;
  const int padded = round_up(map.width, kChunkColumns);
  const bool whole_row = map.norm.on || (map.out.operand.norm.on && !map.out.operand.squares);
  const Variant variant = variant_for(map);
  const bool few = !has_many_rows(queue, rows);
  // After a wide product, which leaves no room beside it anyway, a row gets a multiprocessor.
  const bool alone = (variant == Variant::Sum || variant == Variant::SumBf16) &&
                     !map.routing.experts && rows <= queue.card().multiprocessors;
  const int most = !whole_row || !few ? 256 : alone ? 1024 : most_threads(variant);
  const int threads = std::min(round_up(padded / 4, 32), most);
  const int bytes = map.terms * (1 + map.gated) * (map.in.is_bf16 ? 2 : 4) +
                    4 * (!!map.up.data + !!map.residual.data + !!map.out.floats.data) +
                    (map.out.operand.scales ? 1
                     : map.out.operand.data ? 2
                                            : 0);
  const Work work{name, 1.0 * bytes * rows * map.width};
  if (only_gates(queue, map, rows)) {
    return queue.launch(
        map.in.is_bf16 ? gate_kernel<Variant::SumBf16> : gate_kernel<Variant::Copy>,
        {dim3(rows, ceil_div(map.width, 4 * kHeldFours * kGateThreads)), kGateThreads}, map, work);
  }
  if (!few && variant != Variant::General && only_joins_residual(map)) {
    return queue.launch(
        map.in.is_bf16 ? residual_kernel<Variant::SumBf16> : residual_kernel<Variant::Copy>,
        {dim3(rows), round_up(map.width / 4 / kHeldFours, 32)}, map, work);
  }
  queue.launch(variant == Variant::Copy      ? row_map_kernel<Variant::Copy>
               : variant == Variant::Sum     ? row_map_kernel<Variant::Sum>
               : variant == Variant::SumBf16 ? row_map_kernel<Variant::SumBf16>
                                             : row_map_kernel<Variant::General>,
               {dim3(rows, whole_row ? 1 : ceil_div(padded / 4, threads)), threads,
                whole_row ? padded * 4 : 0},
               map, work);
}

void launch_row_splice(Queue& queue, const RowSplice& splice, int rows) {
  queue.launch(splice_kernel, {dim3(rows, ceil_div(splice.width, 512)), 512}, splice,
               {"splice", 8.0 * rows * splice.width});
}

void launch_row_mean(Queue& queue, const RowMean& mean, int rows) {
  queue.launch(mean_kernel, {dim3(rows, ceil_div(mean.width, 128)), 128}, mean, {"pool"});
}

}  // namespace lanner::cuda
