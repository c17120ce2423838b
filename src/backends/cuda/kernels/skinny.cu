// The product for decode. Reads each weight once, and is bound by that and by its own start-up.
//
// A block takes one or two tiles of weights, and its warps share out the columns. Each warp streams
// its chunks through a ring of its own in shared memory, so the loop has no block-wide barrier, and
// fills that ring before its inputs exist. The warps' sums are added in warp order, and the number
// of warps depends only on the matrix: that is what makes a row's bits independent of the batch.

#include <algorithm>

#include "backends/cuda/kernels/chunk.cuh"
#include "backends/cuda/kernels/product.h"
#include "backends/cuda/kernels/routing.cuh"

namespace lanner::cuda {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kInputRowBytes = kChunkColumns * 2;

constexpr int stage_bytes(int chunk_bytes, int tiles, int rows) {
  return tiles * chunk_bytes + rows * kInputRowBytes;
}

// About 7 KB a warp keeps enough bytes in flight and leaves room for the next kernel.
constexpr int ring_stages(int stage_bytes) { return std::clamp(7168 / stage_bytes, 2, 8); }

struct Skinny {
  Product product;
  int ring_bytes;
};

// The rows of one block.
struct RowTile {
  int expert = 0, first = 0, count = 0;

  LANNER_DEVICE int assignment(const Product& p, int i) const {
    return p.order.tiles ? __ldcg(p.order.assignment_of + first + i) : first + i;
  }
  LANNER_DEVICE int input_row(const Product& p, int i) const {
    return p.kind == Product::Kind::ExpertsIn ? assignment(p, i) / p.routing.chosen : first + i;
  }
  LANNER_DEVICE int output_row(const Product& p, int i) const {
    return p.kind == Product::Kind::ExpertsOut ? assignment(p, i) : first + i;
  }
};

LANNER_DEVICE RowTile find_rows(const Product& p) {
  const int index = blockIdx.y;
  if (p.kind == Product::Kind::Plain) {
    return {0, index * p.tile_rows, min(p.tile_rows, p.rows - index * p.tile_rows)};
  }
  if (!p.order.tiles) {
    const int rank = index % p.routing.chosen;
    const Choice choice = choose_experts(p.routing, index / p.routing.chosen, rank + 1);
    return {__shfl_sync(kAllLanes, choice.expert, rank), index, 1};
  }
  if (index >= __ldcg(p.order.tile_count)) return {};
  const ExpertTile* tile = p.order.tiles + index;
  return {__ldcg(&tile->expert), __ldcg(&tile->first_slot), __ldcg(&tile->slots)};
}

// The norm's factor for each row, from the squares that the operand's writer left; 8 lanes a row.
LANNER_DEVICE void find_factors(const Product& p, const RowTile& rows, float* factors) {
  const int chunks = p.chunks();
  for (int first = threadIdx.x / 32 * 4; first < rows.count; first += blockDim.x / 8) {
    const int i = min(first + lane_id() / 8, rows.count - 1);
    const float4* squares =
        reinterpret_cast<const float4*>(p.in.squares) + int64_t{rows.input_row(p, i)} * chunks;
    float sum = 0;
#pragma unroll 4
    for (int chunk = lane_id() % 8; chunk < chunks; chunk += 8) {
      const float4 four = squares[chunk];
      sum += (four.x + four.y) + (four.z + four.w);
    }
    sum = warp_sum<8>(sum);
    if (lane_id() % 8 == 0) {
      factors[first + lane_id() / 8] = rms_factor(sum, p.in.width, p.in.norm.epsilon);
    }
  }
}

// Finishes one tile for 8 rows. A lane has two neighbouring outputs of two rows. What it needs from
// memory is fetched while the product runs.
class Epilogue {
 public:
  LANNER_DEVICE void fetch(const Product& p, const Matrix& part, const RowTile& rows, int tile,
                           int first_row) {
    column_ = tile * kTileRows + lane_id() / 4 * 2;
    first_ = first_row + lane_id() % 4 * 2;
    if (part.bias) {
      bias_ = *reinterpret_cast<const float2*>(part.bias + rows.expert * part.tiles * kTileRows +
                                               column_);
    }
    if (p.out.operand.norm.gain) {
      gain_ = *reinterpret_cast<const float2*>(p.out.operand.norm.gain + column_);
    }
    const Floats& extra = p.up.data ? p.up : p.residual;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (extra.data && first_ + i % 2 < rows.count && column_ + i / 2 < part.rows) {
        extra_[i] = row_of(extra, rows.first + first_ + i % 2)[column_ + i / 2];
      }
    }
  }

  LANNER_DEVICE void finish(const Product& p, const Matrix& part, const RowTile& rows, float4 sums,
                            const float* factors) const {
#pragma unroll 1
    for (int i = 0; i < min(2, rows.count); ++i) {
      const bool live = first_ + i < rows.count;
      const int row = live ? rows.output_row(p, first_ + i) : 0;
      const float factor = live && p.in.squares ? factors[first_ + i] : 1;
      float2 y = {fmaf(i ? sums.y : sums.x, factor, bias_.x),
                  fmaf(i ? sums.w : sums.z, factor, bias_.y)};
      if (p.gated) {
        if (live) store_gated(p, part, row, y);
        continue;
      }
      const float2 extra = {i ? extra_[1] : extra_[0], i ? extra_[3] : extra_[2]};
      if (p.up.data) {
        y = {gate(p.curve, y.x, extra.x), gate(p.curve, y.y, extra.y)};
      } else {
        y = {activate(p.curve, y.x) + extra.x, activate(p.curve, y.y) + extra.y};
      }
      store(p, part, row, live, y);
    }
  }

 private:
  // Padding comes out as zero, here and below: its weights and biases are zero, as is any curve at
  // 0.
  LANNER_DEVICE void store_gated(const Product& p, const Matrix& part, int row, float2 y) const {
    const float out = gate(p.curve, y.x, y.y);
    if (p.out.floats.data && column_ < part.rows) row_of(p.out.floats, row)[column_ / 2] = out;
    if (p.out.operand.data) *element_of(p.out.operand, row, column_ / 2) = to_bf16_pair(out, 0);
  }

  LANNER_DEVICE void store(const Product& p, const Matrix& part, int row, bool live,
                           float2 y) const {
    if (live && p.out.floats.data) {
      float* out = row_of(p.out.floats, row) + part.first_column + column_;
      if (column_ < part.rows) out[0] = y.x;
      if (column_ + 1 < part.rows) out[1] = y.y;
    }
    const Operand& operand = p.out.operand;
    if (live && operand.data) {
      *reinterpret_cast<uint32_t*>(element_of(operand, row, column_)) =
          to_bf16_pair(y.x * gain_.x, y.y * gain_.y);
    }
    if (operand.squares) {
      float sum = fmaf(y.x, y.x, y.y * y.y);
#pragma unroll
      for (int step = 4; step < 32; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
      if (live && lane_id() < 4) operand.squares[row * part.tiles + column_ / kTileRows] = sum;
    }
  }

  int column_ = 0, first_ = 0;
  float2 bias_ = {0, 0}, gain_ = {1, 1};
  float extra_[4] = {};
};

// One warp's pass over its chunks.
template <Layout L, int Tiles, int Rows>
class Ring {
 public:
  static constexpr int kGroups = ceil_div(Rows, 8);

  LANNER_DEVICE Ring(const Product& p, const Matrix& part, int first_tile, uint8_t* memory)
      : memory_(memory), tile_stride_(p.chunks() * kChunkBytes) {
    const int warp = warp_id(), warp_bits = 31 - __clz(blockDim.x / 32);
    first_chunk_ = p.chunks() * warp >> warp_bits;
    chunks_ = (p.chunks() * (warp + 1) >> warp_bits) - first_chunk_;
    weights_ = part.data + int64_t{first_tile} * tile_stride_ + first_chunk_ * kChunkBytes +
               lane_id() * 16;
  }

  LANNER_DEVICE void start_weights() {
#pragma unroll 1
    for (int i = 0; i < min(kStages, chunks_); ++i) copy_weights(i * kStageBytes);
  }

  LANNER_DEVICE void start_inputs(const Product& p, const RowTile& rows) {
    input_stride_ = p.in.pitch * kChunkColumns;
    inputs_ = p.in.data + int64_t{first_chunk_} * input_stride_;
#pragma unroll
    for (int i = 0; i < kInputCopies; ++i) {
      // Source and ring swizzle by their own row numbers.
      const int local = i * 4 + lane_id() / 8;
      const int row = local < rows.count ? rows.input_row(p, local) : -1;
      input_offsets_[i] = row < 0 ? -1 : row * kChunkColumns + ((lane_id() ^ local ^ row) & 7) * 8;
    }
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
      if (i < chunks_) copy_inputs(i * kStageBytes);
      commit_copies();
    }
  }

  LANNER_DEVICE void multiply(int rows, float (&sums)[Tiles][kGroups][4]) {
    uint32_t input_addresses[kGroups][2];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int row = min(group * 8 + lane_id() % 8, rows - 1);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        input_addresses[group][half] = shared_address(memory_) + Tiles * kChunkBytes +
                                       row * kInputRowBytes +
                                       ((half * 4 + lane_id() / 8) ^ row % 8) * 16;
      }
    }
    int stage = 0;
#pragma unroll 1
    for (int left = chunks_; left > 0; --left) {
      wait_for_copies<kStages - 1>();
      __syncwarp();
      uint32_t b[kGroups][2][4];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        load_matrices(b[group][0], input_addresses[group][0] + stage);
        load_matrices(b[group][1], input_addresses[group][1] + stage);
      }
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const Chunk<L> chunk(memory_ + stage + tile * kChunkBytes);
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          uint32_t a[4];
          chunk.decode(step, a);
#pragma unroll
          for (int group = 0; group < kGroups; ++group) {
            const uint32_t* columns = b[group][step / 2] + step % 2 * 2;
            mma(sums[tile][group], a, columns[0], columns[1]);
          }
        }
      }
      __syncwarp();
      if (left > kStages) {
        copy_weights(stage);
        copy_inputs(stage);
      }
      commit_copies();
      stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
    }
  }

 private:
  static constexpr int kChunkBytes = Chunk<L>::kBytes;
  static constexpr int kStageBytes = stage_bytes(kChunkBytes, Tiles, Rows);
  static constexpr int kStages = ring_stages(kStageBytes);
  static constexpr int kInputCopies = ceil_div(Rows, 4);

  LANNER_DEVICE void copy_weights(int stage) {
    const uint32_t to = shared_address(memory_) + stage + lane_id() * 16;
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      copy_chunk_async<kChunkBytes>(to + tile * kChunkBytes, weights_ + tile * tile_stride_);
    }
    weights_ += kChunkBytes;
  }

  LANNER_DEVICE void copy_inputs(int stage) {
    const uint32_t to = shared_address(memory_) + stage + Tiles * kChunkBytes + lane_id() * 16;
#pragma unroll
    for (int i = 0; i < kInputCopies; ++i) {
      if (input_offsets_[i] >= 0) copy16_async(to + i * 512, inputs_ + input_offsets_[i]);
    }
    inputs_ += input_stride_;
  }

  uint8_t* memory_;
  const uint8_t* weights_;
  const uint16_t* inputs_;
  int tile_stride_, input_stride_, first_chunk_, chunks_;
  int input_offsets_[kInputCopies];
};

template <int Tiles, int Rows>
__global__ void __maxnreg__(Rows > 8 ? 96 : 80)
    skinny_kernel(const __grid_constant__ Skinny arguments, Stamp stamp) {
  constexpr int kGroups = ceil_div(Rows, 8);
  extern __shared__ __align__(128) uint8_t rings[];
  __shared__ float factors[kSkinnyRows];
  const Product& p = arguments.product;

  // The choice of experts is an input. The next kernel starts only once it is known, and so can use
  // it to fetch its own weights early.
  const bool waits_first = p.kind == Product::Kind::ExpertsIn;
  if (waits_first) wait_for_inputs(stamp);
  let_next_kernel_start();
  const RowTile rows = find_rows(p);
  if (rows.count == 0) return;
  int tile = blockIdx.x * Tiles, part_index = 0;
  while (tile >= p.parts[part_index].tiles) tile -= p.parts[part_index++].tiles;
  const Matrix& part = p.parts[part_index];

  const int warp = warp_id();
  const bool finishes = warp < Tiles * kGroups;
  uint8_t* memory = rings + warp * arguments.ring_bytes;
  Epilogue epilogue;
  float sums[Tiles][kGroups][4] = {};
  with_layout(part.layout, [&](auto tag) {
    Ring<decltype(tag)::kLayout, Tiles, Rows> ring(p, part, rows.expert * part.tiles + tile,
                                                   memory);
    ring.start_weights();
    if (!waits_first) wait_for_inputs(stamp);
    ring.start_inputs(p, rows);
    if (finishes) epilogue.fetch(p, part, rows, tile + warp / kGroups, warp % kGroups * 8);
    if (p.in.squares) find_factors(p, rows, factors);
    ring.multiply(rows.count, sums);
  });

#pragma unroll
  for (int i = 0; i < Tiles * kGroups; ++i) {
    const float* four = sums[i / kGroups][i % kGroups];
    reinterpret_cast<float4*>(memory)[i * 32 + lane_id()] = {four[0], four[1], four[2], four[3]};
  }
  __syncthreads();
  if (!finishes) return;
  float4 total = {};
#pragma unroll 4
  for (int from = 0; from < blockDim.x / 32; ++from) {
    const float4 four =
        reinterpret_cast<const float4*>(rings + from * arguments.ring_bytes)[threadIdx.x];
    total = {total.x + four.x, total.y + four.y, total.z + four.z, total.w + four.w};
  }
  epilogue.finish(p, part, rows, total, factors);
}

int ring_bytes(const Product& p, int tiles, int rows) {
  int most = 0;
  for (int i = 0; i < p.part_count; ++i) {
    const int stage = stage_bytes(layout_info(p.parts[i].layout).chunk_bytes(), tiles, rows);
    most = std::max(most, stage * ring_stages(stage));
  }
  return round_up(most, 128);
}

// The tiles that one row multiplies.
int tiles_for_a_row(const Product& p) {
  return p.blocks(1) * (p.kind == Product::Kind::Plain ? 1 : p.routing.chosen);
}

// As few as fill the card, since long runs of chunks hide a block's start and end.
int warps_for(const Card& card, const Product& p) {
  int warps = 4;
  while (warps < kMaxWarps &&
         tiles_for_a_row(p) * warps < card.multiprocessors * tune("T_FILL", 14) &&
         p.chunks() >= warps * tune("T_MINCH", 4) &&
         2 * warps * ring_bytes(p, 2, kSkinnyRows) < card.shared_bytes) {
    warps *= 2;
  }
  return warps;
}

}  // namespace

int skinny_tile_rows(int rows) { return rows <= 2 ? 2 : rows <= 8 ? 8 : kSkinnyRows; }

void launch_skinny(Queue& queue, const Product& p, const Work& work) {
  // Two tiles share their inputs and their overhead, if there are blocks enough.
  const int all_tiles = p.blocks(1) * p.row_tiles();
  const int least = p.tile_rows > 2 ? tune("T_PAIR8", 190) : tune("T_PAIR", 700);
  const int tiles =
      p.tile_rows > 8 || all_tiles * 100 >= queue.card().multiprocessors * least ? 2 : 1;
  auto* kernel = p.tile_rows > 8   ? skinny_kernel<2, kSkinnyRows>
                 : p.tile_rows > 2 ? (tiles == 2 ? skinny_kernel<2, 8> : skinny_kernel<1, 8>)
                                   : (tiles == 2 ? skinny_kernel<2, 2> : skinny_kernel<1, 2>);
  const Skinny arguments{p, ring_bytes(p, tiles, p.tile_rows)};
  const int warps = warps_for(queue.card(), p);
  queue.launch(kernel,
               {dim3(p.blocks(tiles), p.row_tiles()), warps * 32, warps * arguments.ring_bytes},
               arguments, work);
}

}  // namespace lanner::cuda
