// Rearranges a checkpoint's rows into chunks, a warp to a chunk. It runs once, at load, behind a
// far slower copy from the host, so it reads one weight at a time through the format's traits.

#include "backends/cuda/kernels/chunk.cuh"
#include "backends/cuda/kernels/pack.h"

namespace lanner::cuda {
namespace {

constexpr int kWarps = 4;

// The chunk that this warp writes.
struct Place {
  int first_row, first_column;
  uint32_t* words;

  // Of the low half of pair j; see chunk.cuh.
  LANNER_DEVICE int row(int j) const { return first_row + lane_id() / 4 * 2 + j % 2; }
  LANNER_DEVICE int column(int j) const { return first_column + j / 2 * 8 + lane_id() % 4 * 2; }
};

LANNER_DEVICE bool find_place(const Pack& p, int chunk_bytes, Place& place) {
  const int index = blockIdx.x * kWarps + threadIdx.x / 32;
  place = {index / p.chunks * kTileRows, index % p.chunks * kChunkColumns,
           reinterpret_cast<uint32_t*>(p.out + int64_t{index} * chunk_bytes)};
  return index < p.tiles * p.chunks;
}

LANNER_DEVICE const uint8_t* source_row(const Pack& p, int row, int column) {
  if (row >= p.rows || column >= p.columns) return nullptr;
  if (!p.sources[1]) return p.sources[0] + row * p.row_bytes;
  return (row % 2 ? p.sources[1] : p.sources[0]) + row / 2 * p.row_bytes;
}

__global__ void pack_floats(const Pack p, Stamp stamp) {
  wait_for_inputs(stamp);
  Place place;
  if (!find_place(p, Chunk<Layout::Dense>::kBytes, place)) return;
  const auto weight = [&](int row, int column) {
    const uint8_t* source = source_row(p, row, column);
    if (!source) return 0.0F;
    if (p.format == Format::F32) return reinterpret_cast<const float*>(source)[column];
    const uint16_t bits = reinterpret_cast<const uint16_t*>(source)[column];
    return p.format == Format::F16 ? f16_to_float(bits) : bf16_to_float(bits);
  };
#pragma unroll 1
  for (int j = 0; j < 16; ++j) {
    place.words[word_index(16, 32, lane_id(), j)] = to_bf16_pair(
        weight(place.row(j), place.column(j)), weight(place.row(j), place.column(j) + 1));
  }
}

template <class Tag>
__global__ void pack_blocks(const Pack p, Stamp stamp) {
  using T = Traits<Tag::kFormat>;
  constexpr Layout kLayout = layout_for(Tag::kFormat);
  constexpr LayoutInfo kInfo = layout_info(kLayout);
  wait_for_inputs(stamp);
  Place place;
  if (!find_place(p, kInfo.chunk_bytes(), place)) return;
  const auto block_at = [&](int row, int column) {
    const uint8_t* source = source_row(p, row, column);
    return source ? source + column / Tag::kBlockWeights * Tag::kBlockBytes : nullptr;
  };

  const auto write_plane = [&](uint32_t* plane, int bits, int first_bit) {
#pragma unroll 1
    for (int word = 0; word < bits; ++word) {
      uint32_t packed = 0;
#pragma unroll 1
      for (int i = 0; i < 32 / bits; ++i) {
        const int pair = i / 2, half = i % 2, j = word * 16 / bits + pair;
        const int column = place.column(j) + half;
        const uint8_t* block = block_at(place.row(j), column);
        uint32_t code = block ? T::code(block, column % Tag::kBlockWeights) : 0;
        if (kLayout == Layout::Int8) code ^= 128;  // two's complement
        code = code >> first_bit & ((1 << bits) - 1);
        if (kLayout == Layout::Fp4) {
          for (int bit = 0; bit < 4; ++bit) {
            packed |= (code >> bit & 1) << (fp4_bit_position(pair, bit) + 16 * half);
          }
        } else {
          packed |= code << (pair * bits + 16 * half);
        }
      }
      plane[word_index(bits, 32, lane_id(), word)] = packed;
    }
  };
  write_plane(place.words, kInfo.low_bits, 0);
  if constexpr (kInfo.high_bits > 0) {
    write_plane(place.words + 32 * kInfo.low_bits, kInfo.high_bits, kInfo.low_bits);
  }

  // Codes decode to values around zero, which halves the error of rounding the scale to bf16. The
  // offset makes up for it.
  const int g = lane_id() / 4;
#pragma unroll 1
  for (int word = lane_id() % 4; word < kInfo.scale_words(); word += 4) {
    const int column = place.first_column + word / (1 + kInfo.has_offset) * kInfo.group;
    const auto entry = [&](int row) {
      const uint8_t* block = block_at(row, column);
      if (!block) return 0.0F;
      const int group = column % Tag::kBlockWeights / T::kGroup;
      const float scale = T::scale(block, group);
      if (kLayout == Layout::Fp4) return scale * kFp4ScaleFactor;
      if (!kInfo.has_offset || word % 2 == 0) return scale;
      return scale * static_cast<float>(T::value(1 << (T::kBits - 1))) - T::offset(block, group);
    };
    place.words[kInfo.scales_at() / 4 + word_index(kInfo.scale_words(), 8, g, word)] =
        to_bf16_pair(entry(place.row(0)), entry(place.row(1)));
  }
}

}  // namespace

void launch_pack(Queue& queue, const Pack& pack) {
  auto* kernel = pack_floats;
  if (is_quantized(pack.format)) {
    with_block_format(pack.format, [&](auto tag) {
      if constexpr (decltype(tag)::kFormat <= Format::MXFP4) kernel = pack_blocks<decltype(tag)>;
    });
  }
  queue.fence();
  queue.launch(kernel, {dim3(ceil_div(pack.tiles * pack.chunks, kWarps)), kWarps * 32}, pack,
               {"pack"});
}

}  // namespace lanner::cuda
