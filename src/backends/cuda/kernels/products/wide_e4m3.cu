// The product of FP8 weights and FP8 inputs on Hopper, for prefill and large batches. Bound by the
// tensor cores, at twice their rate for bf16.
//
// Blocks stay resident and loop over jobs, with a ring as in wide_hopper.cu. Each of two warpgroups
// takes 64 of the job's rows, and multiplies them by the even rows of the weights' tiles and then
// by the odd ones, so a thread ends up with a gate and its up. The tensor cores keep few bits in
// their FP8 sums, so every 128 columns the sums move to float32 registers, with their scales. One
// warpgroup does that while the other has the tensor cores.

#include <algorithm>

#include "backends/cuda/kernels/e4m3.cuh"
#include "backends/cuda/kernels/hopper.cuh"
#include "backends/cuda/kernels/products/wide.cuh"

namespace lanner::cuda {
namespace {

constexpr int kWarpgroups = kE4m3TileRows / 64, kTileBytes = kTileRows * kE4m3Columns;

template <int Tiles>
struct alignas(1024) E4m3Stage {
  uint8_t inputs[kE4m3TileRows * kE4m3Columns];
  uint8_t weights[Tiles][kTileBytes];
  float input_scales[kE4m3TileRows];
  float weight_scales[Tiles][2][8];
};

template <int Tiles>
constexpr int kStages = 212 * 1024 / sizeof(E4m3Stage<Tiles>);

#ifdef LANNER_HOPPER
template <int Tiles>
struct Ring {
  E4m3Stage<Tiles>* stages;
  Barrier *full, *empty;
};

// Three warps copy the weights' tiles, starting before the inputs exist.
template <int Tiles>
LANNER_DEVICE void copy_weights(const Product& p, const Ring<Tiles>& ring, int tile) {
  const WideJobs jobs(p);
  const bool read_once = p.rows <= p.tile_rows * std::max(p.routing.held, 1);
  const uint64_t policy = read_once ? evict_first() : evict_normally();
  Cursor at;
  for (int index = blockIdx.x; index < jobs.count(); index += gridDim.x) {
    const WideJob job = jobs[index];
    const uint8_t* from = job.weights(p, tile, kTileBytes / 2);
    for (int left = job.chunks; left > 0; left -= 2, from += kTileBytes) {
      if (at.stage == 2) wait_for_inputs(nullptr);
      ring.empty[at.stage].wait(at.parity ^ 1);
      ring.full[at.stage].arrive_expecting(kTileBytes);
      copy_bulk(ring.stages[at.stage].weights[tile], from, kTileBytes, ring.full[at.stage], policy);
      at.advance(kStages<Tiles>);
    }
  }
}

// Weights with one scale for each row get it only with a job's last stage.
template <int Tiles, bool BlockScales>
LANNER_DEVICE void copy_inputs_and_scales(const Product& p, const Ring<Tiles>& ring) {
  const WideJobs jobs(p);
  Cursor at;
  for (int index = blockIdx.x; index < jobs.count(); index += gridDim.x) {
    const WideJob job = jobs[index];
    const Matrix& part = *job.part;
    const int stride = part.tiles * kTileRows, end = (job.first_chunk + job.chunks) / 2;
    const uint32_t* scales = part.block_scales + job.first_tile * kTileRows +
                             int64_t{job.expert} * part.packing.blocks(p.chunks()) * stride;
    const int input_bytes = job.rows * kE4m3Columns, scale_bytes = round_up(job.rows, 4) * 4;
    const int weight_scale_bytes = min(Tiles, part.tiles - job.first_tile) * kTileRows * 4;
    wait_for_inputs(nullptr);
    for (int block = job.first_chunk / 2; block < end; ++block) {
      E4m3Stage<Tiles>& stage = ring.stages[at.stage];
      Barrier& full = ring.full[at.stage];
      const bool scaled = BlockScales || block == end - 1;
      const int64_t row = int64_t{block} * p.in.pitch + job.first_row;
      ring.empty[at.stage].wait(at.parity ^ 1);
      full.arrive_expecting(input_bytes + scale_bytes + (scaled ? weight_scale_bytes : 0));
      copy_bulk(stage.inputs, p.in.data + row * kE4m3Columns / 2, input_bytes, full);
      copy_bulk(stage.input_scales, p.in.scales + row, scale_bytes, full);
      if (scaled) {
        copy_bulk(stage.weight_scales,
                  scales + (block * kE4m3Columns >> part.packing.block_shift) * stride,
                  weight_scale_bytes, full);
      }
      at.advance(kStages<Tiles>);
    }
  }
}

// sums[parity][4 * tile + 2 * r + e] is for the thread's input row r, and for row
// 4 * (lane % 4) + 2 * e + parity of the tile.
template <int Tiles>
using Sums = float[2][Tiles * 4];

// Whether the rows of one parity have one scale in each eight tiles. So they do in a checkpoint
// with a scale for each 128 x 128 weights, and that halves the work on the sums.
template <int Tiles>
LANNER_DEVICE bool has_few_scales(const E4m3Stage<Tiles>& stage) {
  if (Tiles % 8 != 0) return false;
  bool same = true;
#pragma unroll
  for (int tile = 0; tile < Tiles; tile += 8) {
    const float4 four = reinterpret_cast<const float4*>(stage.weight_scales[tile])[lane_id()];
    const float first = stage.weight_scales[tile][lane_id() / 2 % 2][0];
    same &= (four.x == first) & (four.y == first) & (four.z == first) & (four.w == first);
  }
  return __all_sync(kAllLanes, same);
}

template <int Tiles, bool BlockScales>
LANNER_DEVICE void multiply_stage(const E4m3Stage<Tiles>& stage, int warp, Barrier& empty,
                                  bool is_last, Sums<Tiles>& sums) {
  const int row = warp * 16 + lane_id() / 4;
  const float input_scales[2] = {stage.input_scales[row], stage.input_scales[row + 8]};
  const auto weight_scales = [&](int tile, int parity) {
    return *reinterpret_cast<const float2*>(stage.weight_scales[tile][parity] + lane_id() % 4 * 2);
  };
  const uint64_t inputs = describe_matrix(stage.inputs + warp / 4 * 64 * kE4m3Columns, 1024);
  const uint64_t weights = describe_narrow_matrix(stage.weights, kTileBytes);
  bool few_scales = false;
  const bool reads_on = BlockScales || is_last;
#pragma unroll
  for (int parity = 0; parity < 2; ++parity) {
    float part[Tiles * 4];
    begin_products();
    wgmma_e4m3<false>(part, inputs, weights + parity * 32);
#pragma unroll
    for (int step = 1; step < 4; ++step) {
      wgmma_e4m3<true>(part, inputs + step * 2,
                       weights + step / 2 * 64 + parity * 32 + step % 2 * 2);
    }
    commit_products();
    if (BlockScales && parity == 0) few_scales = has_few_scales(stage);
    wait_for_products<0>();
    pin(part);
    if (parity == 1 && !reads_on && lane_id() == 0) empty.arrive();
    const auto add_scaled = [&](auto weight_scale) {
#pragma unroll
      for (int i = 0; i < Tiles * 4; ++i) {
        const float scale = input_scales[i / 2 % 2] * weight_scale(i / 4, i % 2);
        sums[parity][i] = fmaf(part[i], scale, sums[parity][i]);
      }
    };
    if constexpr (!BlockScales) {
      add_scaled([](int, int) { return 1.0F; });
    } else if (few_scales) {
      add_scaled([&](int tile, int) { return stage.weight_scales[tile / 8 * 8][parity][0]; });
    } else {
      add_scaled([&](int tile, int second) {
        return second ? weight_scales(tile, parity).y : weight_scales(tile, parity).x;
      });
    }
    pin(sums[parity]);
  }
  if (!reads_on) return;
  if constexpr (!BlockScales) {
#pragma unroll
    for (int i = 0; i < Tiles * 8; i += 2) {
      float* two = sums[i / (Tiles * 4)] + i % (Tiles * 4);
      const float2 scales = weight_scales(i / 4 % Tiles, i / (Tiles * 4));
      two[0] *= scales.x, two[1] *= scales.y;
    }
  }
  __syncwarp();
  if (lane_id() == 0) empty.arrive();
}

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

// Of the thread's input row `r`, which is row `row` of the job.
template <int Tiles>
LANNER_DEVICE void store_gated(const Product& p, const WideJob& job, int r, int row,
                               const Sums<Tiles>& sums) {
  const Operand& out = p.out.operand;
  const bool is_live = row < job.rows;
  row += job.first_row;
  float y[Tiles * 2];
#pragma unroll
  for (int i = 0; i < Tiles * 2; ++i) {
    const int at = i / 2 * 4 + r * 2 + i % 2;
    y[i] = sigmoid_gate(p.curve, sums[0][at], sums[1][at]);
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
    if (p.sums_in_bf16) {
      reinterpret_cast<uint2*>(out)[column / 4] = {to_bf16_pair(y.x, y.y), to_bf16_pair(y.z, y.w)};
    } else {
      reinterpret_cast<float4*>(out)[column / 4] = y;
    }
  }
}

template <int Tiles, bool BlockScales>
LANNER_DEVICE void consume(const Product& p, const Ring<Tiles>& ring, int warp, Stamp stamp) {
  const WideJobs jobs(p);
  Cursor at;
  for (int index = blockIdx.x; index < jobs.count(); index += gridDim.x) {
    const WideJob job = jobs[index];
    if (index == blockIdx.x) {
      wait_for_inputs(stamp);
      let_next_kernel_start();
    }
    const bool has_rows = warp / 4 * 64 < job.rows;
    Sums<Tiles> sums = {};
#pragma unroll 1
    for (int left = job.chunks; left > 0; left -= 2) {
      ring.full[at.stage].wait(at.parity);
      if (has_rows) {
        multiply_stage<Tiles, BlockScales>(ring.stages[at.stage], warp, ring.empty[at.stage],
                                           left == 2, sums);
      } else if (lane_id() == 0) {
        ring.empty[at.stage].arrive();
      }
      at.advance(kStages<Tiles>);
    }
    if (!has_rows) continue;
    add_bias<Tiles>(job, sums);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = warp * 16 + lane_id() / 4 + r * 8;
      p.gated ? store_gated<Tiles>(p, job, r, row, sums) : store_plain<Tiles>(p, job, r, row, sums);
    }
  }
}
#endif

template <int Tiles, bool BlockScales>
__global__ void __launch_bounds__((kWarpgroups + 1) * 128, 1)
    wide_e4m3_kernel(const __grid_constant__ Product p, Stamp stamp) {
#ifdef LANNER_HOPPER
  extern __shared__ uint8_t memory[];
  __shared__ Barrier full[kStages<Tiles>], empty[kStages<Tiles>];
  const Ring<Tiles> ring{reinterpret_cast<E4m3Stage<Tiles>*>(align_for_swizzle(memory)), full,
                         empty};
  if (threadIdx.x < kStages<Tiles>) {
    full[threadIdx.x].init(Tiles + 1);
    empty[threadIdx.x].init(kWarpgroups * 4);
    fence_shared_writes();
  }
  const int warp = warp_id();
  __syncthreads();
  if (p.kind != Product::Kind::Plain) wait_for_inputs(stamp);  // the experts' jobs are an input
  if (warp < kWarpgroups * 4) {
    take_registers<232>();
    return consume<Tiles, BlockScales>(p, ring, warp, stamp);
  }
  give_up_registers<40>();
  if (const int own = warp - kWarpgroups * 4, tile = lane_id() * 3 + own; own == 3) {
    if (lane_id() == 0) copy_inputs_and_scales<Tiles, BlockScales>(p, ring);
  } else if (tile < Tiles) {
    copy_weights<Tiles>(p, ring, tile);
  }
#endif
}

template <int Tiles>
void launch_shape(Queue& queue, const Product& p, const Work& work) {
  const bool block_scales = std::ranges::any_of(
      p.matrices(), [&](const Matrix& part) { return part.packing.blocks(p.chunks()) > 1; });
  const int jobs = p.row_tiles() * p.blocks(Tiles) * p.splits;
  queue.launch(block_scales ? wide_e4m3_kernel<Tiles, true> : wide_e4m3_kernel<Tiles, false>,
               {dim3(std::min(jobs, queue.card().multiprocessors)), (kWarpgroups + 1) * 128,
                kStages<Tiles> * static_cast<int>(sizeof(E4m3Stage<Tiles>)) + 1024},
               p, work);
}

}  // namespace

void launch_wide_e4m3(Queue& queue, const Product& p, const Work& work) {
  (p.weight_tiles == 16   ? launch_shape<16>
   : p.weight_tiles == 12 ? launch_shape<12>
                          : launch_shape<8>)(queue, p, work);
}

}  // namespace lanner::cuda
