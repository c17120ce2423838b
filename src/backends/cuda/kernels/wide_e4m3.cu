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
#include "backends/cuda/kernels/wide.cuh"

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

struct WideE4m3 {
  Product product;
  // Two blocks of a cluster take other rows with the same weights, and each fetches half of those.
  bool paired;
};

#ifdef LANNER_HOPPER
template <int Tiles>
struct Ring {
  E4m3Stage<Tiles>* stages;
  Barrier *full, *empty;
  bool paired;

  // A warp has read all that it needs of a stage.
  LANNER_DEVICE void release(int stage) const {
    if (!paired && lane_id() == 0) empty[stage].arrive();
    if (paired && lane_id() < 2) empty[stage].arrive_in(lane_id());
  }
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
      uint8_t* to = ring.stages[at.stage].weights[tile];
      if (!ring.paired) {
        copy_bulk(to, from, kTileBytes, ring.full[at.stage], policy);
      } else if (tile % 2 == blockIdx.x % 2) {
        copy_bulk_to_pair(to, from, kTileBytes, ring.full[at.stage]);
      }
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

template <int Tiles, bool BlockScales>
LANNER_DEVICE void multiply_stage(const Ring<Tiles>& ring, int at, int warp, bool is_last,
                                  Sums<Tiles>& sums) {
  const E4m3Stage<Tiles>& stage = ring.stages[at];
  const int row = warp * 16 + lane_id() / 4;
  const float input_scales[2] = {stage.input_scales[row], stage.input_scales[row + 8]};
  const auto weight_scales = [&](int tile, int parity) {
    return *reinterpret_cast<const float2*>(stage.weight_scales[tile][parity] + lane_id() % 4 * 2);
  };
  const uint64_t inputs = describe_matrix(stage.inputs + warp / 4 * 64 * kE4m3Columns, 1024);
  const uint64_t weights = describe_narrow_matrix(stage.weights, kTileBytes);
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
    wait_for_products<0>();
    pin(part);
    if (parity == 1 && !reads_on) ring.release(at);
#pragma unroll
    for (int i = 0; i < Tiles * 4; ++i) {
      float scale = input_scales[i / 2 % 2];
      if (BlockScales)
        scale *= i % 2 ? weight_scales(i / 4, parity).y : weight_scales(i / 4, parity).x;
      sums[parity][i] = fmaf(part[i], scale, sums[parity][i]);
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
  ring.release(at);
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
  float y[Tiles * 2], largest = 0;
#pragma unroll
  for (int i = 0; i < Tiles * 2; ++i) {
    const int at = i / 2 * 4 + r * 2 + i % 2;
    y[i] = sigmoid_gate(p.curve, sums[0][at], sums[1][at]);
    largest = fmaxf(largest, fabsf(y[i]));
  }
  if constexpr (Tiles == kE4m3GatedTiles) {
    if (out.scales) {
      const E4m3Scale scale(warp_max<4>(largest));
      if (!is_live) return;
      const int block = job.first_tile / Tiles;
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        const auto word = [&](int i) {
          const float* four = y + chunk * 16 + i * 4;
          return scale.round(four[0], four[1]) | scale.round(four[2], four[3]) << 16;
        };
        *reinterpret_cast<uint4*>(e4m3_byte(out, row, block, chunk * 64 + lane_id() % 4 * 16)) = {
            word(0), word(1), word(2), word(3)};
      }
      if (lane_id() % 4 == 0) out.scales[int64_t{block} * out.pitch + row] = scale.scale;
      return;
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
        multiply_stage<Tiles, BlockScales>(ring, at.stage, warp, left == 2, sums);
      } else {
        ring.release(at.stage);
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
    wide_e4m3_kernel(const __grid_constant__ WideE4m3 arguments, Stamp stamp) {
#ifdef LANNER_HOPPER
  const Product& p = arguments.product;
  extern __shared__ uint8_t memory[];
  __shared__ Barrier full[kStages<Tiles>], empty[kStages<Tiles>];
  const Ring<Tiles> ring{reinterpret_cast<E4m3Stage<Tiles>*>(align_for_swizzle(memory)), full,
                         empty, arguments.paired};
  if (threadIdx.x < kStages<Tiles>) {
    full[threadIdx.x].init(Tiles + 1);
    empty[threadIdx.x].init(kWarpgroups * 4 * (1 + ring.paired));
    fence_shared_writes();
  }
  const int warp = warp_id();
  __syncthreads();
  if (ring.paired) meet_cluster();
  if (p.kind != Product::Kind::Plain) wait_for_inputs(stamp);  // the experts' jobs are an input
  if (warp < kWarpgroups * 4) {
    take_registers<232>();
    consume<Tiles, BlockScales>(p, ring, warp, stamp);
    if (ring.paired) meet_cluster();  // the other block still signals this one
    return;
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
  // WideJobs then gives neighbours the same weights.
  const bool paired = p.kind == Product::Kind::Plain && p.splits == 1 && p.row_tiles() % 2 == 0;
  const int cluster = paired ? 2 : 1;
  queue.launch(block_scales ? wide_e4m3_kernel<Tiles, true> : wide_e4m3_kernel<Tiles, false>,
               {.blocks = dim3(std::min(jobs, queue.card().multiprocessors / cluster * cluster)),
                .threads = (kWarpgroups + 1) * 128,
                .shared_bytes = kStages<Tiles> * static_cast<int>(sizeof(E4m3Stage<Tiles>)) + 1024,
                .cluster = cluster},
               WideE4m3{p, paired}, work);
}

}  // namespace

void launch_wide_e4m3(Queue& queue, const Product& p, const Work& work) {
  (p.weight_tiles == 16   ? launch_shape<16>
   : p.weight_tiles == 12 ? launch_shape<12>
                          : launch_shape<8>)(queue, p, work);
}

}  // namespace lanner::cuda
