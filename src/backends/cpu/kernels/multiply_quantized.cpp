// Products of quantized weights and 8-bit inputs. A few rows are bound by memory, so they decode
// the weights in registers. More rows unpack a chunk of the panel to bytes, once for all of them.
// Both add each group's exact integer product to the sum in the same way, in add_group.

#include "backends/cpu/kernels/entry_points.h"
#include "backends/cpu/kernels/grid_formats.h"
#include "backends/cpu/kernels/scaled_formats.h"
#include "backends/cpu/kernels/tiles.h"

namespace lanner::cpu::LANNER_ISA {
namespace {

constexpr int kTileRows = 4;
constexpr int kQuads = kGroupColumns / 4;

// Formats with a scale for every 16 weights take an input's group in two parts.
template <class Codes>
constexpr int kParts = kGroupColumns / Codes::kGroup;

template <class Codes>
LANNER_INLINE Ints negated_sum(const Int8Group& input, int part) {
  return splat(kParts<Codes> == 1 ? input.negated_sum : input.negated_half_sums[part]);
}

// Starting from here takes the zero out of every code.
template <class Codes>
LANNER_INLINE Ints dot_start(const Int8Group& input, int part) {
  if constexpr (Codes::kZero == 0) return Ints{};
  if constexpr (Codes::kLongSums) {
    return dot_total<false>(negated_sum<Codes>(input, part)) * Codes::kZero;
  }
  return dot_shift(negated_sum<Codes>(input, part), __builtin_ctz(Codes::kZero));
}

template <class Codes>
LANNER_INLINE Ints dot_step(Ints sum, Words codes, Ints inputs) {
  if constexpr (Codes::kLongSums) {
    sum += dot_total<false>(dot_add<false>(Ints{}, codes, inputs));
    pin(sum);
    return sum;
  }
  return dot_add<Codes::kWide>(sum, codes, inputs);
}

LANNER_INLINE Ints quad_of(const Int8Group& input, int quad) {
  return splat(load<int32_t>(input.codes + 4 * quad));
}

struct Scaling {
  Floats scale, offset;
};

template <Format F>
LANNER_INLINE Scaling scaling_of(const auto& block, int g) {
  if constexpr (StripFormat<F>::Codes::kHasOffset) {
    return {StripFormat<F>::scale(block, g), StripFormat<F>::offset(block, g)};
  }
  return {StripFormat<F>::scale(block, g), Floats{}};
}

template <class Codes>
LANNER_INLINE Floats add_group(Floats sum, Ints dot, const Scaling& weights, const Int8Group& input,
                               int part) {
  Floats term = to_floats(dot_total < Codes::kWide || Codes::kLongSums > (dot)) * weights.scale;
  if constexpr (Codes::kHasOffset) {
    const Floats inputs = to_floats(dot_total<false>(negated_sum<Codes>(input, part)));
    term = mul_add(inputs, weights.offset, term);
  }
  return mul_add(term, splat(input.scale), sum);
}

// Each row count is a kernel of its own, so only the usual formats get more than one.
template <Format F>
constexpr int kMaxStreamedRows =
    kLanes > 4 &&
            (F == Format::Q4_K || F == Format::Q6_K || F == Format::Q8_0 || F == Format::Q4_0 ||
             F == Format::Q5_0 || F == Format::MXFP4 || F == Format::INT4)
        ? 4
        : 1;

template <Format F>
struct Blocks {
  using Codes = StripFormat<F>::Codes;
  static constexpr int kGroups = FormatTag<F>::kBlockWeights / kGroupColumns;
  static constexpr int kBytes = FormatTag<F>::kBlockBytes * kLanes;

  // What follows a strip's blocks, from the one that begins with group `first`.
  LANNER_INLINE static auto cursor(const Strips& panel, const std::byte* strip, int first) {
    if constexpr (kUsesGrid<F>) {
      return GridBlock<F>(panel);
    } else if constexpr (is_scaled(F)) {
      return ScaledBlock<F>(panel, strip, first);
    } else {
      return Block{};
    }
  }

  LANNER_INLINE static Words codes(const auto& block, int g, int quad) {
    if constexpr (kUsesGrid<F>) {
      return StripFormat<F>::codes(block, g, quad);
    } else {
      return StripFormat<F>::codes(block, g * kGroupColumns + 4 * quad);
    }
  }

  // A grid's groups are too long to be worth unrolling.
  LANNER_INLINE static void for_each_group(const auto& visit) {
    if constexpr (kUsesGrid<F>) {
#pragma GCC unroll 1
      for (int g = 0; g < kGroups; ++g) visit(g);
    } else {
      LANNER_UNROLL for (int g = 0; g < kGroups; ++g) visit(g);
    }
  }
};

template <Format F, int Rows>
[[gnu::noinline]] void stream_strip(const Strips& panel, const std::byte* strip,
                                    const Inputs& inputs, int row, float* out) {
  using Codes = Blocks<F>::Codes;
  constexpr int kGroupBytes = Blocks<F>::kBytes / Blocks<F>::kGroups;
  const int groups = panel.groups;
  auto block = Blocks<F>::cursor(panel, strip, 0);
  Floats sums[Rows] = {};
  for (int first = 0; first < groups; first += kChunkGroups) {
    const auto* input = reinterpret_cast<const Int8Group*>(inputs.at(row, first));
    for (const Int8Group* end = input + min(kChunkGroups, groups - first); input < end;) {
      block.move_to(strip);
      Blocks<F>::for_each_group([&](int g) __attribute__((always_inline)) {
        LANNER_UNROLL for (int at = 0; at < kGroupBytes; at += kLineBytes) {
          __builtin_prefetch(strip + kStreamAheadBytes + g * kGroupBytes + at);
        }
        LANNER_UNROLL for (int part = 0; part < kParts<Codes>; ++part) {
          Ints dots[Rows];
          LANNER_UNROLL for (int r = 0; r < Rows; ++r) {
            if constexpr (F == Format::INT4) {
              dots[r] = dot_times(splat(input[r * kChunkGroups].negated_sum), block.zero_factor);
            } else {
              dots[r] = dot_start<Codes>(input[r * kChunkGroups], part);
            }
          }
          LANNER_UNROLL for (int q = 0; q < Codes::kGroup / 4; ++q) {
            const int quad = part * kQuads / 2 + q;
            const Words codes = F == Format::INT4 ? block.template quad_of<4>(0, 4 * quad)
                                                  : Blocks<F>::codes(block, g, quad);
            LANNER_UNROLL for (int r = 0; r < Rows; ++r) {
              dots[r] = dot_step<Codes>(dots[r], codes, quad_of(input[r * kChunkGroups], quad));
            }
          }
          const Scaling scaling = scaling_of<F>(block, g * kParts<Codes> + part);
          LANNER_UNROLL for (int r = 0; r < Rows; ++r) {
            sums[r] = add_group<Codes>(sums[r], dots[r], scaling, input[r * kChunkGroups], part);
            pin(sums[r]);
          }
        }
        ++input;
      });
      strip += Blocks<F>::kBytes;
    }
  }
  LANNER_UNROLL for (int r = 0; r < Rows; ++r) store(sums[r], out + r * kPanelColumns);
}

struct UnpackedGroup {
  Words codes[kQuads][kPanelStrips];
  Scaling scalings[2][kPanelStrips];
};

template <Format F>
void unpack(const Strips& panel, int s, int first, int groups, UnpackedGroup* __restrict out) {
  using Codes = Blocks<F>::Codes;
  const std::byte* strip = panel.data + s * panel.strip_bytes;
  auto block = Blocks<F>::cursor(panel, strip, first);
  strip += int64_t{first} / Blocks<F>::kGroups * Blocks<F>::kBytes;
  for (const UnpackedGroup* end = out + groups; out < end; strip += Blocks<F>::kBytes) {
    block.move_to(strip);
    Blocks<F>::for_each_group([&](int g) __attribute__((always_inline)) {
      LANNER_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
        out->codes[quad][s] = Blocks<F>::codes(block, g, quad);
      }
      LANNER_UNROLL for (int part = 0; part < kParts<Codes>; ++part) {
        const Scaling scaling = scaling_of<F>(block, g * kParts<Codes> + part);
        out->scalings[part][s].scale = scaling.scale;
        if constexpr (Codes::kHasOffset) out->scalings[part][s].offset = scaling.offset;
      }
      ++out;
    });
  }
}

// Fetches the chunk after the one in use, a little for each group that a tile multiplies. Asked
// for all at once, the lines would stall the arithmetic that they should hide behind.
class ChunkPrefetcher {
 public:
  // `offset` is where the chunk in use starts in each strip. `steps` calls will share the work.
  LANNER_INLINE ChunkPrefetcher(const Strips& panel, int64_t offset, int64_t chunk_bytes, int steps)
      : strip_bytes_(panel.strip_bytes) {
    offset += chunk_bytes;
    next_ =
        panel.data + offset + (offset < panel.scales_at ? 0 : (kPanelStrips - 1) * strip_bytes_);
    end_ = next_ + chunk_bytes;
    step_bytes_ = (chunk_bytes / steps + kLineBytes - 1) / kLineBytes * kLineBytes;
  }

  LANNER_INLINE void step() {
    for (const auto* end = next_ + min<int64_t>(step_bytes_, end_ - next_); next_ < end;
         next_ += kLineBytes) {
      LANNER_UNROLL for (int s = 0; s < kPanelStrips; ++s)
          __builtin_prefetch(next_ + s * strip_bytes_);
    }
  }

 private:
  const std::byte *next_, *end_;
  int64_t strip_bytes_, step_bytes_;
};

// The registers go to the integer products. The float sums are touched once a group, and stay in
// the first cache.
template <class Codes, int Rows>
[[gnu::noinline]] void multiply_tile(const UnpackedGroup* __restrict weights, int groups,
                                     const Int8Group* __restrict inputs, float* sums,
                                     ChunkPrefetcher& prefetcher) {
  const auto* later_inputs = reinterpret_cast<const std::byte*>(inputs + kRowsAhead * kChunkGroups);
  for (const UnpackedGroup* end = weights + groups; weights < end; ++weights, ++inputs) {
    prefetcher.step();
    fetch<Rows * sizeof(Int8Group)>(later_inputs);
    LANNER_UNROLL for (int part = 0; part < kParts<Codes>; ++part) {
      Ints dots[Rows][kPanelStrips];
      LANNER_UNROLL for (int r = 0; r < Rows; ++r) {
        const Ints start = dot_start<Codes>(inputs[r * kChunkGroups], part);
        LANNER_UNROLL for (Ints& dot : dots[r]) dot = start;
      }
      LANNER_UNROLL for (int q = 0; q < Codes::kGroup / 4; ++q) {
        const int quad = part * kQuads / 2 + q;
        LANNER_UNROLL for (int r = 0; r < Rows; ++r) {
          const Ints x = quad_of(inputs[r * kChunkGroups], quad);
          LANNER_UNROLL for (int s = 0; s < kPanelStrips; ++s) {
            dots[r][s] = dot_step<Codes>(dots[r][s], weights->codes[quad][s], x);
          }
        }
      }
      LANNER_UNROLL for (int r = 0; r < Rows; ++r) {
        LANNER_UNROLL for (int s = 0; s < kPanelStrips; ++s) {
          float* sum = sums + r * kPanelColumns + s * kLanes;
          store(add_group<Codes>(load(sum), dots[r][s], weights->scalings[part][s],
                                 inputs[r * kChunkGroups], part),
                sum);
        }
      }
      asm("" ::: "memory");  // or GCC moves the sums to registers, and spills the products
    }
  }
}

using Unpack = void(const Strips& panel, int s, int first, int groups, UnpackedGroup* out);

template <class Codes>
void multiply_panel(const Strips& panel, Unpack* unpack_strip, const Inputs& inputs, int first_row,
                    int rows, float* sums) {
  const int64_t chunk_bytes = panel.scales_at * kChunkGroups / panel.groups;
  const int tiles = (rows + kTileRows - 1) / kTileRows;
  UnpackedGroup unpacked[kChunkGroups];
  __builtin_memset(sums, 0, sizeof(float) * rows * kPanelColumns);
  for (int first = 0; first < panel.groups; first += kChunkGroups) {
    const int groups = min(kChunkGroups, panel.groups - first);
    const int64_t offset = first / kChunkGroups * chunk_bytes;
    for (int s = 0; s < kPanelStrips; ++s) {
      unpack_strip(panel, s, first, groups, unpacked);
    }
    ChunkPrefetcher prefetcher(panel, offset, chunk_bytes, tiles * groups);
    for_each_tile<kTileRows>(rows, [&](int row, auto count) {
      const auto* input = reinterpret_cast<const Int8Group*>(inputs.at(first_row + row, first));
      multiply_tile<Codes, count.kValue>(unpacked, groups, input, sums + row * kPanelColumns,
                                         prefetcher);
    });
  }
}

}  // namespace

void multiply_quantized(const Strips& panel, int strips, const Inputs& inputs, int first_row,
                        int rows, float* sums) {
  with_block_format(panel.format, [&]<Format F>(FormatTag<F>) {
    if constexpr (has_integer_codes(F)) {
      constexpr int kMaxRows = kMaxStreamedRows<F>;
      if (rows > kMaxRows) {
        using Codes = Blocks<F>::Codes;
        return multiply_panel<Codes>(panel, unpack<F>, inputs, first_row, rows, sums);
      }
      for (int s = 0; s < strips; ++s) {
        with_count<kMaxRows>(rows, [&](auto count) {
          stream_strip<F, count.kValue>(panel, panel.data + s * panel.strip_bytes, inputs,
                                        first_row, sums + s * kLanes);
        });
      }
    }
  });
}

}  // namespace lanner::cpu::LANNER_ISA
