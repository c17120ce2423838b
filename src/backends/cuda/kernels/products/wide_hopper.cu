// The product for prefill and large batches on Hopper. Bound by the tensor cores. Split columns are
// not added up within a cluster, since an H200 fits 15 clusters of eight blocks, and that needs 16.
//
// Blocks stay resident and loop over jobs. One warpgroup keeps a ring of chunks and inputs filled
// by bulk copies, running ahead into the next job. Each of the others decodes 64 weight rows in
// registers and multiplies them by all of the job's input rows; while one decodes, another has the
// tensor cores. So quantized weights are never expanded in memory. Two blocks whose jobs have the
// same inputs fetch them together.

#include <algorithm>

#include "backends/cuda/kernels/hopper.cuh"
#include "backends/cuda/kernels/products/segment_sums.cuh"
#include "backends/cuda/kernels/products/wide.cuh"

namespace lanner::cuda {
namespace {

constexpr int kMaxStages = 8, kRingBytes = 193 * 1024;
// Fetching more than this before the inputs exist slows the kernel that is making them.
[[maybe_unused]] constexpr int kEarlyStages = 2;

constexpr int warpgroups_for(int rows) { return rows > 128 ? 2 : 4; }

// A stage of the ring has the inputs as [run][row], then the weights as [tile][run].
struct Wide {
  Product product;
  int stages, stage_bytes;
  int run;         // chunks in a stage
  bool read_once;  // no other job wants the same weights
};

#ifdef LANNER_HOPPER
struct Ring {
  uint8_t* memory;
  Barrier *full, *empty;
  int stages, stage_bytes, run;

  LANNER_DEVICE uint8_t* grids() const { return memory + stages * stage_bytes; }

  // One thread's part of the next stage, as soon as that is free. Each block `in_pair` fetches half
  // for both.
  LANNER_DEVICE void fill(Cursor& at, int offset, const void* from, int bytes, uint64_t policy,
                          bool in_pair = false) const {
    empty[at.stage].wait(at.parity ^ 1);
    full[at.stage].arrive_expecting(bytes);
    uint8_t* to = memory + at.stage * stage_bytes + offset;
    if (bytes > 0 && in_pair) {
      const int own = blockIdx.x % 2 * bytes / 2;
      copy_bulk_to_pair(to + own, static_cast<const uint8_t*>(from) + own, bytes / 2,
                        full[at.stage], policy);
    } else if (bytes > 0) {
      copy_bulk(to, from, bytes, full[at.stage], policy);
    }
    at.advance(stages);
  }
};

// A thread copies one tile's weights, starting before the inputs exist.
template <int Rows>
LANNER_DEVICE void copy_weights(const Product& p, const Ring& ring, int tile, bool read_once) {
  const WideJobs jobs(p);
  const uint64_t policy = read_once ? evict_first() : evict_normally();
  Cursor at;
  for (int index = blockIdx.x; index < jobs.count(); index += gridDim.x) {
    const WideJob job = jobs[index];
    const int chunk_bytes = job.part->packing.chunk_bytes;
    const uint8_t* from = job.weights(p, tile, chunk_bytes);
    const int offset = ring.run * (Rows * 128 + tile * chunk_bytes);
    for (int left = job.chunks; left > 0; left -= ring.run, from += ring.run * chunk_bytes) {
      if (at.stage == kEarlyStages) wait_for_inputs(nullptr);
      ring.fill(at, offset, from, min(left, ring.run) * chunk_bytes, policy);
    }
  }
}

// A thread copies the inputs of one chunk of each stage.
template <int Rows>
LANNER_DEVICE void copy_inputs(const Product& p, const Ring& ring, int own) {
  const WideJobs jobs(p);
  Cursor at;
  for (int index = blockIdx.x; index < jobs.count(); index += gridDim.x) {
    const WideJob job = jobs[index];
    wait_for_inputs(nullptr);
    for (int chunk = own; chunk - own < job.chunks; chunk += ring.run) {
      ring.fill(at, own * Rows * 128, job.inputs(p, chunk), chunk < job.chunks ? job.rows * 128 : 0,
                evict_normally(), job.shares);
    }
  }
}

// `chunk` counts from the reader's first.
template <int Rows, class Reader>
LANNER_DEVICE void multiply(const Ring& ring, const Reader& reader, const Releaser& releaser,
                            Cursor& at, int chunk, int chunks, int tile, float (&sums)[Rows / 2]) {
#pragma unroll 1
  for (; chunks > 0; chunks -= ring.run) {
    const uint8_t* stage = ring.memory + at.stage * ring.stage_bytes;
    const uint8_t* weights = stage + ring.run * (Rows * 128 + tile * reader.chunk_bytes());
    uint64_t inputs = describe_matrix(stage, 1024);
    ring.full[at.stage].wait(at.parity);
#pragma unroll 1
    for (int left = Rows == 256 ? 1 : min(chunks, ring.run); left > 0; --left) {
      const auto codes = reader.read(weights, chunk++);
      uint32_t a[4][4];
      pin(sums);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        codes.decode(step, a[step]);
        pin(a[step]);
        begin_products();
        wgmma<false>(sums, a[step], inputs + step * 2);
      }
      commit_products();
      wait_for_products<0>();
      pin(sums);
      weights += reader.chunk_bytes(), inputs += Rows * 128 / 16;
    }
    releaser.release(at.stage);
    at.advance(ring.stages);
  }
}

// The multiplying warps do this while their first chunk is on its way. An operand's rows are padded
// to a multiple of 8.
LANNER_DEVICE const float* share_factors(const Product& p, int warp) {
  __shared__ float factors[kMaxFactorRows];
  for (int first = warp * 8; first < p.rows; first += p.weight_tiles * 8) {
    float found[8];
    find_factors(p.in, first, found);
#pragma unroll
    for (int i = 0; i < 8; ++i) factors[first + i] = found[i];
  }
  asm volatile("bar.sync 1, %0;" ::"r"(p.weight_tiles * 32) : "memory");
  return factors;
}

template <int Rows, bool General>
LANNER_DEVICE void consume(const Product& p, const Ring& ring, int tile, Stamp stamp) {
  const WideJobs jobs(p);
  const float* factors = p.factors;
  const Releaser releaser(ring.empty, Rows < 128 ? 1 : p.cluster);
  Cursor at;
  for (int index = blockIdx.x; index < jobs.count(); index += gridDim.x) {
    const WideJob job = jobs[index];
    if (index == blockIdx.x) {  // finding a job takes a microsecond, so that comes first
      wait_for_inputs(stamp);
      let_next_kernel_start();
      if (Rows <= kMaxFactorTileRows && p.in.squares && !factors) factors = share_factors(p, tile);
    }
    const auto multiply_into = [&](float (&sums)[Rows / 2], int first, int chunks) {
      with_reader<General ? Loops::General : Loops::Tuned>(job.part->packing, [&](auto tag) {
        const auto* grid = reinterpret_cast<const uint32_t*>(ring.grids() + p.grid_at(*job.part));
        const typename decltype(tag)::type reader(*job.part, job.range(p, tile), grid);
        multiply<Rows>(ring, reader, releaser, at, first, chunks, tile, sums);
      });
    };
    float sums[Rows / 2] = {};
    if constexpr (!takes_turns(Rows)) {
      multiply_into(sums, 0, job.chunks);
    } else {
#pragma unroll 1
      for (int i = 0; i < p.in_turn; ++i) {
        const int first = p.segment_start(i, p.in_turn);
        float own[Rows / 2] = {};
        multiply_into(own, first,
                      p.in_turn == 1 ? job.chunks : p.segment_start(i + 1, p.in_turn) - first);
#pragma unroll
        for (int j = 0; j < Rows / 2; ++j) sums[j] += own[j];
      }
    }
    store_wide<Rows>(p, job, tile, 0, sums, factors);
  }
  if (p.cluster > 1) leave_cluster();
}
#endif

template <int Rows, bool General>
__global__ void __launch_bounds__((warpgroups_for(Rows) + 1) * 128, 1)
    wide_kernel(const __grid_constant__ Wide arguments, Stamp stamp) {
#ifdef LANNER_HOPPER
  constexpr int kTiles = warpgroups_for(Rows) * 4;
  extern __shared__ uint8_t memory[];
  __shared__ Barrier full[kMaxStages], empty[kMaxStages];
  const Product& p = arguments.product;
  const Ring ring{
      align_for_swizzle(memory),      full, empty, arguments.stages, arguments.stage_bytes,
      Rows == 256 ? 1 : arguments.run};
  if (threadIdx.x < kMaxStages) {
    full[threadIdx.x].init(p.weight_tiles + ring.run);
    empty[threadIdx.x].init(p.weight_tiles * p.cluster);
    fence_shared_writes();
  }
  if constexpr (General) copy_grids(p, ring.grids());
  const int warp = warp_id();
  __syncthreads();
  if (p.cluster > 1) meet_cluster();
  if (p.kind != Product::Kind::Plain) wait_for_inputs(stamp);  // the experts' jobs are an input
  if (warp < kTiles) {
    take_registers<(Rows > 128) ? 232 : 112>();
    if (warp < p.weight_tiles) consume<Rows, General>(p, ring, warp, stamp);
    return;
  }
  give_up_registers<(Rows > 128) ? 40 : 32>();
  // A warp starts its copies one after another, so three share the weights.
  if (const int own = warp - kTiles, tile = lane_id() * 3 + own; own == 3) {
    if (lane_id() < ring.run) copy_inputs<Rows>(p, ring, lane_id());
  } else if (tile < p.weight_tiles) {
    copy_weights<Rows>(p, ring, tile, arguments.read_once);
  }
#endif
}

template <bool General>
auto kernel_for(int tile_rows) {
  if (tile_rows == kLargeInTurnRows) return wide_kernel<kLargeInTurnRows, false>;
  return tile_rows == 32    ? wide_kernel<32, General>
         : tile_rows == 64  ? wide_kernel<64, General>
         : tile_rows == 128 ? wide_kernel<128, General>
                            : wide_kernel<256, General>;
}

}  // namespace

void launch_wide_hopper(Queue& queue, const Product& p, const Work& work) {
  const int one = p.tile_rows * 128 + p.weight_tiles * p.largest_chunk();
  // The general reader may load a word past the last chunk.
  const int beside_ring = 1024 + (p.is_general() ? p.grid_bytes() + 16 : 0);
  const int room = std::min(kRingBytes, queue.card().shared_bytes - 2048 - beside_ring);
  // Small copies are bound by their number, so a stage has as many chunks as leave room for three
  // stages. A plain product's segments end with a pair of chunks.
  const int longest = p.tile_rows == 256 ? 1 : p.kind == Product::Kind::Plain ? 2 : 4;
  const int run = std::clamp(room / (3 * one), 1, longest);
  const int stage_bytes = round_up(run * one, 1024);
  const int stages = std::min(kMaxStages, room / stage_bytes);
  const bool read_once = p.rows <= p.tile_rows * std::max(p.routing.held, 1);
  queue.launch(p.is_general() ? kernel_for<true>(p.tile_rows) : kernel_for<false>(p.tile_rows),
               resident_grid(queue, p, (warpgroups_for(p.tile_rows) + 1) * 128,
                             stages * stage_bytes + beside_ring),
               Wide{p, stages, stage_bytes, run, read_once}, work);
}

}  // namespace lanner::cuda
