#pragma once

#include "backends/cuda/kernels/e4m3.cuh"
#include "backends/cuda/kernels/hopper.cuh"
#include "backends/cuda/kernels/products/wide.cuh"

// How a warp of wide_e4m3.cu stores its sums at the end of a job.

namespace lanner::cuda {

// sums[parity][4 * tile + 2 * r + e] is for the thread's input row r, and for row
// 4 * (lane % 4) + 2 * e + parity of the tile.
template <int Tiles>
using Sums = float[2][Tiles * 4];

// A row of results in bf16, on its way out. The padding puts rows in different banks.
template <int Tiles>
struct StagedRow {
  uint2 fours[Tiles * kTileRows / 4 + 4];
};

#ifdef LANNER_HOPPER
template <int Tiles>
LANNER_DEVICE void add_bias(const WideJob& job, Sums<Tiles>& sums) {
  const Matrix& part = *job.part;
  if (!part.bias || job.split > 0) return;
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    const int index = job.expert * part.tiles + min(job.first_tile + tile, part.tiles - 1);
    const float4 bias =
        __ldg(reinterpret_cast<const float4*>(part.bias) + index * 4 + lane_id() % 4);
#pragma unroll
    for (int at = 4 * tile; at < 4 * tile + 4; at += 2) {
      sums[0][at] += bias.x, sums[1][at] += bias.y;
      sums[0][at + 1] += bias.z, sums[1][at + 1] += bias.w;
    }
  }
}

// In a third of the instructions of sigmoid_gate(), and good to about ten bits.
LANNER_DEVICE float rough_silu(float x) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x / 2));
  return fmaf(x / 2, tanh, x / 2);
}

// Of the thread's input row `r`, which is row `row` of the job.
template <int Tiles>
LANNER_DEVICE void store_gated(const Product& p, const WideJob& job, int r, int row,
                               const Sums<Tiles>& sums) {
  const Operand& out = p.out.operand;
  const bool is_live = row < job.rows;
  row += job.first_row;
  float y[Tiles * 2];
  const auto apply = [&](auto gate) {
#pragma unroll
    for (int i = 0; i < Tiles * 2; ++i) {
      const int at = i / 2 * 4 + r * 2 + i % 2;
      y[i] = gate(sums[0][at], sums[1][at]);
    }
  };
  if (out.scales && p.curve.is_silu()) {
    apply([](float x, float up) { return rough_silu(x) * up; });
  } else {
    apply([&](float x, float up) { return sigmoid_gate(p.curve, x, up); });
  }
  if constexpr (Tiles == kE4m3GatedTiles) {
    if (out.scales) {
      return store_e4m3_pairs(out, row, job.first_tile / Tiles, is_live,
                              [&](int i) { return float2{y[2 * i], y[2 * i + 1]}; });
    }
  }
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    if (!is_live || job.first_tile + tile >= job.part->tiles) continue;
    const int column = (job.first_tile + tile) * 8 + lane_id() % 4 * 2;
    *reinterpret_cast<uint32_t*>(element_of(out, row, column)) =
        to_bf16_pair(y[2 * tile], y[2 * tile + 1]);
  }
}

template <int Tiles>
LANNER_DEVICE void store_plain(const Product& p, const WideJob& job, int r, int row,
                               const Sums<Tiles>& sums) {
  if (row >= job.rows) return;
  row += job.first_row;
  if (p.kind == Product::Kind::ExpertsOut) row = __ldg(p.order.assignment_of + row);
  float* out = row_of(p.out.floats, row) + job.split * p.split_stride;
  const int first = job.first_tile * kTileRows + lane_id() % 4 * 4;
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    if (first + tile * kTileRows >= job.part->rows) break;
    const int at = tile * 4 + r * 2, column = job.part->first_column + first + tile * kTileRows;
    const float4 y = {sums[0][at], sums[1][at], sums[0][at + 1], sums[1][at + 1]};
    if (p.out.floats.is_bf16) {
      reinterpret_cast<uint2*>(out)[column / 4] = {to_bf16_pair(y.x, y.y), to_bf16_pair(y.z, y.w)};
    } else {
      reinterpret_cast<float4*>(out)[column / 4] = y;
    }
  }
}

// The copy engine takes the warp's 16 rows, a lane giving it each, while the next job starts.
// Stored directly, they would wait for every other block's.
template <int Tiles>
LANNER_DEVICE void store_staged(const Product& p, const WideJob& job, int out_row,
                                StagedRow<Tiles>* rows, const Sums<Tiles>& sums) {
  wait_for_bulk_reads();
  __syncwarp();
#pragma unroll
  for (int at = 0; at < Tiles * 4; at += 2) {
    rows[lane_id() / 4 + at / 2 % 2 * 8].fours[at / 4 * 4 + lane_id() % 4] = {
        to_bf16_pair(sums[0][at], sums[1][at]), to_bf16_pair(sums[0][at + 1], sums[1][at + 1])};
  }
  fence_shared_writes();
  __syncwarp();
  if (out_row < 0) return;
  const int first = job.first_tile * kTileRows;
  auto* out =
      reinterpret_cast<uint16_t*>(row_of(p.out.floats, out_row) + job.split * p.split_stride);
  store_bulk(out + job.part->first_column + first, rows + lane_id(),
             2 * min(Tiles * kTileRows, job.part->rows - first));
}
#endif

}  // namespace lanner::cuda
