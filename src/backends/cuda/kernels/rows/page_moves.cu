// Copies the pieces of KV pages to or from pinned memory. The bus bounds it, so a few blocks do,
// and leave the rest of the card to the step that may be running. One launch takes the place of
// thousands of calls of cudaMemcpyAsync.

#include "backends/cuda/kernels/device.cuh"
#include "backends/cuda/kernels/rows/page_moves.h"

namespace lanner::cuda {
namespace {

constexpr int kThreads = 256, kBlocks = 64;
constexpr int kInFlight = 4;  // loads of each thread, to cover the bus's latency

template <class Word>
LANNER_DEVICE void move_words(const ByteMove& move) {
  const auto* from = reinterpret_cast<const Word*>(move.from);
  auto* to = reinterpret_cast<Word*>(move.to);
  const int count = static_cast<int>(move.bytes / sizeof(Word));
  for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
    Word words[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < count) words[i] = from[first + i * kThreads];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < count) to[first + i * kThreads] = words[i];
    }
  }
}

__global__ void byte_moves_kernel(const ByteMoves p, Stamp stamp) {
  wait_for_inputs(stamp);
  for (int i = blockIdx.x; i < p.count; i += gridDim.x) {
    const ByteMove move = p.moves[i];
    const auto bits = reinterpret_cast<uintptr_t>(move.from) |
                      reinterpret_cast<uintptr_t>(move.to) | static_cast<uintptr_t>(move.bytes);
    bits % sizeof(uint4) == 0 ? move_words<uint4>(move) : move_words<uint32_t>(move);
  }
}

}  // namespace

void launch_byte_moves(Queue& queue, const ByteMoves& moves) {
  queue.fence();
  queue.launch(byte_moves_kernel, {dim3(kBlocks), kThreads}, moves, {"move pages"});
}

}  // namespace lanner::cuda
