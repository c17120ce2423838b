#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "backends/cuda/kernels/products/product.h"
#include "backends/cuda/kernels/weights/grid_codes.cuh"
#include "backends/cuda/kernels/weights/packings.h"

// A chunk's weights in bf16: its codes times their scales. codes.cuh has the order.

namespace lanner::cuda {

LANNER_DEVICE __nv_bfloat162 for_row(uint32_t pair_of_rows, int row) {
  return row ? __high2bfloat162(pair_of(pair_of_rows)) : __low2bfloat162(pair_of(pair_of_rows));
}

template <Layout L>
class TunedChunk {
 public:
  LANNER_DEVICE explicit TunedChunk(const uint8_t* bytes) : codes_(bytes) {
    load_words<kScaleWords, 8>(scales_, bytes + code_bytes(kCodes), lane_id() / 4);
  }

  // The 16 columns from step * 16, divided by the packing's sum_factor.
  LANNER_DEVICE void decode(int step, uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = bits_of(weights(step * 4 + i));
  }

 private:
  static constexpr Codes kCodes = layout_info(L).codes;
  static constexpr int kGroup = layout_info(L).group, kScaleWords = layout_info(L).scale_words();
  static constexpr bool kHasOffset = layout_info(L).has_offset;
  using Words = CodeWords<kCodes>;

  LANNER_DEVICE __nv_bfloat162 weights(int j) const {
    if constexpr (L == Layout::Dense) {
      return codes_.pair(j);
    } else {
      const uint32_t* fields = scales_ + j / 4 * 16 / kGroup * (1 + kHasOffset);
      const int row = j % 2;
      if constexpr (kHasOffset) {
        return __hfma2(codes_.pair(j), for_row(fields[0], row), for_row(fields[1], row));
      } else if constexpr (L == Layout::Fp4 || L == Layout::Table4) {
        return __hmul2_rn(codes_.pair(j), for_row(fields[0], row));
      } else {
        // A scale times a power of two is exact, so one instruction can both center and scale.
        const __nv_bfloat162 scales = pair_of(fields[0]);
        const __nv_bfloat162 lowered =
            Words::lift(j) ? __hmul2_rn(scales, pair_of(halved(Words::lift(j)) * kBothHalves))
                           : scales;
        return __hfma2(codes_.unsigned_pair(j), for_row(bits_of(lowered), row),
                       for_row(bits_of(__hmul2_rn(scales, Words::less_middle())), row));
      }
    }
  }

  Words codes_;
  uint32_t scales_[kScaleWords + 1];
};

struct GeneralChunk {
  uint32_t pairs[16];
  uint32_t scales[4], offsets[4] = {};  // for each step

  LANNER_DEVICE void decode(int step, uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = bits_of(__hfma2(pair_of(pairs[step * 4 + i]), for_row(scales[step], i % 2),
                             for_row(offsets[step], i % 2)));
    }
  }
};

// The chunks that a warp will read, of `tile` and the tiles after it.
struct ChunkRange {
  int expert, tile, first_chunk, chunks, chunks_in_tile;
};

// Reads the chunks of one matrix from wherever a kernel has put them.
template <Layout L>
struct TunedReader {
  static constexpr bool kIsGeneral = false, kIsFixed = true, kLongStages = L == Layout::Table4;

  LANNER_DEVICE TunedReader(const Matrix&, const ChunkRange&, const uint32_t*) {}
  static constexpr int chunk_bytes() { return layout_info(L).chunk_bytes(); }
  LANNER_DEVICE TunedChunk<L> read(const uint8_t* bytes, int, int = 0) const {
    return TunedChunk<L>(bytes);
  }
};

// Each of four lanes works out the scales for 16 columns. They round as a tuned layout's do. Unless
// a format is `Fixed`, it reads any packing, and chooses the codes anew for each chunk. If one
// is, its blocks are whole pairs of chunks, and either chunk's number will do for both.
template <Format... Fixed>
class GeneralReader {
  LANNER_DEVICE decltype(auto) packing() const {
    if constexpr (sizeof...(Fixed) > 0) {
      constexpr Packing kPacking = packing_for({Fixed..., {.group = kWholeRow}}, true);
      return Packing(kPacking);
    } else {
      return (packing_);
    }
  }
  LANNER_DEVICE int block_shift() const {
    return (is_scaled(Fixed) || ...) ? packing_.block_shift : packing().block_shift;
  }

 public:
  static constexpr bool kIsGeneral = true, kIsFixed = sizeof...(Fixed) > 0;
  static constexpr bool kReadsGrid = (uses_grid(Fixed) || ...), kLongStages = kReadsGrid;

  // `grid` is the matrix's, or a copy of it.
  LANNER_DEVICE GeneralReader(const Matrix& part, const ChunkRange& range, const uint32_t* grid)
      : packing_(part.packing), grid_(grid), stride_(part.tiles * 8 * packing().block_words) {
    const int entry = lane_id() * packing().groups / 4;
    entry_bit_ = packing().codes == Codes::Iq2Xxs ? hidden_nibble_at(entry % 2 * 2)
                                                  : entry * packing().entry_bits();
    column_ = range.first_chunk * kChunkColumns + lane_id() % 4 * 16;
    blocks_ = part.block_scales +
              int64_t{range.expert} * packing_.blocks(range.chunks_in_tile) * stride_ +
              range.tile * 8 * packing().block_words + lane_id() / 4;
    if (packing().block_words == 0 || range.chunks == 0) return;
    const int end = packing_.blocks(range.first_chunk + range.chunks);
#pragma unroll 1
    for (int block = (range.first_chunk * kChunkColumns >> block_shift()) + lane_id(); block < end;
         block += 32) {
      prefetch_to_l2(blocks_ + block * stride_);
    }
  }

  LANNER_DEVICE int chunk_bytes() const { return packing().chunk_bytes; }

  // `chunk` and `tile` count from the range's.
  LANNER_DEVICE GeneralChunk read(const uint8_t* bytes, int chunk, int tile = 0) const {
    uint32_t block[2] = {0x3c003c00, 0};  // ones, in f16
    const unsigned index = (column_ + chunk * kChunkColumns) >> block_shift();
    const auto* at = reinterpret_cast<const uint32_t*>(reinterpret_cast<const uint8_t*>(blocks_) +
                                                       uint64_t{index} * (4U * stride_)) +
                     tile * 8 * packing().block_words;
    if (packing().block_words > 0) block[0] = __ldg(at);
    if (packing().block_words > 1) block[1] = __ldg(at + 8);

    const auto* entries = reinterpret_cast<const uint32_t*>(bytes + packing().scales_at);
    uint32_t entry = entries[entry_bit_ / 32];
    GeneralChunk out;
    if (uses_grid(packing().codes)) {
      const uint32_t hidden = decode_grid(packing().codes, bytes, grid_, out.pairs);
      if (packing().codes == Codes::Iq2Xxs) entry = hidden;
    } else {
      decode_planes(bytes, out.pairs);
    }

    const float2 outer = packing().block_type == Format::F16 ? from_f16(block[0])
                         : packing().block_type == Format::BF16
                             ? __bfloat1622float2(pair_of(block[0]))
                             : float2{__uint_as_float(block[0]), __uint_as_float(block[1])};
    const float2 inner = read_field(packing().scale, entry, entry_bit_);
    const float2 scale = {outer.x * packing().factor * inner.x,
                          outer.y * packing().factor * inner.y};
    share(scale, out.scales);
    if (packing().offset_kind == Packing::Offset::None) return out;

    const int bit = entry_bit_ + 2 * packing().scale.bits;
    const float2 field = read_field(packing().offset, entries[bit / 32], bit);
    const float2 unit = packing().offset_kind == Packing::Offset::Minimum ? from_f16(block[1])
                        : packing().offset_kind == Packing::Offset::Zero  ? scale
                                                                          : float2{-1, -1};
    share({scale.x * packing().center - field.x * unit.x,
           scale.y * packing().center - field.y * unit.y},
          out.offsets);
    return out;
  }

 private:
  template <Codes C>
  static LANNER_DEVICE void decode_all(const uint8_t* bytes, uint32_t (&pairs)[16]) {
    const CodeWords<C> codes(bytes);
#pragma unroll
    for (int j = 0; j < 16; ++j) pairs[j] = bits_of(codes.pair(j));
  }

  LANNER_DEVICE void decode_planes(const uint8_t* bytes, uint32_t (&pairs)[16]) const {
    switch (packing().codes) {
      case Codes::Dense: return decode_all<Codes::Dense>(bytes, pairs);
      case Codes::Int8: return decode_all<Codes::Int8>(bytes, pairs);
      case Codes::Int6: return decode_all<Codes::Int6>(bytes, pairs);
      case Codes::Int5: return decode_all<Codes::Int5>(bytes, pairs);
      case Codes::Int4: return decode_all<Codes::Int4>(bytes, pairs);
      case Codes::Int3: return decode_all<Codes::Int3>(bytes, pairs);
      case Codes::Int2: return decode_all<Codes::Int2>(bytes, pairs);
      case Codes::Int1: return decode_all<Codes::Int1>(bytes, pairs);
      case Codes::Fp4: return decode_all<Codes::Fp4>(bytes, pairs);
      case Codes::Table4: return decode_all<Codes::Table4>(bytes, pairs);
      case Codes::Trits: return decode_trits(bytes, pairs);
      default: return decode_all<Codes::E4m3>(bytes, pairs);
    }
  }

  static LANNER_DEVICE float2 from_f16(uint32_t two) {
    return __half22float2(*reinterpret_cast<const __half2*>(&two));
  }

  // For two rows, of which the first's lies at `bit` % 32 of `word`.
  static LANNER_DEVICE float2 read_field(const Field& field, uint32_t word, int bit) {
    const auto number = [&](int from) {
      const uint32_t turned = __funnelshift_r(word, word, from - field.at);
      return fmaf(__uint_as_float(mask_or(turned, field.mask, field.fill)), field.times,
                  field.plus);
    };
    return {number(bit), number(bit + field.bits)};
  }

  LANNER_DEVICE void share(float2 own, uint32_t (&by_step)[4]) const {
    const uint32_t pair = to_bf16_pair(own.x, own.y);
    const int alike = kIsFixed ? 4 / packing().groups : 1;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      by_step[step] = alike == 4     ? pair
                      : step % alike ? by_step[step - 1]
                                     : __shfl_sync(kAllLanes, pair, step, 4);
    }
  }

  const Packing& packing_;
  std::conditional_t<kReadsGrid, SharedGrid, AnyGrid> grid_;
  const uint32_t* blocks_;
  int stride_, column_, entry_bit_;
};

// The loops that a kernel holds, among which it chooses when it runs. So one launch can multiply
// parts of different formats.
enum class Loops : uint8_t {
  Tuned,
  General,
  GeneralAndFixed,  // for one row, where reading a packing's description is much of the work
};

template <Loops Held, class Visit>
LANNER_DEVICE void with_reader(const Packing& packing, Visit&& visit) {
  using std::type_identity;
  if constexpr (Held == Loops::Tuned) {
    switch (packing.layout) {
      case Layout::Dense: return visit(type_identity<TunedReader<Layout::Dense>>{});
      case Layout::Int8: return visit(type_identity<TunedReader<Layout::Int8>>{});
      case Layout::Int6: return visit(type_identity<TunedReader<Layout::Int6>>{});
      case Layout::Int5: return visit(type_identity<TunedReader<Layout::Int5>>{});
      case Layout::Int4: return visit(type_identity<TunedReader<Layout::Int4>>{});
      case Layout::Int4Offset: return visit(type_identity<TunedReader<Layout::Int4Offset>>{});
      case Layout::Fp4: return visit(type_identity<TunedReader<Layout::Fp4>>{});
      case Layout::Table4: return visit(type_identity<TunedReader<Layout::Table4>>{});
      case Layout::General: return;
    }
  } else {
    if constexpr (Held == Loops::GeneralAndFixed) {
      using enum Format;
      switch (packing.format) {
        case Q2_K: return visit(type_identity<GeneralReader<Q2_K>>{});
        case Q3_K: return visit(type_identity<GeneralReader<Q3_K>>{});
        case IQ2_XXS: return visit(type_identity<GeneralReader<IQ2_XXS>>{});
        case IQ2_XS: return visit(type_identity<GeneralReader<IQ2_XS>>{});
        case IQ2_S: return visit(type_identity<GeneralReader<IQ2_S>>{});
        case IQ3_XXS: return visit(type_identity<GeneralReader<IQ3_XXS>>{});
        case IQ3_S: return visit(type_identity<GeneralReader<IQ3_S>>{});
        case NVFP4: return visit(type_identity<GeneralReader<NVFP4>>{});
        case F8_E4M3:
          if (packing.block_type == F32 && packing.block_shift >= 7)
            return visit(type_identity<GeneralReader<F8_E4M3>>{});
          break;
        default: break;
      }
    }
    visit(type_identity<GeneralReader<>>{});
  }
}

// All of a block's threads copy the product's grids to shared memory. A barrier must follow.
LANNER_DEVICE void copy_grids(const Product& p, uint8_t* to) {
#pragma unroll 1
  for (const Matrix* part = p.parts; part < p.parts + p.matrix_count(); ++part) {
#pragma unroll 1
    for (int i = threadIdx.x; i < part->packing.grid_bytes / 16; i += blockDim.x) {
      reinterpret_cast<uint4*>(to + p.grid_at(*part))[i] =
          __ldg(reinterpret_cast<const uint4*>(part->grid) + i);
    }
  }
}

// A warp starts copying whole chunks to shared memory. Both addresses already include lane * 16.
template <bool ReadOnce, bool BytesAreFixed>
LANNER_DEVICE void copy_chunk_async(uint32_t to, const uint8_t* from, int bytes) {
  // Changes nothing, but keeps the address in one register. ptxas 13.0 emits an illegal instruction
  // for a copy that has both a cache hint and an address with a uniform part.
  const auto whole = [](uint32_t address) { return ReadOnce ? min(address, 0xffffffU) : address; };
#pragma unroll(BytesAreFixed ? 8 : 1)
  for (int at = 0; at < bytes; at += 512) {
    if ((!BytesAreFixed || at + 512 > bytes) && at + lane_id() * 16 >= bytes) continue;
    const uint32_t address = BytesAreFixed ? whole(to) + at : whole(to + at);
    ReadOnce ? copy16_async_once(address, from + at) : copy16_async(address, from + at);
  }
}

}  // namespace lanner::cuda
