// The product for prefill on any card. Bound by the tensor cores. A block multiplies 128 weight
// rows by up to 128 input rows; a warp decodes two tiles in registers and uses them for half of the
// rows.

#include "backends/cuda/kernels/products/wide.cuh"

namespace lanner::cuda {
namespace {

constexpr int kWeightTiles = 8, kThreads = 256, kStages = 3;

template <int Rows>
constexpr int kStageBytes = Rows * 128 + kWeightTiles * layout_info(Layout::Dense).chunk_bytes();

template <class Reader, int Rows>
LANNER_DEVICE void multiply(const Product& p, const WideJob& job, uint8_t* memory,
                            float (&sums)[2][Rows / 4]) {
  constexpr int kWeightsAt = Rows * 128;
  const int warp = warp_id();
  // GeForce has no shared memory left for a grid.
  const Reader reader(*job.part, job.range(p, warp / 2 * 2, 2), job.part->grid);
  const int chunk_bytes = reader.chunk_bytes();
  const uint8_t* weights = job.weights(p, warp, chunk_bytes) + lane_id() * 16;
  const auto start_copy = [&](int chunk) {
    if (chunk < job.chunks) {
      const uint32_t stage = shared_address(memory) + chunk % kStages * kStageBytes<Rows>;
      copy_chunk_async<false, Reader::kIsFixed>(
          stage + kWeightsAt + warp * chunk_bytes + lane_id() * 16, weights + chunk * chunk_bytes,
          chunk_bytes);
      const uint16_t* inputs = job.inputs(p, chunk);
#pragma unroll
      for (int i = 0; i < Rows * 8 / kThreads; ++i) {
        const int piece = i * kThreads + threadIdx.x;
        if (piece < job.rows * 8) copy16_async(stage + piece * 16, inputs + piece * 8);
      }
    }
    commit_copies();
  };

#pragma unroll 1
  for (int chunk = 0; chunk < kStages - 1; ++chunk) start_copy(chunk);
#pragma unroll 1
  for (int chunk = 0; chunk < job.chunks; ++chunk) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    start_copy(chunk + kStages - 1);
    const uint8_t* stage = memory + chunk % kStages * kStageBytes<Rows>;
    const uint8_t* own = stage + kWeightsAt + warp / 2 * 2 * chunk_bytes;
    const auto first = reader.read(own, chunk), second = reader.read(own + chunk_bytes, chunk, 1);
    const int row = warp % 2 * Rows / 2 + lane_id() / 16 * 8 + lane_id() % 8;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t a[2][4];
      first.decode(step, a[0]);
      second.decode(step, a[1]);
      const int piece = (step * 2 + lane_id() / 8 % 2) ^ lane_id() % 8;
#pragma unroll
      for (int i = 0; i < Rows / 32; ++i) {
        uint32_t b[4];
        load_matrices(b, shared_address(stage) + (row + i * 16) * 128 + piece * 16);
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
          mma(sums[tile] + i * 8, a[tile], b[0], b[1]);
          mma(sums[tile] + i * 8 + 4, a[tile], b[2], b[3]);
        }
      }
    }
  }
}

template <int Rows, bool General>
__global__ void __launch_bounds__(kThreads, General&& Rows > 64 ? 1 : 2)
    wide_kernel(const __grid_constant__ Product p, Stamp stamp) {
  extern __shared__ __align__(128) uint8_t memory[];
  wait_for_inputs(stamp);
  const WideJobs jobs(p);
  if (blockIdx.x >= jobs.count()) return;
  const WideJob job = jobs[blockIdx.x];
  float sums[2][Rows / 4] = {};
  with_reader<General ? Loops::General : Loops::Tuned>(job.part->packing, [&](auto tag) {
    multiply<typename decltype(tag)::type, Rows>(p, job, memory, sums);
  });
  const int warp = warp_id();
#pragma unroll
  for (int tile = 0; tile < 2; ++tile) {
    store_wide<Rows / 2>(p, job, warp / 2 * 2 + tile, warp % 2 * Rows / 2, sums[tile]);
  }
}

struct Variant {
  void (*kernel)(Product, Stamp);
  Grid grid;
};

template <int Rows>
Variant variant_with(const Product& p) {
  const dim3 blocks(p.row_tiles() * p.blocks(kWeightTiles) * p.splits);
  // The general reader may load a word past the last chunk.
  constexpr int kSharedBytes = kStages * kStageBytes<Rows> + 16;
  static_assert(kSharedBytes <= kLeastSharedBytes);
  return {p.is_general() ? wide_kernel<Rows, true> : wide_kernel<Rows, false>,
          {blocks, kThreads, kSharedBytes}};
}

Variant variant_for(const Product& p) {
  return p.tile_rows == 64 ? variant_with<64>(p) : variant_with<128>(p);
}

}  // namespace

int resident_portable_blocks(Queue& queue, const Product& p) {
  const auto [kernel, grid] = variant_for(p);
  return queue.resident_blocks(reinterpret_cast<const void*>(kernel), grid);
}

void launch_wide_portable(Queue& queue, const Product& p, const Work& work) {
  const auto [kernel, grid] = variant_for(p);
  queue.launch(kernel, grid, p, work);
}

}  // namespace lanner::cuda
