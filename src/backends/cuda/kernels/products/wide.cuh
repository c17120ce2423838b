#pragma once

#include "backends/cuda/kernels/products/product.h"
#include "backends/cuda/kernels/values.cuh"
#include "backends/cuda/kernels/weights/chunk.cuh"

// What the two wide products share: which job a block does, and how its sums are stored.

namespace lanner::cuda {

struct WideJob {
  const Matrix* part;
  int first_tile;  // within the part and expert
  int expert, first_row, rows;
  int split, first_chunk, chunks;
  bool shares;  // with the other jobs of its cluster

  // Tiles past the part's end repeat its last, and their sums are dropped.
  LANNER_DEVICE ChunkRange range(const Product& p, int tile, int tiles = 1) const {
    return {expert, min(first_tile + tile, part->tiles - tiles), first_chunk, chunks, p.chunks()};
  }
  LANNER_DEVICE const uint8_t* weights(const Product& p, int tile, int chunk_bytes) const {
    const int64_t index = expert * part->tiles + range(p, tile).tile;
    return part->data + (index * p.chunks() + first_chunk) * chunk_bytes;
  }
  LANNER_DEVICE const uint16_t* inputs(const Product& p, int chunk) const {
    return p.in.data + (int64_t{first_chunk + chunk} * p.in.pitch + first_row) * kChunkColumns;
  }
};

// The int8 product has no clusters, and loses 4% to the registers that their arithmetic takes.
template <bool InClusters = true>
class WideJobs {
 public:
  LANNER_DEVICE explicit WideJobs(const Product& p)
      : p_(p),
        row_tiles_(p.order.tiles ? *p.order.tile_count : p.row_tiles()),
        blocks_(p.blocks(p.weight_tiles)) {}

  // The last job is repeated to fill its cluster.
  LANNER_DEVICE int count() const { return (distinct() + cluster() - 1) & -cluster(); }

  LANNER_DEVICE WideJob operator[](int index) const {
    WideJob job;
    const int in_cluster = index & (cluster() - 1);
    job.shares = cluster() > 1 && index - in_cluster + cluster() <= distinct();
    index = min(index, distinct() - 1);
    job.split = index % p_.splits;
    index /= p_.splits;
    job.first_chunk = p_.segment_start(job.split, p_.splits);
    job.chunks = p_.segment_start(job.split + 1, p_.splits) - job.first_chunk;

    const int band_start = index / (p_.band * blocks_) * p_.band,
              band = min(p_.band, row_tiles_ - band_start);
    const int within = index - band_start * blocks_;
    int column = within / band, row_tile = within % band;
    if (!InClusters || !p_.shares_inputs) {
      job.shares &= in_cluster ? row_tile > 0 : row_tile + 1 < band;
    } else if (column < blocks_ / 2 * 2) {
      row_tile = (column % 2 * band + row_tile) / 2, column = column / 2 * 2 + in_cluster;
    } else {
      job.shares = false;
    }
    row_tile += band_start;
    job.first_tile = column * p_.weight_tiles;
    if (p_.order.tiles) {
      const ExpertTile tile = p_.order.tiles[row_tile];
      job.expert = tile.expert, job.first_row = tile.first_slot, job.rows = tile.slots;
      job.part = &p_.find_expert(job.expert);
    } else {
      job.part = &p_.find_part(job.first_tile, p_.weight_tiles);
      job.expert = 0, job.first_row = row_tile * p_.tile_rows;
      job.rows = min(p_.tile_rows, p_.rows - job.first_row);
    }
    return job;
  }

 private:
  LANNER_DEVICE int cluster() const { return InClusters ? p_.cluster : 1; }
  LANNER_DEVICE int distinct() const { return row_tiles_ * blocks_ * p_.splits; }

  const Product& p_;
  int row_tiles_, blocks_;
};

// For blocks that stay and loop over jobs.
inline Grid resident_grid(const Queue& queue, const Product& p, int threads, int shared_bytes) {
  const int jobs = p.row_tiles() * p.blocks(p.weight_tiles) * p.splits;
  const int clusters = std::min(ceil_div(jobs, p.cluster), queue.multiprocessors() / p.cluster);
  return {.blocks = dim3(clusters * p.cluster),
          .threads = threads,
          .shared_bytes = shared_bytes,
          .cluster = p.cluster};
}

// A warp stores one tile's sums for `Rows` rows, from the job's row `first`. If there are
// `factors`, each row's sums are multiplied by its own.
template <int Rows>
LANNER_DEVICE void store_wide(const Product& p, const WideJob& job, int tile, int first,
                              const float (&sums)[Rows / 2], const float* factors = nullptr) {
  const Matrix& part = *job.part;
  if (job.first_tile + tile >= part.tiles) return;
  const int column = (job.first_tile + tile) * kTileRows + lane_id() / 4 * 2;
  float2 bias = {0, 0};
  if (part.bias && job.split == 0) {
    bias =
        *reinterpret_cast<const float2*>(part.bias + job.expert * part.tiles * kTileRows + column);
  }
  const float restore = part.packing.sum_factor;
  first += lane_id() % 4 * 2;
  const int base = job.first_row + first, live = job.rows - first;
  // Calls store(row relative to `base`, the two outputs).
  const auto for_each_row = [&](auto store) {
#pragma unroll
    for (int i = 0; i < Rows / 4; ++i) {
      const int row = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
      if (row >= live) continue;
      const float factor = factors ? factors[base + row] * restore : restore;
      store(row, float2{fmaf(sums[at], factor, bias.x), fmaf(sums[at + 2], factor, bias.y)});
    }
  };

  if (p.gated) {
    // Rows 8 apart have the same swizzle.
    uint16_t* out[2] = {element_of(p.out.operand, base, column / 2),
                        element_of(p.out.operand, base + 1, column / 2)};
    const Curve curve = p.curve;
    for_each_row([&](int row, float2 y) {
      out[row % 2][row / 8 * 8 * kChunkColumns] = to_bf16_pair(sigmoid_gate(curve, y.x, y.y), 0);
    });
    return;
  }
  if (p.out.operand.data) {  // either curve leaves the padding zero
    uint16_t* out[2] = {element_of(p.out.operand, base, column),
                        element_of(p.out.operand, base + 1, column)};
    const Curve curve = p.curve;
    const auto curved = [&](float x) {
      return curve.kind == Curve::Kind::Sigmoid ? sigmoid_curve(curve, x) : fmaxf(x, 0) * x;
    };
    for_each_row([&](int row, float2 y) {
      *reinterpret_cast<uint32_t*>(out[row % 2] + row / 8 * 8 * kChunkColumns) =
          to_bf16_pair(curved(y.x), curved(y.y));
    });
    return;
  }
  if (column >= part.rows) return;
  float* out = p.out.floats.data + job.split * p.split_stride + part.first_column + column;
  const int64_t stride = p.out.floats.stride;
  if (p.kind == Product::Kind::ExpertsOut) {  // its rows are padded, so a pair always fits
    const int* assignments = p.order.assignment_of + base;
    for_each_row([&](int row, float2 y) {
      *reinterpret_cast<float2*>(out + __ldg(assignments + row) * stride) = y;
    });
    return;
  }
  out += base * stride;
  const bool both = column + 1 < part.rows;
  if (both && part.first_column % 2 == 0) {
    for_each_row([&](int row, float2 y) { *reinterpret_cast<float2*>(out + row * stride) = y; });
  } else {
    for_each_row([&](int row, float2 y) {
      out[row * stride] = y.x;
      if (both) out[row * stride + 1] = y.y;
    });
  }
}

}  // namespace lanner::cuda
