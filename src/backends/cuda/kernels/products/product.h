#pragma once

#include <algorithm>
#include <span>

#include "backends/cuda/kernels/queue.h"
#include "backends/cuda/kernels/values.h"
#include "backends/cuda/kernels/weights/layout.h"
#include "base/sizes.h"

// Matrix products. Weights and inputs are bf16 when they reach the tensor cores, except in the FP8
// and int8 products. Sums are float32.

namespace lanner::cuda {

// Packed weights. A gate and its up are one matrix, their rows alternating.
struct Matrix {
  const uint8_t* data;
  const float* bias;  // [expert][tiles * 16], or null
  int rows;           // of one expert
  int tiles;          // of one expert, padded so that the outputs fill whole chunks
  int first_column;   // of the output
  Packing packing;
  const uint32_t *block_scales, *grid;  // if the packing has them
};

// Slots that go to one expert. A slot holds an assignment: row * per_row + rank.
struct ExpertTile {
  int expert, first_slot, slots;
};

// Assignments sorted by expert, each expert starting at a multiple of 8 slots.
struct ExpertOrder {
  int* tile_count = nullptr;
  ExpertTile* tiles = nullptr;
  int* assignment_of = nullptr;  // by slot
  int* slot_of = nullptr;        // by assignment; -1 if another rank holds its expert
};

// An operand rounded to int8. Each plane is [chunk][row][...].
struct Int8Operand {
  // 64 bytes, whose four pieces are swizzled by row / 2. Word t of a piece has its columns 2t,
  // 2t + 8, 2t + 1 and 2t + 9, which is the order of a lane's weights.
  uint8_t* codes = nullptr;
  float* scales = nullptr;   // one for each 32 columns
  uint16_t* sums = nullptr;  // in bf16, of the pieces 0, 2, 1 and 3, for the weights' offsets
  int pitch = 0;             // rows, a multiple of 8

  static constexpr int64_t cells(int width, int rows) {
    return int64_t{ceil_div(width, kChunkColumns)} * round_up(rows, 8);
  }
  static constexpr int64_t bytes(int width, int rows) {
    return cells(width, rows) * (kChunkColumns + 16);
  }
};

inline constexpr int kMaxSegments = 16;

struct Product {
  enum class Kind : uint8_t {
    Plain,
    ExpertsIn,   // reads rows (or, if wide, slots) and writes slots
    ExpertsOut,  // reads slots and writes assignments
    // Skinny and unsorted only: reads all of a row's slots, and writes their weighted sum.
    ExpertsMixed,
  };
  Kind kind = Kind::Plain;
  int part_count = 0;
  Operand in;
  int rows = 0;       // or assignments
  int tile_rows = 0;  // the most that one block multiplies

  Curve curve;
  bool gated = false;
  Floats up, residual;
  Target out;

  bool among_experts = false;  // this or another product of the model multiplies experts
  Routing routing;
  ExpertOrder order;  // if empty, slot i holds assignment i and is a tile of its own

  // Wide only: the columns are cut in segments, and segment i's sums go `split_stride` * i further.
  int splits = 1;
  int in_turn = 1;           // or one block sums this many segments, and adds them in order
  float* factors = nullptr;  // the norm's, by row, if a kernel has found them beforehand
  int weight_tiles = 0;      // that one block multiplies
  int64_t split_stride = 0;
  int band = 8;  // tiles of rows whose jobs run together, to share weights and inputs in L2
  // On Hopper, with one split, a cluster of two blocks can keep in step, and fetch together what
  // their jobs have in common: the inputs, or else the weights.
  int cluster = 1;
  bool shares_inputs = false;
  Int8Operand int8;  // if given, it stands for `in`

  Matrix parts[kMaxLinearParts];  // experts have one part, and after it the shared expert's matrix

  constexpr int chunks() const { return (in.width + kChunkColumns - 1) / kChunkColumns; }
  // Segments of the columns are whole pairs of chunks.
  constexpr int most_segments() const { return std::min((chunks() + 1) / 2, int{kMaxSegments}); }
  constexpr int segment_start(int segment, int segments) const {
    return std::min(chunks(), (chunks() + 1) / 2 * segment / segments * 2);
  }
  // Each part starts a new block. Makes `first_tile` count from the part that it lies in.
  constexpr const Matrix& find_part(int& first_tile, int tiles_in_block) const {
    const Matrix* part = parts;
    for (; first_tile >= part->tiles; ++part) first_tile -= round_up(part->tiles, tiles_in_block);
    return *part;
  }
  // Makes `expert` count from the matrix that it lies in.
  constexpr const Matrix& find_expert(int& expert) const {
    if (expert != routing.held) return parts[0];
    expert = 0;
    return parts[1];
  }
  constexpr int matrix_count() const { return part_count + routing.places() - routing.held; }
  constexpr std::span<const Matrix> matrices() const { return {parts, parts + matrix_count()}; }
  constexpr bool is_general() const {
    return std::ranges::any_of(
        matrices(), [](const Matrix& part) { return part.packing.layout == Layout::General; });
  }
  constexpr bool has_integer_codes() const {
    return std::ranges::none_of(matrices(), [](const Matrix& part) {
      return part.packing.codes == Codes::Dense || part.packing.codes == Codes::E4m3;
    });
  }
  constexpr int largest_chunk() const {
    int bytes = 0;
    for (const Matrix& part : matrices()) bytes = std::max<int>(bytes, part.packing.chunk_bytes);
    return bytes;
  }
  // In shared memory the matrices' grids follow each other, and neighbours share one if they can.
  constexpr int grid_at(const Matrix& part) const {
    int at = 0;
    for (const Matrix* before = parts; before < &part; ++before) {
      if (before[1].grid != before->grid) at += before->packing.grid_bytes;
    }
    return at;
  }
  constexpr int grid_bytes() const {
    return grid_at(matrices().back()) + matrices().back().packing.grid_bytes;
  }
  // An upper bound for experts, whose tiles only the device knows.
  constexpr int row_tiles() const {
    if (kind == Kind::Plain) return (rows + tile_rows - 1) / tile_rows;
    const int bound = rows / tile_rows + routing.places();
    return order.tiles && bound < rows ? bound : rows;
  }
  constexpr int blocks(int tiles_in_block) const {
    int count = 0;
    for (int i = 0; i < part_count; ++i) {
      count += (parts[i].tiles + tiles_in_block - 1) / tiles_in_block;
    }
    return count;
  }
};

// For few rows, where reading the weights is the cost. Does all that a Product can ask, and a
// row's bits do not depend on the other rows.
inline constexpr int kSkinnyRows = 16;
// Whether a step's products round their inputs to E4M3, where their weights allow it.
inline bool multiplies_e4m3(const Queue& queue, int rows) {
  return queue.card().hopper && !queue.deterministic() && rows > kSkinnyRows;
}
// With so many rows, such a product leaves its results in bf16 where their readers allow it. That
// rounding is far finer than its inputs'.
inline constexpr int kLeastNarrowRows = 257;
// Changes each of them to the form that it has in a step of so many rows.
inline void take_form(const Queue& queue, int rows, std::initializer_list<Floats*> values) {
  if (rows < kLeastNarrowRows || !multiplies_e4m3(queue, rows)) return;
  for (Floats* floats : values) {
    if (floats->narrow_column < 0) continue;
    *floats = {floats->data - floats->narrow_column / 2, floats->stride, true};
  }
}
int skinny_tile_rows(int rows);
// How many segments a deterministic product sums its columns in.
int skinny_segments(const Card& card, Product product);
// Whether a block has room for a warp for each of a row's experts.
bool can_mix_experts(const Card& card, const Product& product);
void launch_skinny(Queue& queue, const Product& product, const Work& work);

// For many rows. A wide product writes either floats with their bias, which the FP8 one can round
// to bf16, or the operand of a sigmoid gate, a sigmoid curve or a squared ReLU. costs.h lists the
// shapes of a block that each kernel has. Only Hopper's applies the norm's factor or takes segments
// in turn. It finds the factors itself only with so few rows in a tile and in all.
inline constexpr int kMaxFactorTileRows = 64, kMaxFactorRows = 256;
// Segments in turn need registers for two sets of sums. General packings lack the largest tile.
inline constexpr int kLargeInTurnRows = 176;
constexpr bool takes_turns(int tile_rows) {
  return tile_rows <= 64 || tile_rows == kLargeInTurnRows;
}
void launch_wide_portable(Queue& queue, const Product& product, const Work& work);
void launch_wide_hopper(Queue& queue, const Product& product, const Work& work);
// How many blocks of the portable kernel a multiprocessor holds, with the product's tile_rows.
int resident_portable_blocks(Queue& queue, const Product& product);

// For integer codes and inputs rounded to int8. Its blocks have one shape.
inline constexpr int kInt8TileRows = 128, kInt8WeightTiles = 16;
void launch_wide_int8(Queue& queue, const Product& product, const Work& work);
// Rounds a product's inputs into `room`, which has Int8Operand::bytes(). For ExpertsIn it reads
// rows and writes slots.
Int8Operand launch_round_to_int8(Queue& queue, const Product& product, uint8_t* room);

// For FP8 weights and an operand in its E4M3 form, on Hopper. It writes an operand in that form
// only with so many tiles in a block.
inline constexpr int kE4m3TileRows = 128, kE4m3GatedTiles = 16;
void launch_wide_e4m3(Queue& queue, const Product& product, const Work& work);

// Finishes some rows as the skinny product would, from the wide product's sums for the same
// segments.
struct SegmentSums {
  Product product;  // `splits` and `split_stride` describe the sums
  Floats sums;
  int first_row, rows;
};
void launch_finish_segments(Queue& queue, const SegmentSums& sums);
// Fills the product's `factors`.
void launch_norm_factors(Queue& queue, const Product& product);

// out = table[token, position or type] * scale
struct Lookup {
  Matrix table;
  int width;
  const RowInfo* rows;
  const int* slot_words;
  Embed::By by;
  float scale;
  Floats out;
};
void launch_lookup(Queue& queue, const Lookup& lookup, int rows);

// Fills `order` with tiles of at most `tile_rows` slots.
struct ExpertSort {
  Routing routing;
  int rows, tile_rows;
  ExpertOrder order;
  int* place_of;         // room for each assignment's expert
  float* weights;        // if given, gets each assignment's
  Operand in, gathered;  // if `gathered` is given, each slot gets a copy of its row
};
void launch_expert_sort(Queue& queue, const ExpertSort& sort);

// Copies an operand's rows to one in the E4M3 form.
void launch_round_to_e4m3(Queue& queue, const Operand& in, const Operand& out, int rows);

}  // namespace lanner::cuda
