// Copies pages of bytes to bf16, for prompts whose tiles would each widen them again. Bound by
// memory. A block takes the keys or the values of one page and head.

#include "backends/cuda/kernels/attention/kv.cuh"

namespace lanner::cuda {
namespace {

constexpr int kThreads = 128, kAtOnce = 4;

struct Widening {
  KvCache from, to;
  int first_page;
};

__global__ void __launch_bounds__(kThreads) widen_kernel(const Widening p, Stamp stamp) {
  const int index = blockIdx.x, head = blockIdx.y, size = p.from.size,
            pieces = kPageTokens * size / 8;
  const int page = p.from.pages[(p.first_page + index) * p.from.groups];
  begin_kernel(stamp);
  const_cast<int*>(p.to.pages)[p.first_page + index] = index;
  if (page == kNoPage) return;
  const KvPool pool = blockIdx.z ? p.from.values : p.from.keys;
  const int64_t block = int64_t{page} * p.from.heads + head;
  uint4* to = reinterpret_cast<uint4*>(blockIdx.z ? p.to.values.data : p.to.keys.data) +
              (int64_t{index} * p.from.heads + head) * pieces;
  for (int first = threadIdx.x; first < pieces; first += kAtOnce * kThreads) {
    uint2 bytes[kAtOnce];
    float scales[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int at = first + i * kThreads, token = at / size * 8 + at / 8 % 8;
      bytes[i] = __ldcg(reinterpret_cast<const uint2*>(pool.data) + block * pieces + at);
      scales[i] = __ldcg(pool.scales + block * kPageTokens + token);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      to[first + i * kThreads] =
          times(widen(p.from.type, bytes[i]), to_bf16_pair(scales[i], scales[i]));
    }
  }
}

}  // namespace

KvCache launch_widen_pages(Queue& queue, const KvCache& cache, PageRange pages, uint8_t* room) {
  const int64_t side_bytes = int64_t{2} * pages.count * cache.heads * kPageTokens * cache.size;
  KvCache wide = cache;
  wide.type = KvType::BF16, wide.groups = 1;
  wide.keys = {room}, wide.values = {room + side_bytes};
  wide.pages = reinterpret_cast<const int*>(room + 2 * side_bytes) - pages.first;
  queue.launch(widen_kernel, {dim3(pages.count, cache.heads, 2), kThreads},
               Widening{cache, wide, pages.first}, {"widen pages", 3.0 * side_bytes});
  return wide;
}

}  // namespace lanner::cuda
