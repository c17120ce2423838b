#pragma once

#include <cstddef>
#include <cstdint>

#include "program/ops.h"
#include "quant/format.h"

// What the backend asks of an instruction set. The folder kernels/ is compiled once for each, and
// fills in one table. No kernel knows of threads, and none lets a row's result depend on the rows
// beside it; docs/internals/backends.md has the arithmetic of each op.

// A function that baseline code shares with the kernels must never be emitted on its own: the
// linker could pick the copy with wide instructions.
#define LANNER_INLINE [[gnu::always_inline]] inline

namespace lanner::cpu {

inline constexpr int kLineBytes = 64;
inline constexpr int kMaxLanes = 16;

// Floats in memory. With a stride of 0, every row is the same one.
struct FloatRows {
  float* data = nullptr;
  int64_t stride = 0;

  LANNER_INLINE float* operator[](int64_t row) const { return data + row * stride; }
  LANNER_INLINE FloatRows from(int64_t row, int64_t column) const {
    return {data ? data + row * stride + column : nullptr, stride};
  }
};

// out = (f(in + bias, up + up_bias) + residual) * scale, where all but `in` are optional. With no
// activation, f is the product.
struct Pointwise {
  FloatRows in, bias, up, up_bias, residual, out;
  const Activation* activation = nullptr;
  float scale = 1;

  LANNER_INLINE Pointwise from(int row, int column) const {
    return {in.from(row, column),
            bias.from(row, column),
            up.from(row, column),
            up_bias.from(row, column),
            residual.from(row, column),
            out.from(row, column),
            activation,
            scale};
  }
};

struct Normalizer {
  bool centered;
  float epsilon;
  const float* gain;  // either may be null
  const float* bias;
};

// Products take their columns a group at a time, and keep a chunk of groups in the first cache.
inline constexpr int kGroupColumns = 32;
inline constexpr int kChunkGroups = 8;

struct Int8Group {
  int8_t codes[kGroupColumns];
  float scale;
  // Minus the sum of the codes, in the form of the instruction set's dot products.
  int32_t negated_sum, negated_half_sums[2];
};

enum class InputType : uint8_t { F32, BF16, Int8 };

LANNER_INLINE constexpr int64_t group_bytes(InputType type) {
  return type == InputType::Int8 ? sizeof(Int8Group)
                                 : kGroupColumns * (type == InputType::F32 ? 4 : 2);
}

// Rows made ready for a product: [chunk][row][group], so that a chunk of all rows is one stream.
struct Inputs {
  std::byte* data;
  InputType type;
  int rows;

  LANNER_INLINE std::byte* at(int row, int group) const {
    const int64_t chunk = group / kChunkGroups;
    return data + ((chunk * rows + row) * kChunkGroups + group % kChunkGroups) * group_bytes(type);
  }
};

// FP8 is the one quantized format whose products are in floats.
constexpr bool has_integer_codes(Format format) {
  return is_quantized(format) && format != Format::F8_E4M3;
}

// A format's grid, with a nibble for each weight: weights 0 to 3 in the low halves of an entry's
// bytes, and any others in the high halves. With a sign in its top bit, a nibble picks a code.
struct GridTable {
  static constexpr int kMargin = 4;  // of entries that a gather may read, on either side

  uint8_t codes[16];
  uint32_t entries[2048 + 2 * kMargin];
};

// The code that stands for 0.
constexpr int grid_zero(Format format) {
  return format >= Format::IQ2_XXS && format <= Format::IQ3_XXS ? 64 : 16;
}

// Packed weights (see packing.h). A panel is the few vectors of rows that a kernel multiplies at
// once.
struct Strips {
  Format format;
  const std::byte* data;
  int64_t strip_bytes;
  int groups;  // in a row
  const GridTable* grid;
  // Where a strip's blocks end and its scales begin; and its zeros, or 0 if it has none.
  int64_t scales_at, zeros_at;
  Format scale_type;
  int groups_per_scale;
};

// Attention takes its keys in spans that start at multiples of kSpanTokens.
inline constexpr int kPageTokens = 32;
inline constexpr int kSpanPages = 8;
inline constexpr int kSpanTokens = kSpanPages * kPageTokens;

// How keys and values are kept. Pairs is bf16 for processors that multiply two in a lane: a lane
// has two columns of a key, or a column of two tokens' values.
enum class KvForm : uint8_t { F32, F16, BF16, Q8, FP8, Pairs };

LANNER_INLINE constexpr bool has_scales(KvForm form) {
  return form == KvForm::Q8 || form == KvForm::FP8;
}

LANNER_INLINE constexpr int element_bytes(KvForm form) {
  return form == KvForm::F32 ? 4 : has_scales(form) ? 1 : 2;
}

// One head's part of a page: keys [column][token], and values [token][column]. In bytes, each is
// followed by a float scale for every group of columns, in the same order.
struct HeadLayout {
  KvForm form;
  int key_size, value_size;
  int value_stride, value_groups;  // value_size in whole vectors, and in groups
  int key_scales_at, key_bytes, value_scales_at, value_bytes;
};

struct HeadPage {
  std::byte *keys, *values;
};

struct Query {
  const void* values;  // floats, or for Pairs, bf16 padded to whole groups
  int position;
  int first_key, end_key;  // the positions that it sees
  float slope;
  const float* mask;        // null, or terms for the positions from Span::mask_position on
  const float* for_values;  // null, or what the values of a latent are scored by; never with Pairs
};

struct Span {
  const HeadLayout* layout;
  int position;  // of its first key
  float scale, softcap;
  int mask_position, mask_width;
  HeadPage pages[kSpanPages];       // null where no query looks
  HeadPage next_pages[kSpanPages];  // likewise for the next span, to prefetch
};

// A query's softmax over some keys is a row of floats: the largest score, the sum of
// exp(score - largest), and from kPartValues on, the values summed with those weights.
inline constexpr int kPartLargest = 0, kPartTotal = 1, kPartValues = kMaxLanes;

struct Filter {
  FloatRows taps;
  int count;
  const float* bias;  // may be null
  bool silu;
};

struct DeltaGates {
  float keep, strength;
};

// Consecutive rows of one recurrent head. A state is [panel][key][column of the panel].
struct DeltaRun {
  static constexpr int kMaxRows = 64;

  int key_size, value_size, rows;
  FloatRows queries, keys, values, out;
  const float* from;  // the state before the rows, which may be `to`
  float* to;
  DeltaGates gates[kMaxRows];
};

struct Kernels {
  int lanes, panel_strips;

  void (*pointwise)(const Pointwise& op, int rows, int columns);
  void (*normalize)(const Normalizer& norm, const float* in, int width, float* out);
  // Turns the first 2 * pairs columns in place. `turns` has the cosines, then the sines.
  void (*rotate)(const float* turns, int pairs, float* head);
  // sum = sum * keep + term * weight
  void (*blend)(float* sum, float keep, const float* term, float weight, int width);
  // out[i] = x . rows[i], and sum += weights[i] * rows[i] in order, for i under `count`.
  void (*dot_rows)(const float* x, FloatRows rows, int count, int width, float* out);
  void (*add_rows)(const float* weights, FloatRows rows, int count, int width, float* sum);

  void (*prepare_input)(const float* in, int width, const Inputs& inputs, int row);
  // These write sums [rows][panel_strips * lanes], aligned to a line. They multiply a whole panel,
  // except that one row of quantized weights may ask for fewer strips.
  void (*multiply_floats)(const Strips& panel, const Inputs& inputs, int first_row, int rows,
                          float* sums);
  void (*multiply_quantized)(const Strips& panel, int strips, const Inputs& inputs, int first_row,
                             int rows, float* sums);

  void (*store_key)(const HeadLayout& layout, const float* key, std::byte* keys, int token);
  void (*store_value)(const HeadLayout& layout, const float* value, std::byte* values, int token);
  // Writes a part for each query. That of one that sees no key has a total of 0, and any values.
  void (*attend_span)(const Span& span, const Query* queries, int count, FloatRows parts);

  // scores[i] = the sum over the heads' queries of max(query . keys[i], 0). Rows have no gaps.
  void (*score_blocks)(FloatRows queries, int heads, FloatRows keys, int count, float* scores);

  // out[0] = silu(bias + the sum of taps[t] * window[t], for t under `count`). Prefetches the next
  // row of each side: window[count] and out[1].
  void (*convolve)(const float* const* window, const Filter& filter, int width, FloatRows out);
  void (*delta_rule)(const DeltaRun& run);
  // The gates' strength is the step.
  void (*selective_scan)(const DeltaRun& run, float skip);

  // For the ceilings. The second returns the operations that it did.
  void (*read_memory)(const std::byte* data, int64_t bytes);
  int64_t (*repeat_dot_products)(int repeats);
};

}  // namespace lanner::cpu
