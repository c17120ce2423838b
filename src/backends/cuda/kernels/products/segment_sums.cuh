#pragma once

#include "backends/cuda/kernels/products/product.h"
#include "backends/cuda/kernels/values.cuh"

// From the sums of a product's segments to its results. Two kernels share this, and so their bits.

namespace lanner::cuda {

// The rows of one block.
struct RowTile {
  int expert = 0, first = 0, count = 0;

  LANNER_DEVICE int assignment(const Product& p, int i) const {
    return p.order.tiles ? __ldcg(p.order.assignment_of + first + i) : first + i;
  }
  LANNER_DEVICE int input_row(const Product& p, int i) const {
    return p.kind == Product::Kind::ExpertsIn ? assignment(p, i) / p.routing.per_row() : first + i;
  }
  LANNER_DEVICE int output_row(const Product& p, int i) const {
    return p.kind == Product::Kind::ExpertsOut ? assignment(p, i) : first + i;
  }
};

// A warp finds the norm's factor for some rows, from the squares that the operand's writer left.
// A kernel that has not waited for its inputs must go `PastL1`, which may have older ones.
template <bool PastL1 = false, int Count>
LANNER_DEVICE void find_factors(const Operand& in, int first_row, float (&factors)[Count]) {
  const int chunks = ceil_div(in.width, kChunkColumns);
  float sums[Count] = {};
#pragma unroll 1
  for (int chunk = lane_id(); chunk < chunks; chunk += 64) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float4* squares =
          reinterpret_cast<const float4*>(in.squares) + int64_t{first_row + i} * chunks;
      const auto load = [&](int at) { return PastL1 ? __ldcg(squares + at) : squares[at]; };
      const float4 a = load(chunk), b = chunk + 32 < chunks ? load(chunk + 32) : float4{};
      sums[i] += ((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w));
    }
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    factors[i] = rms_factor(warp_sum(sums[i]), in.width, in.norm.epsilon);
  }
}

template <bool PastL1 = false>
LANNER_DEVICE float find_factor(const Operand& in, int row) {
  float factor[1];
  find_factors<PastL1>(in, row, factor);
  return factor[0];
}

// Two neighbouring outputs of one row; eight lanes have a tile's. Padding comes out as zero, since
// its weights and biases are zero.
class OutputPair {
 public:
  LANNER_DEVICE OutputPair(const Product& p, const Matrix& part, const RowTile& rows,
                           int first_tile, int tiles, int index)
      : tile_(index / 8 % tiles), row_(index / 8 / tiles) {
    column_ = (first_tile + tile_) * kTileRows + index % 8 * 2;
    if (row_ >= rows.count || first_tile + tile_ >= part.tiles) row_ = -1;
    if (row_ < 0) return;
    if (part.bias && p.kind != Product::Kind::ExpertsMixed) {
      bias_ = *reinterpret_cast<const float2*>(part.bias + rows.expert * part.tiles * kTileRows +
                                               column_);
    }
    if (p.out.operand.norm.gain) {
      gain_ = *reinterpret_cast<const float2*>(p.out.operand.norm.gain + column_);
    }
  }

  LANNER_DEVICE void fetch_inputs(const Product& p, const RowTile& rows) {
    const Floats& extra = p.up.data ? p.up : p.residual;
    if (row_ < 0 || !extra.data) return;
    const float* in = row_of(extra, rows.first + row_) + column_;
    if (column_ < p.parts[0].rows) extra_.x = in[0];
    if (column_ + 1 < p.parts[0].rows) extra_.y = in[1];
  }

  // sum_of(segment, tile, row, column) and factor_of(row) count tiles and rows from the block's.
  template <class SumOf, class FactorOf>
  LANNER_DEVICE void finish(const Product& p, const Matrix& part, const RowTile& rows, int segments,
                            SumOf sum_of, FactorOf factor_of) const {
    if (row_ < 0) return;
    float2 y = {0, 0};
#pragma unroll
    for (int i = 0; i < kMaxSegments; ++i) {
      const float2 two = i < segments ? sum_of(i, tile_, row_, column_) : float2{};
      y = {y.x + two.x, y.y + two.y};
    }
    const float factor = p.in.squares ? factor_of(row_) : 1;
    y = {fmaf(y.x, factor, bias_.x), fmaf(y.y, factor, bias_.y)};
    const int row = rows.output_row(p, row_);
    if (p.gated) return store_gated(p, part, row, gate(p.curve, y.x, y.y));
    if (p.up.data) {
      y = {gate(p.curve, y.x, extra_.x), gate(p.curve, y.y, extra_.y)};
    } else if (p.curve.kind != Curve::Kind::None) {
      y = {activate(p.curve, y.x, column_, part.rows),
           activate(p.curve, y.y, column_ + 1, part.rows)};
    } else {
      y = {y.x + extra_.x, y.y + extra_.y};
    }
    store(p, part, row, y);
  }

 private:
  LANNER_DEVICE void store_gated(const Product& p, const Matrix& part, int row, float y) const {
    if (p.out.operand.data) *element_of(p.out.operand, row, column_ / 2) = to_bf16_pair(y, 0);
    if (p.out.floats.data && column_ < part.rows) row_of(p.out.floats, row)[column_ / 2] = y;
  }

  LANNER_DEVICE void store(const Product& p, const Matrix& part, int row, float2 y) const {
    if (p.out.floats.data) {
      float* out = row_of(p.out.floats, row) + part.first_column + column_;
      if (column_ < part.rows) out[0] = y.x;
      if (column_ + 1 < part.rows) out[1] = y.y;
    }
    const Operand& operand = p.out.operand;
    if (!operand.data) return;
    *reinterpret_cast<uint32_t*>(element_of(operand, row, column_)) =
        to_bf16_pair(y.x * gain_.x, y.y * gain_.y);
    if (!operand.squares) return;
    float sum = fmaf(y.x, y.x, y.y * y.y);
#pragma unroll
    for (int step = 1; step < 8; step *= 2) {
      sum += __shfl_xor_sync(0xffU << lane_id() / 8 * 8, sum, step);
    }
    if (lane_id() % 8 == 0) operand.squares[row * part.tiles + column_ / kTileRows] = sum;
  }

  int tile_, row_, column_;
  float2 bias_ = {0, 0}, gain_ = {1, 1}, extra_ = {0, 0};
};

}  // namespace lanner::cuda
