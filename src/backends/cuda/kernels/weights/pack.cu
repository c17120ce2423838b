// Rearranges a checkpoint's rows into chunks, a warp to a chunk. It runs behind a far slower copy
// from the host, so it reads one weight at a time through the format's traits.

#include <cuda_fp16.h>

#include "backends/cuda/kernels/weights/grid_codes.cuh"
#include "backends/cuda/kernels/weights/pack.h"
#include "backends/cuda/kernels/weights/packings.h"
#include "quant/grid_traits.h"
#include "quant/strips.h"

namespace lanner::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kMostChunkWords = layout_info(Layout::Dense).chunk_bytes() / 4;

// The chunk that this warp builds, in shared memory.
struct Draft {
  const Pack& p;
  int tile, first_column;
  uint32_t* words;

  // Of the low half of pair j; see codes.cuh.
  LANNER_DEVICE int row(int j) const { return lane_id() / 4 * 2 + j % 2; }
  LANNER_DEVICE int column(int j) const { return first_column + j / 2 * 8 + lane_id() % 4 * 2; }

  // Null for padding.
  LANNER_DEVICE const uint8_t* source(int row_in_tile, int column) const {
    const int row = tile * kTileRows + row_in_tile;
    if (row >= p.rows || column >= p.columns) return nullptr;
    const int64_t expert_at = blockIdx.y * p.expert_bytes;
    if (!p.sources[1]) return p.sources[0] + expert_at + row * p.planes.row_bytes;
    return (row % 2 ? p.sources[1] : p.sources[0]) + expert_at + row / 2 * p.planes.row_bytes;
  }

  LANNER_DEVICE void put(int bit, uint32_t value) const {
    atomicXor(words + bit / 32, value << bit % 32);
  }
};

// One weight's place in the checkpoint.
template <class Tag>
struct Source {
  using T = Traits<Tag::kFormat>;
  static constexpr bool kIsScaled = is_scaled(Tag::kFormat);

  const Planes& planes;
  const uint8_t* row;
  int column;

  LANNER_DEVICE Source(const Draft& draft, int row_in_tile, int at)
      : planes(draft.p.planes), row(draft.source(row_in_tile, at)), column(at) {}

  LANNER_DEVICE explicit operator bool() const { return row != nullptr; }
  LANNER_DEVICE const uint8_t* block() const {
    return row + column / Tag::kBlockWeights * Tag::kBlockBytes;
  }
  LANNER_DEVICE int index() const { return column % Tag::kBlockWeights; }
  LANNER_DEVICE int group() const { return index() / T::kGroup; }
  LANNER_DEVICE float plane_scale() const {
    return kIsScaled ? planes.scale(row, column / planes.scaling.group) : 1;
  }
  LANNER_DEVICE int zero() const { return planes.zero(row, column / planes.scaling.group); }
  LANNER_DEVICE float scale() const { return T::scale(block(), group()) * plane_scale(); }
};

template <class T>
concept HasTwoLevels = requires(const uint8_t* block) { T::group_scale(block, 0); };
template <class T>
concept HasMinimums = requires(const uint8_t* block) { T::group_offset(block, 0); };

LANNER_DEVICE void put_floats(const Draft& draft) {
  const Format format = draft.p.format;
  const auto weight = [&](int row, int column) {
    const uint8_t* source = draft.source(row, column);
    if (!source) return 0.0F;
    if (format == Format::F32) return reinterpret_cast<const float*>(source)[column];
    const uint16_t bits = reinterpret_cast<const uint16_t*>(source)[column];
    return format == Format::F16 ? f16_to_float(bits) : bf16_to_float(bits);
  };
#pragma unroll 1
  for (int j = 0; j < 16; ++j) {
    draft.words[word_index(16, 32, lane_id(), j)] = to_bf16_pair(
        weight(draft.row(j), draft.column(j)), weight(draft.row(j), draft.column(j) + 1));
  }
}

// A lane builds its own words of codes in registers. Streamed experts pass here in every long step.
template <class Tag>
LANNER_DEVICE void put_codes(const Draft& draft) {
  using T = Traits<Tag::kFormat>;
  constexpr Codes kCodes = packing_for(Tag::kFormat, true).codes;
  constexpr int kLowBits = planes_of(kCodes).low_bits, kHighBits = planes_of(kCodes).high_bits;
  const int lane = lane_id();
  const bool is_spread = spreads_codes(Tag::kFormat) && draft.p.from_strips;
  uint32_t low[kLowBits] = {}, high[kHighBits + 1] = {};
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    // 32 columns of a row, which are in one block, and are all padding or none.
    const int row = run % 2, side = run / 2;
    const Source<Tag> source(draft, draft.row(row), draft.first_column + side * 32);
    const unsigned first = (source.index() & -32) + lane % 4 * 2;
    uint32_t codes[8] = {};
    if (source) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int index = static_cast<int>((first + i / 2 * 8 + i % 2) % Tag::kBlockWeights);
        codes[i] = T::code(source.block(), is_spread ? spread_index(T::kBits, index) : index);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int j = side * 8 + i / 2 * 2 + row, half = i % 2;
      const uint32_t code = codes[i];
      if constexpr (kCodes == Codes::E4m3) {
        low[row * 4 + j / 4] |= code << (j / 2 % 2 * 2 + half) * 8;
      } else if constexpr (kCodes == Codes::Table4) {
        low[j / 4] |= (code ^ 8) << 4 * table4_nibble(j % 4, half);
      } else if constexpr (kCodes == Codes::Fp4) {
#pragma unroll
        for (int bit = 0; bit < 4; ++bit) {
          low[j / 4] |= (code >> bit & 1) << (fp4_bit_position(j % 4, bit) + 16 * half);
        }
      } else {
        low[j * kLowBits / 16] |= (code & ((1 << kLowBits) - 1)) << (j * kLowBits % 16 + 16 * half);
        high[j * kHighBits / 16] |= code >> kLowBits << (j * kHighBits % 16 + 16 * half);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kLowBits; ++i) {
    draft.words[kCodes == Codes::E4m3 ? e4m3_bytes_at(lane, i / 4) / 4 + i % 4
                                      : word_index(kLowBits, 32, lane, i)] = low[i];
  }
  if constexpr (kHighBits > 0) {
#pragma unroll
    for (int i = 0; i < kHighBits; ++i) {
      draft.words[32 * kLowBits + word_index(kHighBits, 32, lane, i)] = high[i];
    }
  }
}

// code(j, half) is 0, 1 or 2.
template <class Code>
LANNER_DEVICE void put_trits(const Draft& draft, Code code) {
#pragma unroll 1
  for (int i = 0; i < 6; ++i) {
    const int five = i / 2, half = i % 2;
    int digits = 0;
#pragma unroll 1
    for (int j = 5 * five; j < 5 * five + 5; ++j) digits = digits * 3 + code(j, half);
    const int byte =
        five < 2 ? lane_id() * 4 + five + 2 * half : kLastTritBytesAt + lane_id() * 2 + half;
    draft.put(byte * 8, ceil_div(digits * 256, 243));
  }
  draft.put(kTritNibblesAt * 8 + lane_id() * 4, code(15, 0) | code(15, 1) << 2);
}

// Of the four lanes that have this pair of rows.
LANNER_DEVICE void hide(const Draft& draft, int rows, int nibble, uint32_t bits) {
  const int signs_at = grid_planes_of(draft.p.packing.codes).signs_at();
  draft.put(signs_at * 8 + (rows * 4 + 3) * 32 + hidden_nibble_at(nibble), bits);
}

template <class Tag>
LANNER_DEVICE void put_indices(const Draft& draft) {
  using T = Traits<Tag::kFormat>;
  constexpr bool kHasDelta = Tag::kFormat == Format::IQ1_S || Tag::kFormat == Format::IQ1_M;
  const GridPlanes planes = grid_planes_of(draft.p.packing.codes);
  const int lane = lane_id(), words = planes.index_words;
#pragma unroll 1
  for (int i = 0; i < 4 * words; ++i) {
    const int word = i / 4, k = i % 4, j = run_of_index(words, lane, word, k);
    const Source<Tag> source(draft, draft.row(j), draft.column(j));
    if (!source) continue;
    int index = T::index(source.block(), source.index() / T::kEntryWeights);
    if constexpr (kHasDelta) index += T::delta(source.block(), source.index() / 8) < 0 ? 2048 : 0;
    draft.put((lane * 4 * words + i) * 8, index & 255);
    if (Tag::kFormat == Format::IQ2_XS) hide(draft, lane / 4, lane % 4, index >> 8 << k);
    for (int plane = word; plane < planes.nibble_planes; plane += words) {
      draft.put(planes.nibble_bit(plane, lane) + k, index >> (8 + plane / words) & 1);
    }
  }
  if constexpr (!kHasDelta) {
#pragma unroll 1
    for (int j = 0; j < 16; ++j) {
      const Source<Tag> source(draft, draft.row(j), draft.column(j));
      const int signs = source ? T::signs(source.block(), source.index() / 8) >> lane % 4 * 2 : 0;
      draft.put(planes.signs_at() * 8 + lane * 32,
                (signs & 1U) << sign_bit(j, 0) | (signs >> 1 & 1U) << sign_bit(j, 1));
    }
  }
}

template <class Tag>
LANNER_DEVICE uint32_t scale_field(const Packing& packing, const Source<Tag>& source) {
  using T = Traits<Tag::kFormat>;
  if (packing.scale.bits == 16)
    return to_bf16_pair(source.scale() * scale_factor(packing.codes), 0);
  if constexpr (Tag::kFormat == Format::MXFP4) {
    return source.block()[0];
  } else if constexpr (Tag::kFormat == Format::NVFP4) {
    return source.scale() == 0 ? 0 : source.block()[source.group()] & 127;
  } else if constexpr (HasTwoLevels<T>) {
    const int scale = T::group_scale(source.block(), source.group());
    if constexpr (Tag::kFormat == Format::IQ1_S) {
      return scale / 2 + (T::delta(source.block(), source.index() / 8) < 0 ? 8 : 0);
    }
    return uses_grid(Tag::kFormat) ? scale / 2 : T::kHasOffset ? scale : scale + 128;
  } else {
    return 0;
  }
}

// Codes decode to values around zero, which halves the error of rounding the scale to bf16. A
// stored offset makes up for it.
template <class Tag>
LANNER_DEVICE uint32_t offset_field(const Packing& packing, const Source<Tag>& source) {
  using T = Traits<Tag::kFormat>;
  if constexpr (!uses_grid(Tag::kFormat)) {
    if (packing.offset_kind == Packing::Offset::Zero) return source.zero();
    if constexpr (HasMinimums<T>) {
      if (packing.offset.bits < 16) return T::group_offset(source.block(), source.group());
    }
    const int middle = 1 << (T::kBits - 1);
    const auto value = Source<Tag>::kIsScaled ? middle - source.zero() : T::value(middle);
    const float offset =
        source.scale() * static_cast<float>(value) - T::offset(source.block(), source.group());
    return to_bf16_pair(offset * (1 / kTinyCodesSumFactor), 0);
  } else {
    return 0;
  }
}

template <class Tag>
LANNER_DEVICE void put_fields(const Draft& draft) {
  const Packing& packing = draft.p.packing;
#pragma unroll 1
  for (int i = lane_id(); i < kTileRows * packing.groups; i += 32) {
    const int entry = i / 2, row = i % 2, rows = entry / packing.groups;
    const int group = entry % packing.groups;
    const Source<Tag> source(draft, 2 * rows + row,
                             draft.first_column + group * kChunkColumns / packing.groups);
    if (!source) continue;
    const int at = packing.scales_at * 8 + entry * packing.entry_bits();
    if (Tag::kFormat == Format::IQ2_XXS) {
      hide(draft, rows, 2 * group + row, scale_field(packing, source));
    } else if (packing.scale.bits > 0) {
      draft.put(at + row * packing.scale.bits, scale_field(packing, source));
    }
    if (packing.offset.bits > 0) {
      draft.put(at + 2 * packing.scale.bits + row * packing.offset.bits,
                offset_field(packing, source));
    }
  }
}

template <class Tag>
LANNER_DEVICE void write_block_scales(const Draft& draft) {
  using T = Traits<Tag::kFormat>;
  const Packing& packing = draft.p.packing;
  const int row = lane_id() % kTileRows, column = draft.first_column + lane_id() / kTileRows * 32;
  if (packing.block_words == 0 || column % (1 << packing.block_shift) != 0) return;
  const Source<Tag> source(draft, row, column);
  float first = 0, second = 0;
  if (source) {
    if constexpr (HasTwoLevels<T>) {
      first = T::block_scale(source.block());
      if constexpr (HasMinimums<T>) second = T::block_offset(source.block());
    } else {
      first = Source<Tag>::kIsScaled ? source.plane_scale() : source.scale();
    }
  }
  const int64_t block =
      int64_t{blockIdx.y} * packing.blocks(draft.p.chunks) + (column >> packing.block_shift);
  uint32_t* out =
      draft.p.block_scales + block * draft.p.block_stride + draft.tile * 8 * packing.block_words;
  if (packing.block_type == Format::F32) {
    out[row % 2 * 8 + row / 2] = __float_as_uint(first);
  } else if (packing.block_type == Format::BF16) {
    reinterpret_cast<uint16_t*>(out)[row] = to_bf16_pair(first, 0);
  } else {
    reinterpret_cast<__half*>(out)[row] = first;
    if (packing.block_words == 2) reinterpret_cast<__half*>(out)[kTileRows + row] = second;
  }
}

template <class Tag>
LANNER_DEVICE void put_blocks(const Draft& draft) {
  if constexpr (uses_grid(Tag::kFormat)) {
    put_indices<Tag>(draft);
  } else if constexpr (Tag::kFormat == Format::TQ1_0) {
    put_trits(draft, [&](int j, int half) {
      const Source<Tag> source(draft, draft.row(j), draft.column(j) + half);
      return source ? Traits<Tag::kFormat>::code(source.block(), source.index()) : 0;
    });
  } else {
    put_codes<Tag>(draft);
  }
  put_fields<Tag>(draft);
  write_block_scales<Tag>(draft);
}

// `Tag` is void for floats.
template <class Tag>
__global__ void pack_kernel(const __grid_constant__ Pack p, Stamp stamp) {
  __shared__ uint32_t drafts[kWarps][kMostChunkWords];
  wait_for_inputs(stamp);
  const int index = blockIdx.x * kWarps + threadIdx.x / 32, words = p.packing.chunk_bytes / 4;
  if (index >= p.tiles * p.chunks) return;
  const Draft draft{p, index / p.chunks, index % p.chunks * kChunkColumns,
                    drafts[threadIdx.x / 32]};
#pragma unroll 1
  for (int i = lane_id(); i < words; i += 32) draft.words[i] = 0;
  __syncwarp();
  if constexpr (std::is_void_v<Tag>) {
    put_floats(draft);
  } else {
    put_blocks<Tag>(draft);
  }
  __syncwarp();
  uint32_t* out = reinterpret_cast<uint32_t*>(p.out) +
                  (int64_t{blockIdx.y} * p.tiles * p.chunks + index) * words;
#pragma unroll 1
  for (int i = lane_id(); i < words; i += 32) out[i] = draft.words[i];
}

}  // namespace

void launch_pack(Queue& queue, const Pack& pack) {
  auto* kernel = pack_kernel<void>;
  if (is_quantized(pack.format)) {
    with_block_format(pack.format, [&](auto tag) { kernel = pack_kernel<decltype(tag)>; });
  }
  queue.fence();
  queue.launch(kernel,
               {dim3(ceil_div(pack.tiles * pack.chunks, kWarps), pack.experts), kWarps * 32}, pack,
               {"pack"});
}

}  // namespace lanner::cuda
