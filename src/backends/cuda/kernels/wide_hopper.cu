// The product for prefill and large batches on Hopper. Bound by the tensor cores.
//
// Blocks stay resident and loop over jobs. One warp keeps a ring of chunks and inputs filled by
// bulk copies, running ahead into the next job. Each of the other warpgroups decodes 64 weight rows
// in registers and multiplies them by all of the job's input rows; while one decodes, another has
// the tensor cores. So quantized weights are never expanded in memory.

#include <algorithm>

#include "backends/cuda/kernels/hopper.cuh"
#include "backends/cuda/kernels/wide.cuh"

namespace lanner::cuda {
namespace {

constexpr int kMaxStages = 8;

constexpr int warpgroups_for(int rows) { return rows == 128 ? 4 : 2; }
constexpr int blocks_per_multiprocessor(int rows) { return rows == 64 ? 2 : 1; }

struct Wide {
  Product product;
  int stages, stage_bytes;
};

#ifdef LANNER_HOPPER
// A place in the ring.
struct Cursor {
  int stage = 0, parity = 0;

  LANNER_DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

struct Ring {
  uint8_t* memory;
  Barrier *full, *empty;
  int stages, stage_bytes;
};

template <int Rows, int Tiles>
LANNER_DEVICE void produce(const Product& p, const Ring& ring) {
  const WideJobs<Tiles> jobs(p);
  Cursor at;
  for (int index = blockIdx.x; index < jobs.count(); index += gridDim.x) {
    const WideJob job = jobs[index];
    const int chunk_bytes = layout_info(job.part->layout).chunk_bytes();
    const int input_bytes = job.rows * 128;
    // One lane for each tile's chunk, and one more for the inputs.
    const bool for_inputs = lane_id() == Tiles;
    const uint8_t* from = for_inputs ? reinterpret_cast<const uint8_t*>(job.inputs(p, 0))
                                     : job.weights(p, lane_id(), chunk_bytes);
    const int offset = for_inputs ? 0 : Rows * 128 + lane_id() * chunk_bytes;
    for (int chunk = 0; chunk < job.chunks; ++chunk) {
      ring.empty[at.stage].wait(at.parity ^ 1);
      if (lane_id() == 0) ring.full[at.stage].arrive_expecting(Tiles * chunk_bytes + input_bytes);
      __syncwarp();
      if (lane_id() <= Tiles) {
        copy_bulk(ring.memory + at.stage * ring.stage_bytes + offset, from,
                  for_inputs ? input_bytes : chunk_bytes, ring.full[at.stage]);
      }
      from += for_inputs ? p.in.pitch * 128 : chunk_bytes;
      at.advance(ring.stages);
    }
  }
}

template <Layout L, int Rows>
LANNER_DEVICE void multiply(const Ring& ring, Cursor& at, int chunks, int tile,
                            float (&sums)[Rows / 2]) {
#pragma unroll 1
  for (; chunks > 0; --chunks) {
    const uint8_t* stage = ring.memory + at.stage * ring.stage_bytes;
    ring.full[at.stage].wait(at.parity);
    const Chunk<L> chunk(stage + Rows * 128 + tile * Chunk<L>::kBytes);
    uint32_t a[4][4];
#pragma unroll
    for (int step = 0; step < 4; ++step) chunk.decode(step, a[step]);
    const uint64_t inputs = describe_matrix(stage, 1024);
    pin(a);
    pin(sums);
    begin_products();
#pragma unroll
    for (int step = 0; step < 4; ++step) wgmma<false>(sums, a[step], inputs + step * 2);
    commit_products();
    wait_for_products<0>();
    pin(sums);
    if (lane_id() == 0) ring.empty[at.stage].arrive();
    at.advance(ring.stages);
  }
}

template <int Rows, int Tiles>
LANNER_DEVICE void consume(const Product& p, const Ring& ring, int tile) {
  const WideJobs<Tiles> jobs(p);
  Cursor at;
  for (int index = blockIdx.x; index < jobs.count(); index += gridDim.x) {
    const WideJob job = jobs[index];
    float sums[Rows / 2] = {};
    with_layout(job.part->layout, [&](auto tag) {
      multiply<decltype(tag)::kLayout, Rows>(ring, at, job.chunks, tile, sums);
    });
    store_wide<Rows>(p, job, tile, 0, sums);
  }
}
#endif

template <int Rows>
__global__ void __launch_bounds__((warpgroups_for(Rows) + 1) * 128, blocks_per_multiprocessor(Rows))
    wide_kernel(const __grid_constant__ Wide arguments, Stamp stamp) {
#ifdef LANNER_HOPPER
  constexpr int kTiles = warpgroups_for(Rows) * 4;
  extern __shared__ uint8_t memory[];
  __shared__ Barrier full[kMaxStages], empty[kMaxStages];
  const Ring ring{align_for_swizzle(memory), full, empty, arguments.stages, arguments.stage_bytes};
  if (threadIdx.x < kMaxStages) {
    full[threadIdx.x].init(1);
    empty[threadIdx.x].init(kTiles);
    fence_shared_writes();
  }
  __syncthreads();
  wait_for_inputs(stamp);
  let_next_kernel_start();
  const int warp = warp_id();
  if (warp >= kTiles) {
    give_up_registers<Rows == 256 ? 40 : 32>();
    if (warp == kTiles) produce<Rows, kTiles>(arguments.product, ring);
  } else {
    take_registers<Rows == 256 ? 232 : Rows == 128 ? 112 : 104>();
    consume<Rows, kTiles>(arguments.product, ring, warp);
  }
#endif
}

}  // namespace

WideShape wide_shape(const Card& card, int tile_rows) {
  if (!card.hopper) return {std::min(tile_rows, 128), 8, 2 * card.multiprocessors};
  return {tile_rows, warpgroups_for(tile_rows) * 4,
          blocks_per_multiprocessor(tile_rows) * card.multiprocessors};
}

void launch_wide_hopper(Queue& queue, const Product& p, const Work& work) {
  const WideShape shape = wide_shape(queue.card(), p.tile_rows);
  int chunk_bytes = 0;
  for (int i = 0; i < p.part_count; ++i) {
    chunk_bytes = std::max(chunk_bytes, layout_info(p.parts[i].layout).chunk_bytes());
  }
  const int stage_bytes = round_up(p.tile_rows * 128 + shape.weight_tiles * chunk_bytes, 1024);
  const int room = blocks_per_multiprocessor(p.tile_rows) == 1 ? 193 * 1024 : 96 * 1024;
  const int stages = std::min(kMaxStages, room / stage_bytes);
  const int jobs = p.row_tiles() * p.blocks(shape.weight_tiles) * p.splits;
  auto* kernel = p.tile_rows == 64    ? wide_kernel<64>
                 : p.tile_rows == 128 ? wide_kernel<128>
                                      : wide_kernel<256>;
  queue.launch(kernel,
               {dim3(std::min(jobs, shape.resident)), shape.weight_tiles * 32 + 128,
                stages * stage_bytes + 1024},
               Wide{p, stages, stage_bytes}, work);
}

}  // namespace lanner::cuda
