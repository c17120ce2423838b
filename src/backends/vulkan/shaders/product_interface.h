// The part of interface.h that is about packed weights and their products.

#ifndef LANNER_VULKAN_PRODUCT_INTERFACE_H
#define LANNER_VULKAN_PRODUCT_INTERFACE_H

#ifdef __cplusplus
#include "backends/vulkan/shaders/interface.h"
namespace lanner::vulkan {
#endif

// Weights: see weights.glsl.

const uint kBandRows = 16, kChunkColumns = 32;

const uint kLinearCodes = 0, kMxfp4Codes = 1, kNonLinearCodes = 2, kTritCodes = 3;
const uint kE4m3Codes = 4, kF16Codes = 5, kBf16Codes = 6, kF32Codes = 7;
// These index a grid: see grids.glsl.
const uint kIq1sCodes = 8, kIq1mCodes = 9, kIq2xxsCodes = 10, kIq2xsCodes = 11, kIq2sCodes = 12;
const uint kIq3xxsCodes = 13, kIq3sCodes = 14;

const uint kStoredZero = 256;  // in place of a zero: each block has its own

// What a chunk has in its last plane. Its scales multiply those of its block, if it is in one.
const uint kNoScales = 0, kF16Scale = 1, kF16ScaleAndMinimum = 2, kExponent = 3, kTwoE4m3 = 4;
const uint kOneScale = 5, kScaleAndOffset = 6, kTwoScales = 7, kTwoScalesAndOffsets = 8;
const uint kPartOfCodes = 9;  // the kind of codes says what those bytes are

// What a block of chunks has. kF16AndSpares has six more bits for each of eight chunks.
const uint kNoBlocks = 0, kF16Block = 1, kBf16Block = 2, kF32Block = 3, kF16AndOffset = 4;
const uint kF16AndSpares = 5;

// Products.

// How a product ends. Otherwise, an operand is the `up` of its activation.
const uint kGated = 1, kPlusOperand = 2;

// stage_rows pads a row to whole steps of multiply_direct. Each row's factor follows the last row.
const uint kStepChunks = 4, kStepColumns = kStepChunks * kChunkColumns;

struct ProductArguments {
  Address source, gain, weights, grid, bias, operand, result;
  Address routing;  // for experts: Route's output, or for tiles, sort_choices' output
  uint source_stride, operand_stride, result_stride;
  uint rows, inputs, outputs;  // of the source; the weights' columns; their rows, for one expert
  uint ending;                 // 0, kGated or kPlusOperand
  uint experts_per_row;
  uint source_repeats;  // how many rows of the result come from each of the source
  uint height, slices;  // a workgroup's outputs, and the ways that it cuts their columns
  float epsilon;
  ActivationArguments activation;
};

// How multiply_rows divides its shared memory, in quads for each chunk of a row.
const uint kQuadsOfBytes = 3, kQuadsOfFloats = 9, kSquareSharers = 16;

// The matrices of multiply_direct are 16 outputs by 16 columns, times 16 columns by 8 rows.
const uint kDirectRows = 8;

// The elements of a matrix that one thread holds, each as 16 times its row plus its column.
const uint kMostHeld = 8;
struct HeldElements {
  uint count, places[kMostHeld];
};

// Streamed experts.

// Bits of one of a strip's fields that go to one word. The field is at byte `first` of a row, and
// `step` further in each unit. `shape` has a byte each for the row in the band, the field's size,
// and how far it turns left. A word's heading has the count of its moves, whether it holds FP4
// codes, nothing, and the constant that the moves are XORed with.
struct BitMove {
  uint first, step, shape, mask;
};

struct RepackArguments {
  Address source, result, moves;
  uint units, unit_words, band_bytes;
  uint rows, row_bytes, expert_bytes, lane_shift;  // of the strips
  uint has_up, up_at;
};

struct TileChoiceArguments {
  Address all, chosen;
  uint count, first, end;
};

#ifdef __cplusplus
}  // namespace lanner::vulkan
#endif

#endif
