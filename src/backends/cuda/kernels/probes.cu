#include "backends/cuda/kernels/hopper.cuh"
#include "backends/cuda/kernels/int8.cuh"
#include "backends/cuda/kernels/probes.h"
#include "backends/cuda/runtime.h"

namespace lanner::cuda {
namespace {

constexpr int kThreads = 256;

struct Probe {
  uint4* memory;
  size_t pieces;
  int rounds;
};

// The host reads this bound back, to learn whether the code that the card runs was compiled with
// Hopper's own instructions. Code for plain sm_90 was not, and has the same version.
constexpr int kHopperMarkerThreads = 64;
#ifdef LANNER_HOPPER
__global__ void __launch_bounds__(kHopperMarkerThreads) marker_kernel(int, Stamp stamp) {
#else
__global__ void marker_kernel(int, Stamp stamp) {
#endif
  wait_for_inputs(stamp);
}

__global__ void read_kernel(const Probe p, Stamp stamp) {
  wait_for_inputs(stamp);
  uint32_t seen = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const size_t at = (size_t{blockIdx.x} * 8 + i) * kThreads + threadIdx.x;
    const uint4 piece = at < p.pieces ? p.memory[at] : uint4{};
    seen ^= piece.x ^ piece.y ^ piece.z ^ piece.w;
  }
  if (seen == 0x9e3779b9) p.memory->x = 0;
}

// Two bf16 of about 1 with varied bits: a card draws less power on constant data, and runs faster.
LANNER_DEVICE uint32_t noise(uint32_t i) { return (i * 0x9e3779b9 & 0x80ff80ff) | 0x3f003f00; }

enum class Instructions : uint8_t { Portable, Hopper, Int8 };

// Each warp does 16 x 128 x 16 a round.
template <Instructions Used>
__global__ void __launch_bounds__(kThreads, 2) product_kernel(const Probe p, Stamp stamp) {
  wait_for_inputs(stamp);
  float sums[64] = {};
  const uint32_t seed = threadIdx.x * 4;
  const uint32_t a[4] = {noise(seed), noise(seed + 1), noise(seed + 2), noise(seed + 3)};
  if constexpr (Used == Instructions::Hopper) {
#ifdef LANNER_HOPPER
    __shared__ __align__(1024) uint32_t b[4096];
    for (int i = threadIdx.x; i < 4096; i += kThreads) b[i] = noise(i * i);
    fence_shared_writes();
    __syncthreads();
    for (int round = 0; round < p.rounds; round += 4) {
      pin(sums);
      begin_products();
#pragma unroll
      for (int i = 0; i < 4; ++i) wgmma<false>(sums, a, describe_matrix(b, 1024) + 2 * i);
      commit_products();
      wait_for_products<0>();
      pin(sums);
    }
#endif
  } else if constexpr (Used == Instructions::Int8) {
    // With the scaling of the sums, which bounds the product on some cards.
    const float scale = __uint_as_float(a[0]), input_scale = __uint_as_float(a[1]);
    for (int round = 0; round < p.rounds; round += 2) {
      const uint32_t first[2] = {a[0] + round, a[1]}, second[2] = {a[2], a[3]};
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float dots[4];
        biased_dots(dots, first, second, noise(seed + i), noise(seed - i));
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const float dot = fmaf(dots[k], scale, -kDotBias * scale);
          sums[4 * i + k] = fmaf(dot, input_scale, sums[4 * i + k]);
        }
      }
    }
  } else {
    for (int round = 0; round < p.rounds; ++round) {
#pragma unroll
      for (int i = 0; i < 16; ++i) mma(sums + 4 * i, a, noise(seed + i), noise(seed - i));
    }
  }
  float total = 0;
#pragma unroll
  for (const float sum : sums) total += sum;
  p.memory->x = __float_as_uint(total);
}

}  // namespace

bool runs_hopper_code() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, marker_kernel), "loading the kernels");
  return attributes.maxThreadsPerBlock == kHopperMarkerThreads;
}

void launch_marker(Queue& queue) { queue.launch(marker_kernel, {dim3(1), 32}, 0, {kMarker}); }

void launch_read_probe(Queue& queue, void* memory, size_t bytes) {
  const Probe probe{static_cast<uint4*>(memory), bytes / 16, 0};
  queue.launch(read_kernel, {dim3(ceil_div(probe.pieces, 8 * kThreads)), kThreads}, probe,
               {"read"});
}

double launch_product_probe(Queue& queue, void* memory, int rounds) {
  const Card& card = queue.card();
  const int blocks = 2 * card.multiprocessors;
  queue.launch(card.hopper ? product_kernel<Instructions::Hopper>
               : card.int8 ? product_kernel<Instructions::Int8>
                           : product_kernel<Instructions::Portable>,
               {dim3(blocks), kThreads}, Probe{static_cast<uint4*>(memory), 1, rounds},
               {"products"});
  return 2.0 * 16 * 128 * 16 * rounds * (kThreads / 32) * blocks;
}

}  // namespace lanner::cuda
