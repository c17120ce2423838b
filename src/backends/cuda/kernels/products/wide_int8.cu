// The product for prefill on cards whose int8 tensor cores are much faster than their bf16 ones. A
// block multiplies 256 weight rows by up to 128 input rows, and a warp two tiles by all of them.
//
// Weights and inputs both have a scale for each 32 columns, so each instruction's four sums must be
// scaled on the ordinary cores, at two multiply-adds each. Reading their registers is the bound:
// with the instruction's own that takes about 19 cycles, and converting the sums to floats is no
// quicker. Offsets would take a third multiply-add, so they go through a small bf16 product
// instead.

#include "backends/cuda/kernels/int8.cuh"
#include "backends/cuda/kernels/products/wide.cuh"
#include "backends/cuda/kernels/weights/int8_chunk.cuh"

namespace lanner::cuda {
namespace {

constexpr int kThreads = 256, kStages = 3, kRows = kInt8TileRows;
// A job with few rows multiplies only the slices that have any.
constexpr int kSliceRows = 64;

// A stage has the inputs' codes, their scales, and the weights.
constexpr int kScalesAt = kRows * kChunkColumns, kWeightsAt = kScalesAt + kRows * 8;
constexpr int kMostChunkBytes = layout_info(Layout::Int8).chunk_bytes();
constexpr int kStageBytes = kWeightsAt + kInt8WeightTiles * kMostChunkBytes;
// The inputs' sums are used four chunks at a time, so they have a longer ring, padded for its
// banks.
constexpr int kSumsAt = kStages * kStageBytes, kSumSlots = 8, kSumSlotBytes = kRows * 8 + 32;
constexpr int kSharedBytes = kSumsAt + kSumSlots * kSumSlotBytes;
static_assert(kSharedBytes <= kLeastSharedBytes);

struct Rounding {
  Operand in;
  Int8Operand out;
  int rows;
  // If given, row i of `out` is a slot, and gets the row of its assignment.
  const int* assignment_of;
  int assignments, per_row;
};

// A thread rounds 16 columns.
__global__ void __launch_bounds__(kThreads) round_kernel(const Rounding p, Stamp stamp) {
  wait_for_inputs(stamp);
  const int piece = threadIdx.x % 4, row = (blockIdx.x * kThreads + threadIdx.x) / 4;
  int from = min(row, p.rows - 1);
  // A slot that holds nothing has any number.
  if (p.assignment_of) from = umin(p.assignment_of[from], p.assignments - 1) / p.per_row;
  const int column = blockIdx.y * kChunkColumns + piece * 16;
  uint32_t pairs[8];
  load_words<4, 1>(pairs, reinterpret_cast<const uint8_t*>(element_of(p.in, from, column)), 0);
  load_words<4, 1>(pairs + 4, reinterpret_cast<const uint8_t*>(element_of(p.in, from, column + 8)),
                   0);

  __nv_bfloat162 most = pair_of(0);
#pragma unroll
  for (const uint32_t pair : pairs) most = __hmax2_nan(most, __habs2(pair_of(pair)));
  most = __hmax2_nan(most, pair_of(__shfl_xor_sync(kAllLanes, bits_of(most), 1)));
  const float largest = __bfloat162float(__hmax_nan(most.x, most.y));
  const float inverse = __fdividef(127, fmaxf(largest, 0x1p-120F));
  const auto rounded = [&](float x) { return __float_as_uint(fmaf(x, inverse, kDotBias)); };

  uint32_t words[4];
  float sum = 0;
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const float2 low = __bfloat1622float2(pair_of(pairs[t]));
    const float2 high = __bfloat1622float2(pair_of(pairs[t + 4]));
    words[t] = pick_bytes(pick_bytes(rounded(low.x), rounded(high.x), 0x40),
                          pick_bytes(rounded(low.y), rounded(high.y), 0x40), 0x5410);
    sum += low.x + low.y + high.x + high.y;
  }
  if (row >= p.rows) return;
  const int64_t cell = int64_t{blockIdx.y} * p.out.pitch + row;
  reinterpret_cast<uint4*>(p.out.codes)[cell * 4 + (piece ^ row / 2 % 4)] = {words[0], words[1],
                                                                             words[2], words[3]};
  if (piece % 2 == 0) p.out.scales[cell * 2 + piece / 2] = largest * (1.0F / 127);
  p.out.sums[cell * 4 + piece % 2 * 2 + piece / 2] = to_bf16_pair(sum, 0);
}

using Sums = float[2][kRows / 2];

// Calls visit(i) for the eight rows from 8i on.
template <class Visit>
LANNER_DEVICE void for_each_eight(int rows, Visit visit) {
#pragma unroll
  for (int i = 0; i < kRows / 8; ++i) {
    if (i > 0 && i * 8 % kSliceRows == 0 && i * 8 >= rows) break;
    visit(i);
  }
}

// Fills the rings. Each warp copies its own weights.
class Copier {
 public:
  LANNER_DEVICE Copier(const Product& p, const WideJob& job, uint8_t* memory, int warp)
      : memory_(shared_address(memory)),
        rows_(job.rows),
        pitch_(p.int8.pitch),
        chunk_bytes_(job.part->packing.chunk_bytes),
        weights_at_(kWeightsAt + 2 * warp * kMostChunkBytes + lane_id() * 16) {
    const Int8Operand& in = p.int8;
    const int64_t cell = int64_t{job.first_chunk} * in.pitch + job.first_row;
    codes_ = in.codes + cell * kChunkColumns + threadIdx.x * 16;
    const void* plane = copies_sums() ? static_cast<const void*>(in.sums) : in.scales;
    factors_ = static_cast<const uint8_t*>(plane) + cell * 8 + threadIdx.x % kRowPairs * 16;
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      weights_[tile] = job.weights(p, 2 * warp + tile, chunk_bytes_) + lane_id() * 16;
    }
  }

  // Chunks must come in order.
  LANNER_DEVICE void start(int chunk) {
    const uint32_t stage = memory_ + chunk % kStages * kStageBytes;
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
#pragma unroll
      for (int at = 0; at < kMostChunkBytes; at += 512) {
        if (at + lane_id() * 16 >= chunk_bytes_) continue;
        copy16_async(stage + weights_at_ + tile * kMostChunkBytes + at, weights_[tile] + at);
      }
      weights_[tile] += chunk_bytes_;
    }
#pragma unroll
    for (int first = 0; first < kRows * 4; first += kThreads) {
      const int piece = first + threadIdx.x;
      if (piece < rows_ * 4) copy16_async(stage + piece * 16, codes_ + first * 16);
    }
    const int pair = threadIdx.x % kRowPairs;
    const uint32_t to =
        copies_sums() ? memory_ + kSumsAt + chunk % kSumSlots * kSumSlotBytes : stage + kScalesAt;
    if (threadIdx.x < 2 * kRowPairs && 2 * pair < rows_) copy16_async(to + pair * 16, factors_);
    codes_ += int64_t{pitch_} * kChunkColumns;
    factors_ += int64_t{pitch_} * 8;
  }

 private:
  static constexpr int kRowPairs = kRows / 2;
  static LANNER_DEVICE bool copies_sums() { return threadIdx.x >= kRowPairs; }

  uint32_t memory_;
  int rows_, pitch_, chunk_bytes_, weights_at_;
  const uint8_t *codes_, *factors_, *weights_[2];
};

// One loop serves every packing, since a choice for each chunk costs little beside 64 products.
LANNER_DEVICE void decode(const Packing& packing, const GeneralReader<>& general,
                          const uint8_t* bytes, int chunk, Int8Chunk (&out)[2]) {
  const auto read = [&]<Layout L>() {
    out[0] = read_int8<L>(bytes);
    out[1] = read_int8<L>(bytes + kMostChunkBytes);
  };
  switch (packing.layout) {
    case Layout::Int8: return read.operator()<Layout::Int8>();
    case Layout::Int6: return read.operator()<Layout::Int6>();
    case Layout::Int5: return read.operator()<Layout::Int5>();
    case Layout::Int4: return read.operator()<Layout::Int4>();
    case Layout::Int4Offset: return read.operator()<Layout::Int4Offset>();
    case Layout::Fp4: return read.operator()<Layout::Fp4>();
    case Layout::Table4: return read.operator()<Layout::Table4>();
    default:
      out[0] = to_int8(packing.codes, general.read(bytes, chunk));
      out[1] = to_int8(packing.codes, general.read(bytes + kMostChunkBytes, chunk, 1));
  }
}

// `Steps` of 16 columns share a weight's scale.
template <int Steps>
LANNER_DEVICE void multiply(const Int8Chunk (&weights)[2], const uint8_t* stage, int rows,
                            Sums& sums) {
  // By tile, step or group, and row. A scale has eight bits, so its product with kDotBias is exact.
  float scales[2][4][2], unbias[2][2][2];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int tile = i / 4, group = i / 2 % 2, row = i % 2;
#pragma unroll
    for (int step = 2 * group; step < 2 * group + 2; ++step) {
      const uint32_t pair = weights[tile].scales[step / Steps * Steps];
      scales[tile][step][row] =
          __uint_as_float(row ? pair & 0xffff0000 : pair << 16) * weights[0].unit;
    }
    const float first = scales[tile][2 * group][row], second = scales[tile][2 * group + 1][row];
    unbias[tile][group][row] = -kDotBias * (Steps == 2 ? first : first + second);
  }
  const int lane = lane_id();
  const uint32_t codes = shared_address(stage) + lane % 8 * 64 + (lane / 8 ^ lane / 2 % 4) * 16;
  const float4* input_scales = reinterpret_cast<const float4*>(stage + kScalesAt) + lane % 4;
  for_each_eight(rows, [&](int i) {
    uint32_t b[4];
    load_matrices(b, codes + i * 8 * kChunkColumns);
    const float4 four = input_scales[i * 4];
    const float by_group[2][2] = {{four.x, four.z}, {four.y, four.w}};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int group = j / 2, tile = j % 2, step = 2 * group;
      const auto& a = weights[tile].codes;
      float dots[4], later[4];
      if constexpr (Steps == 2) {
        biased_dots(dots, a[step], a[step + 1], b[step], b[step + 1]);
      } else {
        biased_dots(dots, a[step], b[step]);
        biased_dots(later, a[step + 1], b[step + 1]);
      }
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        float y = fmaf(dots[k], scales[tile][step][k / 2], unbias[tile][group][k / 2]);
        if constexpr (Steps == 1) y = fmaf(later[k], scales[tile][step + 1][k / 2], y);
        sums[tile][i * 4 + k] = fmaf(y, by_group[group][k % 2], sums[tile][i * 4 + k]);
      }
    }
  });
}

// As mma(), for the first eight columns.
LANNER_DEVICE void mma_of_eight(float* sum, const uint32_t (&a)[4], uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
      "{%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(b));
}

// Each of four lanes keeps one chunk's offsets, which together multiply the inputs' sums.
class Offsets {
 public:
  LANNER_DEVICE void keep(const Int8Chunk (&weights)[2], int chunk) {
    if (lane_id() % 4 != chunk % 4) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t* steps = weights[i / 4].offsets + i / 2 % 2;
      kept_[i / 4][i % 4] = pick_bytes(steps[0], steps[2], i % 2 ? 0x7632 : 0x5410);
    }
  }

  // `chunk` is the last that was kept. `Steps` share an offset.
  template <int Steps>
  LANNER_DEVICE void add(const uint8_t* memory, int chunk, int rows, Sums& sums) {
    // A lane with no chunk has zeros, and must multiply them by numbers.
    const int slot = min(chunk / 4 * 4 + lane_id() % 4, chunk) % kSumSlots;
    const uint2* inputs =
        reinterpret_cast<const uint2*>(memory + kSumsAt + slot * kSumSlotBytes) + lane_id() / 4;
    for_each_eight(rows, [&](int i) {
      const uint2 b = inputs[i * 8];
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        if constexpr (Steps == 2) {
          mma_of_eight(sums[tile] + i * 4, kept_[tile],
                       bits_of(__hadd2_rn(pair_of(b.x), pair_of(b.y))));
        } else {
          mma(sums[tile] + i * 4, kept_[tile], b.x, b.y);
        }
      }
    });
#pragma unroll
    for (int i = 0; i < 8; ++i) kept_[i / 4][i % 4] = 0;
  }

 private:
  uint32_t kept_[2][4] = {};
};

__global__ void __launch_bounds__(kThreads, 1)
    int8_kernel(const __grid_constant__ Product p, Stamp stamp) {
  extern __shared__ __align__(128) uint8_t memory[];
  wait_for_inputs(stamp);
  const WideJobs<false> jobs(p);
  if (blockIdx.x >= jobs.count()) return;
  const WideJob job = jobs[blockIdx.x];
  const Packing& packing = job.part->packing;
  const int warp = warp_id();
  const GeneralReader<> general(*job.part, job.range(p, 2 * warp, 2), job.part->grid);
  const bool has_offsets = packing.offset_kind != Packing::Offset::None;
  const bool by_sixteen = packing.groups == 4;
  Copier copier(p, job, memory, warp);
  const auto start_copy = [&](int chunk) {
    if (chunk < job.chunks) copier.start(chunk);
    commit_copies();
  };

  // Two warps share a scheduler. One meets the others before it decodes and one after, so that each
  // multiplies while the other waits for its loads.
  const bool decodes_late = warp >= kThreads / 64;
  const auto meet = [] { asm volatile("barrier.sync 0;" ::: "memory"); };

  Sums sums = {};
  Offsets offsets;
#pragma unroll 1
  for (int chunk = 0; chunk < kStages - 1; ++chunk) start_copy(chunk);
#pragma unroll 1
  for (int chunk = 0; chunk < job.chunks; ++chunk) {
    const uint8_t* stage = memory + chunk % kStages * kStageBytes;
    wait_for_copies<kStages - 2>();
    if (decodes_late) {
      meet();
      start_copy(chunk + kStages - 1);
    }
    __syncwarp();
    Int8Chunk weights[2];
    decode(packing, general, stage + kWeightsAt + 2 * warp * kMostChunkBytes, chunk, weights);
    offsets.keep(weights, chunk);
    if (!decodes_late) meet();
    const bool adds_offsets = has_offsets && (chunk % 4 == 3 || chunk + 1 == job.chunks);
    if (by_sixteen) {
      multiply<1>(weights, stage, job.rows, sums);
      if (adds_offsets) offsets.add<1>(memory, chunk, job.rows, sums);
    } else {
      multiply<2>(weights, stage, job.rows, sums);
      if (adds_offsets) offsets.add<2>(memory, chunk, job.rows, sums);
    }
    if (!decodes_late) start_copy(chunk + kStages - 1);
  }
#pragma unroll
  for (int tile = 0; tile < 2; ++tile) store_wide<kRows>(p, job, 2 * warp + tile, 0, sums[tile]);
}

}  // namespace

Int8Operand launch_round_to_int8(Queue& queue, const Product& p, uint8_t* room) {
  const int rows = p.kind == Product::Kind::Plain ? p.rows : p.rows + 8 * p.routing.places();
  const int64_t cells = Int8Operand::cells(p.in.width, rows);
  auto* scales = reinterpret_cast<float*>(room + cells * kChunkColumns);
  const Int8Operand rounded{room, scales, reinterpret_cast<uint16_t*>(scales + 2 * cells),
                            round_up(rows, 8)};
  const int* assignment_of = p.kind == Product::Kind::ExpertsIn ? p.order.assignment_of : nullptr;
  queue.launch(round_kernel, {dim3(ceil_div(rows * 4, kThreads), p.chunks()), kThreads},
               Rounding{p.in, rounded, rows, assignment_of, p.rows, p.routing.per_row()},
               {"round to int8", 3.25 * rows * p.in.width});
  return rounded;
}

void launch_wide_int8(Queue& queue, const Product& p, const Work& work) {
  const dim3 blocks(p.row_tiles() * p.blocks(kInt8WeightTiles) * p.splits);
  queue.launch(int8_kernel, {blocks, kThreads, kSharedBytes}, p, work);
}

}  // namespace lanner::cuda
