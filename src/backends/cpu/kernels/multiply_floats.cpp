// Products with 8-, 16- and 32-bit floats, read where they lie: widening a vector costs little
// beside the six rows that use it.

#include "backends/cpu/kernels/entry_points.h"
#include "backends/cpu/kernels/scaled_formats.h"
#include "backends/cpu/kernels/tiles.h"

namespace lanner::cpu::LANNER_ISA {
namespace {

constexpr int kChunkColumns = kChunkGroups * kGroupColumns;

// Each kind adds two columns to a tile, from where they start in the panel and in the first row.
template <Format F>
struct Widened {
  static constexpr int kWeightBytes = F == Format::F32       ? 4
                                      : F == Format::F8_E4M3 ? 1
                                                             : 2,
                       kInputBytes = 4;

  LANNER_INLINE static Floats column(const std::byte* weights, int which, int s) {
    if constexpr (F == Format::BF16) {
      const auto both = load<Words>(weights + s * kVectorBytes);
      return as<Floats>(which == 0 ? both << 16 : both & 0xffff0000);
    }
    weights += (which * kPanelColumns + s * kLanes) * kWeightBytes;
    if constexpr (F == Format::F8_E4M3) return load_e4m3(weights);
    return F == Format::F32 ? load(weights) : load_f16(weights);
  }

  template <class Tile>
  LANNER_INLINE static void add_pair(Tile& tile, const std::byte* weights,
                                     const std::byte* inputs) {
    LANNER_UNROLL for (int which = 0; which < 2; ++which) {
      tile.add(
          [&](int s) { return column(weights, which, s); },
          [&](int r) { return load<float>(inputs + (r * kChunkColumns + which) * kInputBytes); });
    }
  }
};

#ifdef LANNER_ISA_AVX512
struct PairedBf16 {
  static constexpr int kWeightBytes = 2, kInputBytes = 2;

  template <class Tile>
  LANNER_INLINE static void add_pair(Tile& tile, const std::byte* weights,
                                     const std::byte* inputs) {
    tile.add_pairs([&](int s) { return load<Words>(weights + s * kVectorBytes); },
                   [&](int r) { return load<int32_t>(inputs + r * kChunkColumns * kInputBytes); });
  }
};
#endif

template <class Kind>
constexpr int kPairBytes = 2 * kPanelColumns * Kind::kWeightBytes;

template <class Kind>
constexpr bool kHasScales = Kind::kWeightBytes == 1;

// Prefetches from `ahead` on, `pace` bytes for each line of weights that it uses. If the kind has
// `scales`, all these columns share them.
template <class Kind, int Rows>
[[gnu::noinline]] void multiply_tile(const std::byte* weights, const std::byte* inputs, int pairs,
                                     const Floats* scales, float* sums, const std::byte* ahead,
                                     int64_t pace) {
  FloatTile<Rows, kPanelStrips> tile;
  const auto place = [&](int r, int s) { return sums + r * kPanelColumns + s * kLanes; };
  tile.for_each(
      [&](Floats& sum, int r, int s) { sum = kHasScales<Kind> ? Floats{} : load(place(r, s)); });
  const std::byte* later_inputs = inputs + kRowsAhead * kChunkColumns * Kind::kInputBytes;
  do {
    fetch<Rows * 2 * Kind::kInputBytes>(later_inputs);
    LANNER_UNROLL for (int at = 0; at < kPairBytes<Kind>; at += kLineBytes, ahead += pace) {
      __builtin_prefetch(ahead);
    }
    Kind::add_pair(tile, weights, inputs);
    weights += kPairBytes<Kind>;
    inputs += 2 * Kind::kInputBytes;
  } while (--pairs > 0);
  tile.for_each([&](Floats& sum, int r, int s) {
    store(kHasScales<Kind> ? mul_add(sum, scales[s], load(place(r, s))) : sum, place(r, s));
  });
}

template <class Kind>
void multiply(const Strips& panel, const Inputs& inputs, int first_row, int rows, float* sums) {
  // One tile streams the weights. Several share the fetching of the next chunk.
  const int tiles = (rows + kFloatTileRows - 1) / kFloatTileRows;
  const int pace = (min(kLineBytes, kPairBytes<Kind>) + tiles - 1) / tiles;
  __builtin_memset(sums, 0, sizeof(float) * rows * kPanelColumns);
  const std::byte* weights = panel.data;
  for (int first = 0, groups = 0; first < panel.groups; first += groups) {
    groups = min(kChunkGroups - first % kChunkGroups, panel.groups - first);
    Floats scales[kPanelStrips];
    if constexpr (kHasScales<Kind>) {
      groups = min(groups, panel.groups_per_scale - first % panel.groups_per_scale);
      const int64_t bytes = (panel.scale_type == Format::F32 ? 4 : 2) * kLanes;
      const std::byte* from =
          panel.data + panel.scales_at + first / panel.groups_per_scale * kPanelStrips * bytes;
      LANNER_UNROLL for (int s = 0; s < kPanelStrips; ++s, from += bytes) {
        scales[s] = load_scales(panel.scale_type, from) * kE4m3Factor;
        __builtin_prefetch(from + panel.strip_bytes);
      }
    }
    const int pairs = groups * kGroupColumns / 2;
    const std::byte* ahead = weights + (tiles == 1 ? kStreamAheadBytes : pairs * kPairBytes<Kind>);
    for_each_tile<kFloatTileRows>(rows, [&](int row, auto count) {
      multiply_tile<Kind, count.kValue>(weights, inputs.at(first_row + row, first), pairs, scales,
                                        sums + row * kPanelColumns, ahead, pace);
      ahead += pairs * kPairBytes<Kind> / tiles;
    });
    weights += pairs * kPairBytes<Kind>;
  }
}

}  // namespace

void multiply_floats(const Strips& panel, const Inputs& inputs, int first_row, int rows,
                     float* sums) {
  auto* chosen = panel.format == Format::F32       ? multiply<Widened<Format::F32>>
                 : panel.format == Format::F8_E4M3 ? multiply<Widened<Format::F8_E4M3>>
                 : panel.format == Format::F16     ? multiply<Widened<Format::F16>>
                                                   : multiply<Widened<Format::BF16>>;
#ifdef LANNER_ISA_AVX512
  if (inputs.type == InputType::BF16) chosen = multiply<PairedBf16>;
#endif
  chosen(panel, inputs, first_row, rows, sums);
}

}  // namespace lanner::cpu::LANNER_ISA
