// Products with 16- and 32-bit weights, read where they lie: widening a vector costs little beside
// the six rows that use it.

#include "backends/cpu/kernels/entry_points.h"
#include "backends/cpu/kernels/tiles.h"

namespace lanner::cpu::LANNER_ISA {
namespace {

// Each kind adds two columns to a tile. weights(s) and inputs(r) say where the two start.
template <Format F>
struct Widened {
  static constexpr int kWeightBytes = F == Format::F32 ? 4 : 2, kInputBytes = 4;

  LANNER_INLINE static Floats column(const std::byte* pair, int which) {
    if constexpr (F == Format::F32) return load(pair + which * kVectorBytes);
    if constexpr (F == Format::F16) return load_f16(pair + which * kVectorBytes / 2);
    return as<Floats>(which == 0 ? load<Words>(pair) << 16 : load<Words>(pair) & 0xffff0000);
  }

  template <class Tile, class Weights, class Rows>
  LANNER_INLINE static void add_pair(Tile& tile, Weights weights, Rows inputs) {
    LANNER_UNROLL for (int which = 0; which < 2; ++which) {
      tile.add([&](int s) { return column(weights(s), which); },
               [&](int r) { return load<float>(inputs(r) + which * kInputBytes); });
    }
  }
};

#ifdef LANNER_ISA_AVX512
struct PairedBf16 {
  static constexpr int kWeightBytes = 2, kInputBytes = 2;

  template <class Tile, class Weights, class Rows>
  LANNER_INLINE static void add_pair(Tile& tile, Weights weights, Rows inputs) {
    tile.for_each([&](Floats& sum, int r, int s) {
      sum = dot_add_bf16(sum, load<Words>(weights(s)), splat(load<int32_t>(inputs(r))));
    });
  }
};
#endif

template <class Kind, int Rows>
[[gnu::noinline]] void multiply_tile(const std::byte* weights, int64_t strip_bytes,
                                     const std::byte* inputs, int groups, float* sums,
                                     ChunkPrefetcher& prefetcher) {
  constexpr int kRowBytes = kChunkGroups * kGroupColumns * Kind::kInputBytes;
  constexpr int kPairBytes = 2 * kLanes * Kind::kWeightBytes;
  FloatTile<Rows, kPanelStrips> tile;
  const auto place = [&](int r, int s) { return sums + r * kPanelColumns + s * kLanes; };
  tile.for_each([&](Floats& sum, int r, int s) { sum = load(place(r, s)); });
  for (int g = 0; g < groups; ++g) {
    prefetcher.step();
    for (int pair = 0; pair < kGroupColumns / 2; ++pair) {
      Kind::add_pair(
          tile, [&](int s) { return weights + s * strip_bytes; },
          [&](int r) { return inputs + r * kRowBytes; });
      weights += kPairBytes;
      inputs += 2 * Kind::kInputBytes;
    }
  }
  tile.for_each([&](Floats& sum, int r, int s) { store(sum, place(r, s)); });
}

template <class Kind>
void multiply(const Strips& panel, const Inputs& inputs, int first_row, int rows, float* sums) {
  constexpr int64_t kGroupBytes = kGroupColumns * kLanes * Kind::kWeightBytes;
  const int tiles = (rows + kFloatTileRows - 1) / kFloatTileRows;
  __builtin_memset(sums, 0, sizeof(float) * rows * kPanelColumns);
  for (int first = 0; first < panel.groups; first += kChunkGroups) {
    const int groups = min(kChunkGroups, panel.groups - first);
    const int64_t offset = first * kGroupBytes;
    ChunkPrefetcher prefetcher(panel, offset, kChunkGroups * kGroupBytes, tiles * groups);
    for_each_tile<kFloatTileRows>(rows, [&](int row, auto count) {
      multiply_tile<Kind, count.kValue>(panel.data + offset, panel.strip_bytes,
                                        inputs.at(first_row + row, first), groups,
                                        sums + row * kPanelColumns, prefetcher);
    });
  }
}

}  // namespace

void multiply_floats(const Strips& panel, const Inputs& inputs, int first_row, int rows,
                     float* sums) {
  auto* chosen = panel.format == Format::F32   ? multiply<Widened<Format::F32>>
                 : panel.format == Format::F16 ? multiply<Widened<Format::F16>>
                                               : multiply<Widened<Format::BF16>>;
#ifdef LANNER_ISA_AVX512
  if (inputs.type == InputType::BF16) chosen = multiply<PairedBf16>;
#endif
  chosen(panel, inputs, first_row, rows, sums);
}

}  // namespace lanner::cpu::LANNER_ISA
