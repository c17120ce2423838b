#pragma once

#include <cuda_bf16.h>

#include <cstdint>
#include <limits>

#include "backends/cuda/kernels/queue.h"
#include "base/sizes.h"

// Instructions that every supported card has, by name.

namespace lanner::cuda {

#define LANNER_DEVICE __device__ __forceinline__

inline constexpr unsigned kAllLanes = 0xffffffff;
inline constexpr float kLog2E = 1.4426950409F;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

LANNER_DEVICE int lane_id() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the lanes agree.
LANNER_DEVICE int warp_id() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

LANNER_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until this returns, earlier kernels may still run: read only weights and the step's description,
// and write nothing. Block 0 must get here, so that kernels finish in order. A kernel
// need not wait for its inputs if the one before lets it start only once they exist.
LANNER_DEVICE void wait_for_inputs(Stamp stamp) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (stamp && (threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z) == 0) {
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    *stamp = nanoseconds;
  }
}

LANNER_DEVICE void begin_kernel(Stamp stamp) {
  let_next_kernel_start();
  wait_for_inputs(stamp);
}

LANNER_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

LANNER_DEVICE void copy16_async(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
// Through L1. Writes zeros, and reads nothing, unless `present`.
LANNER_DEVICE void copy16_async_cached(uint32_t to, const void* from, bool present) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.ca.shared.global [%0], [%1], 16, "
      "absent; }" ::"r"(to),
      "l"(from), "r"(uint32_t{present})
      : "memory");
}
// For weights, keys and values, which are read once a step. Left to fill L2, they would push out
// the kernels' own code, and each instruction miss would then queue for memory behind them.
LANNER_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
LANNER_DEVICE void copy16_async_once(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "l"(evict_first())
               : "memory");
}
LANNER_DEVICE uint4 load_once(const uint4* from) {
  uint4 x;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(from), "l"(evict_first())
               : "memory");
  return x;
}
LANNER_DEVICE uint2 load_once(const uint2* from) {
  uint2 x;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v2.b32 {%0,%1}, [%2], %3;"
               : "=r"(x.x), "=r"(x.y)
               : "l"(from), "l"(evict_first())
               : "memory");
  return x;
}

LANNER_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending>
LANNER_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

LANNER_DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}
LANNER_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A block asks for a row at once, so that its threads' later turns do not each wait for memory.
LANNER_DEVICE void prefetch_row(const void* row, int bytes) {
#pragma unroll 1
  for (int at = threadIdx.x * 64; at < bytes; at += blockDim.x * 64) {
    prefetch_to_l2(static_cast<const uint8_t*>(row) + at);
  }
}

// From compute capability 9.0 on. `bytes` is a multiple of 16.
LANNER_DEVICE void prefetch_run_to_l2(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// Four 8 x 8 matrices of bf16; lane i gives the address of row i % 8 of matrix i / 8.
LANNER_DEVICE void load_matrices(uint32_t (&out)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(address)
               : "memory");
}
LANNER_DEVICE void load_matrices_transposed(uint32_t (&out)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(address)
               : "memory");
}

// sum[16 x 8] += a[16 x 16] * b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds columns
// 2t and 2t + 1 of rows g and g + 8 of `sum` and `a` (then of a's columns 8 further on), and rows
// 2t, 2t + 1, 2t + 8 and 2t + 9 of b's column g.
LANNER_DEVICE void mma(float* sum, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

LANNER_DEVICE void mma_f16(float* sum, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

LANNER_DEVICE uint32_t bits_of(__nv_bfloat162 pair) { return *reinterpret_cast<uint32_t*>(&pair); }
LANNER_DEVICE __nv_bfloat162 pair_of(uint32_t bits) {
  return *reinterpret_cast<__nv_bfloat162*>(&bits);
}
LANNER_DEVICE uint32_t to_bf16_pair(float low, float high) {
  return bits_of(__floats2bfloat162_rn(low, high));
}

// (bits & mask) | rest as one instruction, which the compiler misses when both are constants.
LANNER_DEVICE uint32_t mask_or(uint32_t bits, uint32_t mask, uint32_t rest) {
  uint32_t out;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(out) : "r"(bits), "r"(mask), "r"(rest));
  return out;
}

// Each of the selector's four low nibbles picks one of eight bytes. With its high bit set, it
// fills the result's byte with that byte's sign.
LANNER_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t out;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(low), "r"(high), "r"(selector));
  return out;
}

LANNER_DEVICE float fast_exp2(float x) {
  float out;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(out) : "f"(x));
  return out;
}

// Unsigned integers in the order of the floats, with one zero.
LANNER_DEVICE uint32_t sortable(float x) {
  const uint32_t bits = __float_as_uint(x + 0.0F);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}
LANNER_DEVICE float from_sortable(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

// Over each run of `Lanes` lanes; all of them get the result.
template <int Lanes = 32>
LANNER_DEVICE float warp_sum(float x) {
#pragma unroll
  for (int step = 1; step < Lanes; step *= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}
template <int Lanes = 32>
LANNER_DEVICE float warp_max(float x) {
#pragma unroll
  for (int step = 1; step < Lanes; step *= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

template <class Number>
LANNER_DEVICE Number inclusive_warp_scan(Number x) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const Number before = __shfl_up_sync(kAllLanes, x, step);
    if (lane_id() >= step) x += before;
  }
  return x;
}

// `partial` is shared memory for one value a warp, and must not be used again before a barrier.
LANNER_DEVICE float block_sum(float x, float* partial) {
  x = warp_sum(x);
  if (lane_id() == 0) partial[threadIdx.x / 32] = x;
  __syncthreads();
  return warp_sum(lane_id() < blockDim.x / 32 ? partial[lane_id()] : 0);
}

}  // namespace lanner::cuda
