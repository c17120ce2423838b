// The product of FP8 weights and FP8 inputs on Hopper, for prefill and large batches. Bound by the
// tensor cores, at twice their rate for bf16.
//
// Blocks stay resident and loop over jobs, with a ring as in wide_hopper.cu. Each of two warpgroups
// takes 64 of the job's rows, and multiplies them by the even rows of the weights' tiles and then
// by the odd ones, so a thread ends up with a gate and its up. The tensor cores keep few bits in
// their FP8 sums, so every 128 columns the sums move to float32 registers, with their scales. One
// warpgroup does that while the other has the tensor cores. Two blocks whose jobs have the same
// weights fetch them together.

#include <algorithm>

#include "backends/cuda/kernels/products/e4m3_results.cuh"

namespace lanner::cuda {
namespace {

constexpr int kWarpgroups = kE4m3TileRows / 64, kTileBytes = kTileRows * kE4m3Columns;

template <int Tiles>
struct alignas(1024) E4m3Stage {
  uint8_t inputs[kE4m3TileRows * kE4m3Columns];
  uint8_t weights[Tiles][kTileBytes];
  float input_scales[kE4m3TileRows];
  float weight_scales[Tiles][2][8];

  LANNER_DEVICE float2 own_weight_scales(int tile, int parity) const {
    return *reinterpret_cast<const float2*>(weight_scales[tile][parity] + lane_id() % 4 * 2);
  }
};

constexpr int kMaxStages = 6;

struct Arguments {
  Product product;
  int stages;
  bool stages_results;  // after the ring, a StagedRow for each row of a job
};

#ifdef LANNER_HOPPER
template <int Tiles>
struct Ring {
  E4m3Stage<Tiles>* stages;
  int count;
  Barrier *full, *empty;
  WideJob* jobs;  // with a job's first stage, since finding it would hold up the tensor cores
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
      if (!job.shares) {
        copy_bulk(to, from, kTileBytes, ring.full[at.stage], policy);
      } else if (tile % 2 == blockIdx.x % 2) {
        copy_bulk_to_pair(to, from, kTileBytes, ring.full[at.stage], policy);
      }
      at.advance(ring.count);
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
      if (block == job.first_chunk / 2) ring.jobs[at.stage] = job;
      full.arrive_expecting(input_bytes + scale_bytes + (scaled ? weight_scale_bytes : 0));
      copy_bulk(stage.inputs, p.in.data + row * kE4m3Columns / 2, input_bytes, full);
      copy_bulk(stage.input_scales, p.in.scales + row, scale_bytes, full);
      if (scaled) {
        copy_bulk(stage.weight_scales,
                  scales + (block * kE4m3Columns >> part.packing.block_shift) * stride,
                  weight_scale_bytes, full);
      }
      at.advance(ring.count);
    }
  }
}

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

// A multiplying warp's place in the ring. Whatever lies between two stages holds up the tensor
// cores, so this keeps ready all that it can, and moves on while they are busy.
template <int Tiles>
class Reader {
 public:
  LANNER_DEVICE Reader(const Ring<Tiles>& ring, int warp, int blocks)
      : ring_(ring),
        first_(opaque(shared_address(ring.stages))),
        full_(opaque(shared_address(ring.full))),
        own_inputs_(warp / 4 * 64 * kE4m3Columns),
        releaser_(ring.empty, blocks) {
    describe();
  }

  LANNER_DEVICE int index() const { return at_.stage; }
  LANNER_DEVICE const E4m3Stage<Tiles>& stage() const {
    return *static_cast<const E4m3Stage<Tiles>*>(__cvta_shared_to_generic(address_));
  }
  LANNER_DEVICE uint64_t inputs() const { return describe_matrix(0U, 1024) | inputs_; }
  LANNER_DEVICE uint64_t weights() const {
    return describe_narrow_matrix(0U, kTileBytes) | weights_;
  }

  LANNER_DEVICE void wait() {
    if (!is_full_) ring_.full[at_.stage].wait(at_.parity);
  }
  LANNER_DEVICE void advance() {
    at_.advance(ring_.count);
    describe();
    is_full_ =
        static_cast<Barrier*>(__cvta_shared_to_generic(full_))[at_.stage].has_ended(at_.parity);
  }
  LANNER_DEVICE void release(int index) const { releaser_.release(index); }

 private:
  // Or the compiler would work it out again each time.
  static LANNER_DEVICE uint32_t opaque(uint32_t x) { return __shfl_sync(kAllLanes, x, 0); }

  LANNER_DEVICE void describe() {
    address_ = first_ + at_.stage * sizeof(E4m3Stage<Tiles>);
    inputs_ = describe_matrix(address_ + own_inputs_, 0);
    weights_ = describe_matrix(address_ + kE4m3TileRows * kE4m3Columns, 0);
  }

  const Ring<Tiles>& ring_;
  uint32_t first_, full_, own_inputs_;
  Releaser releaser_;
  bool is_full_ = false;
  Cursor at_;
  uint32_t address_, inputs_, weights_;
};

// A job's last stage is left for the caller to release.
template <int Tiles, bool BlockScales>
LANNER_DEVICE void multiply_stage(Reader<Tiles>& reader, int warp, bool is_last,
                                  Sums<Tiles>& sums) {
  const E4m3Stage<Tiles>& stage = reader.stage();
  const int row = warp * 16 + lane_id() / 4, index = reader.index();
  const uint64_t inputs = reader.inputs(), weights = reader.weights();
  float input_scales[2];
  bool few_scales = false;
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
    if (parity == 0) {
      input_scales[0] = stage.input_scales[row], input_scales[1] = stage.input_scales[row + 8];
      if (BlockScales) few_scales = has_few_scales(stage);
    } else {
      reader.advance();
    }
    wait_for_products<0>();
    pin(part);
    if (parity == 1 && !BlockScales && !is_last) reader.release(index);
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
        return second ? stage.own_weight_scales(tile, parity).y
                      : stage.own_weight_scales(tile, parity).x;
      });
    }
    pin(sums[parity]);
  }
  if (!BlockScales || is_last) return;
  __syncwarp();
  reader.release(index);
}

template <int Tiles>
LANNER_DEVICE void scale_by_rows(const E4m3Stage<Tiles>& stage, Sums<Tiles>& sums) {
#pragma unroll
  for (int i = 0; i < Tiles * 8; i += 2) {
    float* two = sums[i / (Tiles * 4)] + i % (Tiles * 4);
    const float2 scales = stage.own_weight_scales(i / 4 % Tiles, i / (Tiles * 4));
    two[0] *= scales.x, two[1] *= scales.y;
  }
}

template <int Tiles, bool BlockScales>
LANNER_DEVICE void consume(const Arguments& arguments, const Ring<Tiles>& ring, int warp,
                           Stamp stamp) {
  const Product& p = arguments.product;
  const int jobs = WideJobs(p).count();
  wait_for_inputs(stamp);
  let_next_kernel_start();
  Reader<Tiles> reader(ring, warp, p.cluster);
  for (int index = blockIdx.x; index < jobs; index += gridDim.x) {
    reader.wait();
    const WideJob job = ring.jobs[reader.index()];
    __syncwarp();
    if (warp / 4 * 64 >= job.rows) {
      for (int left = job.chunks; left > 0; left -= 2, reader.advance()) {
        reader.wait();
        reader.release(reader.index());
      }
      continue;
    }
    int out_row = -1;  // asked for now, and needed only after the job
    if (const int own = warp * 16 + lane_id(); lane_id() < 16 && own < job.rows) {
      out_row = job.first_row + own;
      if (p.kind == Product::Kind::ExpertsOut) out_row = __ldg(p.order.assignment_of + out_row);
    }
    Sums<Tiles> sums = {};
#pragma unroll 1
    for (int left = job.chunks; left > 0; left -= 2) {
      reader.wait();
      multiply_stage<Tiles, BlockScales>(reader, warp, left == 2, sums);
    }
    const int last = (reader.index() == 0 ? ring.count : reader.index()) - 1;
    if (!BlockScales) scale_by_rows(ring.stages[last], sums);
    __syncwarp();
    reader.release(last);
    add_bias<Tiles>(job, sums);
    if (arguments.stages_results) {
      auto* rows = reinterpret_cast<StagedRow<Tiles>*>(ring.stages + ring.count) + warp * 16;
      store_staged<Tiles>(p, job, out_row, rows, sums);
      continue;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = warp * 16 + lane_id() / 4 + r * 8;
      p.gated ? store_gated<Tiles>(p, job, r, row, sums) : store_plain<Tiles>(p, job, r, row, sums);
    }
  }
  wait_for_bulk_reads();
  if (p.cluster > 1) leave_cluster();
}
#endif

template <int Tiles, bool BlockScales>
__global__ void __launch_bounds__((kWarpgroups + 1) * 128, 1)
    wide_e4m3_kernel(const __grid_constant__ Arguments arguments, Stamp stamp) {
#ifdef LANNER_HOPPER
  extern __shared__ uint8_t memory[];
  __shared__ Barrier full[kMaxStages], empty[kMaxStages];
  __shared__ WideJob jobs[kMaxStages];
  const Product& p = arguments.product;
  const Ring<Tiles> ring{reinterpret_cast<E4m3Stage<Tiles>*>(align_for_swizzle(memory)),
                         arguments.stages, full, empty, jobs};
  if (threadIdx.x < kMaxStages) {
    full[threadIdx.x].init(Tiles + 1);
    empty[threadIdx.x].init(kWarpgroups * 4 * p.cluster);
    fence_shared_writes();
  }
  const int warp = warp_id();
  __syncthreads();
  if (p.cluster > 1) meet_cluster();
  if (p.kind != Product::Kind::Plain) wait_for_inputs(stamp);  // the experts' jobs are an input
  if (warp < kWarpgroups * 4) {
    take_registers<232>();
    return consume<Tiles, BlockScales>(arguments, ring, warp, stamp);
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
  const bool stages_results =
      p.out.floats.is_bf16 &&
      std::ranges::all_of(p.matrices(), [](const Matrix& part) { return part.rows % 8 == 0; });
  constexpr int kStageBytes = sizeof(E4m3Stage<Tiles>);
  const int beside_ring = 1024 + stages_results * kE4m3TileRows * sizeof(StagedRow<Tiles>);
  const int stages =
      std::min(kMaxStages, (queue.card().shared_bytes - 1024 - beside_ring) / kStageBytes);
  queue.launch(block_scales ? wide_e4m3_kernel<Tiles, true> : wide_e4m3_kernel<Tiles, false>,
               resident_grid(queue, p, (kWarpgroups + 1) * 128, stages * kStageBytes + beside_ring),
               Arguments{p, stages, stages_results}, work);
}

}  // namespace

void launch_wide_e4m3(Queue& queue, const Product& p, const Work& work) {
  (p.weight_tiles == 16   ? launch_shape<16>
   : p.weight_tiles == 12 ? launch_shape<12>
                          : launch_shape<8>)(queue, p, work);
}

}  // namespace lanner::cuda
