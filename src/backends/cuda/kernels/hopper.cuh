#pragma once

#include "backends/cuda/kernels/device.cuh"

// Hopper's own instructions: bulk copies that signal a barrier, and products by a warpgroup (four
// warps) that run asynchronously. Kernels that use them are empty when compiled for other cards.

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define LANNER_HOPPER

namespace lanner::cuda {

// Swizzled tiles repeat every 1024 bytes, and must start at such a boundary.
LANNER_DEVICE uint8_t* align_for_swizzle(uint8_t* memory) {
  return memory + (-shared_address(memory) & 1023);
}

struct Barrier {
  uint64_t state;

  LANNER_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }
  LANNER_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  LANNER_DEVICE void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  LANNER_DEVICE bool has_ended(int parity) {
    uint32_t done;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
        "selp.u32 %0, 1, 0, done; }"
        : "=r"(done)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return done;
  }
  // For the end of the phase with this parity. A new barrier counts as having ended an odd one.
  LANNER_DEVICE void wait(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Two warpgroups take turns to start their products. Otherwise they would share the tensor cores,
// finish together, and then both leave them idle.
class Turns {
 public:
  LANNER_DEVICE explicit Turns(int warpgroup) : own_(2 + warpgroup) {
    if (warpgroup == 1) pass();
  }
  LANNER_DEVICE void take() const { asm volatile("bar.sync %0, 256;" ::"r"(own_) : "memory"); }
  LANNER_DEVICE void pass() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(own_ ^ 1) : "memory");
  }

 private:
  int own_;
};

// Tells each block of a cluster that this warp has finished with a stage of its ring.
class Releaser {
 public:
  LANNER_DEVICE Releaser(Barrier* empty, int blocks) : has_block_(lane_id() < blocks) {
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(first_)
        : "r"(shared_address(empty)), "r"(has_block_ ? lane_id() : 0));
  }
  LANNER_DEVICE void release(int stage) const {
    if (!has_block_) return;
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(first_ + 8 * stage)
                 : "memory");
  }

 private:
  bool has_block_;
  uint32_t first_;
};

// A place in a ring of stages.
struct Cursor {
  int stage = 0, parity = 0;

  LANNER_DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// Lets the copy engine and tensor cores see this thread's writes to shared memory.
LANNER_DEVICE void fence_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Once this returns, every block of the cluster runs and has initialized its barriers.
LANNER_DEVICE void meet_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; "
      "barrier.cluster.wait;" ::
          : "memory");
}

// A block must stay while others may still signal its barriers.
LANNER_DEVICE void leave_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Stores to the same place in a block of the cluster, and counts four bytes on its barrier. Unlike
// a barrier of the cluster, this does not wait for the thread's stores to global memory.
LANNER_DEVICE void send_to_block(int block, float* place, float value, Barrier& barrier) {
  asm volatile(
      "{ .reg .b32 to, counted; mapa.shared::cluster.u32 to, %0, %3;\n"
      "mapa.shared::cluster.u32 counted, %2, %3;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %1, [counted]; }" ::"r"(
          shared_address(place)),
      "r"(__float_as_uint(value)), "r"(shared_address(&barrier)), "r"(block)
      : "memory");
}

LANNER_DEVICE uint64_t evict_normally() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

LANNER_DEVICE void copy_bulk(void* to, const void* from, int bytes, Barrier& barrier,
                             uint64_t policy = evict_normally()) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// To the same place in both blocks of a cluster of two, each of whose barriers counts the bytes.
LANNER_DEVICE void copy_bulk_to_pair(void* to, const void* from, int bytes, Barrier& barrier,
                                     uint64_t policy = evict_normally()) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::"
      "cache_hint"
      " [%0], [%1], %2, [%3], %4, %5;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "h"(uint16_t{3}), "l"(policy)
      : "memory");
}

// From shared memory, after fence_shared_writes(). It is a group of its own.
LANNER_DEVICE void store_bulk(void* to, const void* from, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::
          "l"(to),
      "r"(shared_address(from)), "r"(bytes)
      : "memory");
}
// Until the thread's bulk stores have read their sources.
LANNER_DEVICE void wait_for_bulk_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

template <int Count>
LANNER_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
LANNER_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// A matrix in shared memory, made of swizzled atoms of 8 rows by 128 bytes. `row_stride` bytes lie
// between atoms 8 rows apart; atoms side by side are contiguous. Adding n moves it on by 16n bytes.
LANNER_DEVICE uint64_t describe_matrix(uint32_t start, int row_stride) {
  return (start & 0x3ffff) >> 4 | uint64_t{1024 >> 4} << 16 |
         static_cast<uint64_t>(row_stride >> 4) << 32 | uint64_t{1} << 62;
}
LANNER_DEVICE uint64_t describe_matrix(const void* start, int row_stride) {
  return describe_matrix(shared_address(start), row_stride);
}

// The same with atoms of 8 rows by 64 bytes.
LANNER_DEVICE uint64_t describe_narrow_matrix(uint32_t start, int row_stride) {
  return describe_matrix(start, row_stride) + (uint64_t{1} << 62);
}

LANNER_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
LANNER_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int Pending>
LANNER_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving work on these registers past a begin or a wait.
template <int N>
LANNER_DEVICE void pin(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
LANNER_DEVICE void pin(uint32_t (&registers)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}
template <int N>
LANNER_DEVICE void pin(uint32_t (&registers)[N][4]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(registers[i]);
}

// clang-format off
#define LANNER_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define LANNER_NAMES_32 LANNER_NAMES_16 "," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define LANNER_NAMES_40 LANNER_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define LANNER_NAMES_48 LANNER_NAMES_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define LANNER_NAMES_64 LANNER_NAMES_48 "," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LANNER_NAMES_88 LANNER_NAMES_64 "," \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87"
#define LANNER_NAMES_128 LANNER_NAMES_88 ",%88,%89,%90,%91,%92,%93,%94,%95," \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
// USE is an operand's constraint.
#define LANNER_SUMS_4(USE, i) USE(sums[i]), USE(sums[i + 1]), USE(sums[i + 2]), USE(sums[i + 3])
#define LANNER_SUMS_16(USE, i) LANNER_SUMS_4(USE, i), LANNER_SUMS_4(USE, i + 4), \
  LANNER_SUMS_4(USE, i + 8), LANNER_SUMS_4(USE, i + 12)
#define LANNER_SUMS_32(USE, i) LANNER_SUMS_16(USE, i), LANNER_SUMS_16(USE, i + 16)
#define LANNER_SUMS_40(USE, i) LANNER_SUMS_32(USE, i), LANNER_SUMS_4(USE, i + 32), \
  LANNER_SUMS_4(USE, i + 36)
#define LANNER_SUMS_48(USE, i) LANNER_SUMS_32(USE, i), LANNER_SUMS_16(USE, i + 32)
#define LANNER_SUMS_64(USE, i) LANNER_SUMS_32(USE, i), LANNER_SUMS_32(USE, i + 32)
#define LANNER_SUMS_88(USE, i) LANNER_SUMS_64(USE, i), LANNER_SUMS_16(USE, i + 64), \
  LANNER_SUMS_4(USE, i + 80), LANNER_SUMS_4(USE, i + 84)
#define LANNER_SUMS_128(USE, i) LANNER_SUMS_64(USE, i), LANNER_SUMS_64(USE, i + 64)

// sums[64 x N] += a[64 x 16] * b, each warp holding 16 rows as mma() does. b has N rows of 16
// columns, or if `BIsRowMajor`, 16 rows of N. In the second form `a` too is in shared memory, and
// the sums start from zero unless `Accumulate`. The numbers name the operands after the sums.
#define LANNER_DEFINE_WGMMA(N, COUNT, P0, P1, P2, P3, P4, P5)                                     \
  template <bool BIsRowMajor>                                                                     \
  LANNER_DEVICE void wgmma(float (&sums)[COUNT], const uint32_t (&a)[4], uint64_t b) {            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {"                     \
                 LANNER_NAMES_##COUNT "}, {%" #P0 ",%" #P1 ",%" #P2 ",%" #P3 "}, %" #P4           \
                 ", 1, 1, 1, %" #P5 ";"                                                           \
                 : LANNER_SUMS_##COUNT("+f", 0)                                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{BIsRowMajor}));    \
  }                                                                                               \
  template <bool Accumulate, bool BIsRowMajor = false>                                            \
  LANNER_DEVICE void wgmma_shared(float (&sums)[COUNT], uint64_t a, uint64_t b) {                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {"                     \
                 LANNER_NAMES_##COUNT "}, %" #P0 ", %" #P1 ", %" #P2 ", 1, 1, 0, %" #P3 ";"       \
                 : LANNER_SUMS_##COUNT("+f", 0)                                                   \
                 : "l"(a), "l"(b), "n"(int{Accumulate}), "n"(int{BIsRowMajor}));                  \
  }
LANNER_DEFINE_WGMMA(32, 16, 16, 17, 18, 19, 20, 21)
LANNER_DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37)
LANNER_DEFINE_WGMMA(80, 40, 40, 41, 42, 43, 44, 45)
LANNER_DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69)
LANNER_DEFINE_WGMMA(176, 88, 88, 89, 90, 91, 92, 93)
LANNER_DEFINE_WGMMA(256, 128, 128, 129, 130, 131, 132, 133)

// sums[64 x N] = a[64 x 32] * b in E4M3, or with `Accumulate` +=. Both are in shared memory.
#define LANNER_WGMMA_E4M3(N, COUNT, P0, P1, USE, ADDS)                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {"                       \
               LANNER_NAMES_##COUNT "}, %" #P0 ", %" #P1 ", " #ADDS ", 1, 1;"                     \
               : LANNER_SUMS_##COUNT(USE, 0) : "l"(a), "l"(b))
#define LANNER_DEFINE_WGMMA_E4M3(N, COUNT, P0, P1)                                                \
  template <bool Accumulate>                                                                      \
  LANNER_DEVICE void wgmma_e4m3(float (&sums)[COUNT], uint64_t a, uint64_t b) {                   \
    if constexpr (Accumulate) {                                                                   \
      LANNER_WGMMA_E4M3(N, COUNT, P0, P1, "+f", 1);                                               \
    } else {                                                                                      \
      LANNER_WGMMA_E4M3(N, COUNT, P0, P1, "=f", 0);                                               \
    }                                                                                             \
  }
LANNER_DEFINE_WGMMA_E4M3(64, 32, 32, 33)
LANNER_DEFINE_WGMMA_E4M3(96, 48, 48, 49)
LANNER_DEFINE_WGMMA_E4M3(128, 64, 64, 65)
// clang-format on

}  // namespace lanner::cuda

#endif
