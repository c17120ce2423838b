#pragma once

#include <map>
#include <optional>
#include <vector>

#include "backends/cuda/kernels/products/adapters.h"
#include "program/program.h"

namespace lanner::cuda {

// What a stack of experts takes once it is packed. With two sources, their rows alternate.
struct PackedSize {
  PackedSize(const Packing& packed_as, int sources, int rows, int64_t columns, int count);

  int block_stride() const { return tiles * 8 * packing.block_words; }  // in words
  int64_t expert_bytes() const { return int64_t{tiles} * chunks * packing.chunk_bytes; }
  int64_t expert_scale_words() const { return int64_t{packing.blocks(chunks)} * block_stride(); }
  // Each with what a product may read past its end.
  int64_t data_bytes() const;
  int64_t block_scales_bytes() const;

  Packing packing;
  int experts, tiles, chunks;
};

// Gives each weight that a plan asks for a place in one allocation, and then fills those places.
class WeightStore {
 public:
  WeightStore(const Program& program, bool compact, uint8_t* memory)
      : program_(program), compact_(compact), memory_(memory) {}

  // With `up`, its rows alternate with those of `first`.
  Matrix matrix(const Projection& first, const Projection* up = nullptr, int experts = 1);
  // The same with only its bias here, for weights that are streamed.
  Matrix hosted_matrix(const Projection& first, const Projection* up, int experts);
  // Padded with zeros to whole chunks. Null for no weight.
  const float* vector(std::optional<WeightId> weight);

  // Plain rows of bf16, each padded with zeros to a multiple of `columns`.
  const uint16_t* bf16_rows(WeightId weight, int columns);

  // With no first_block yet.
  LowRanks low_ranks(const Projection& projection);

  int64_t bytes() const { return bytes_; }
  void upload(const Card& card) const;

 private:
  struct PlacedMatrix {
    WeightId first;
    std::optional<WeightId> up;
    PackedSize size;
    uint8_t* data;
    uint32_t* block_scales;
  };
  // Rows of `length` values, `stride` apart, with `first` and `up` alternating if there are both.
  struct PlacedVector {
    std::optional<WeightId> first, up;
    bool alternates;
    int rows, stride;
    float* data;
  };
  struct PlacedRows {
    WeightId weight;
    int64_t stride;
    uint16_t* data;
  };

  struct PlacedLowRanks {
    std::vector<LowRank> low_ranks;
    uint8_t* data;
  };

  // Whole tiles of one expert: what one thread reads, copies and packs at a time.
  struct Piece {
    const PlacedMatrix* matrix;
    int expert, first_tile, tiles;
  };
  class Lane;

  Matrix without_data(const Projection& first, const Projection* up, const PackedSize& size);
  PackedSize size_of(const Projection& first, bool has_up, int experts, bool compact) const;
  uint8_t* reserve(int64_t bytes);
  const uint32_t* grid(const Packing& packing);
  void upload_vectors() const;
  void upload_rows(const PlacedRows& rows) const;

  const Program& program_;
  bool compact_;
  uint8_t* memory_;
  int64_t bytes_ = 0;
  std::vector<PlacedMatrix> matrices_;
  std::vector<PlacedVector> vectors_;
  std::vector<PlacedRows> rows_;
  std::vector<PlacedLowRanks> low_ranks_;
  std::map<Format, uint32_t*> grids_;
};

// Whether a product with this weight can take its inputs in E4M3.
bool takes_e4m3_inputs(const Weight& weight, int experts = 1);
bool has_e4m3_weights(const Program& program, const Linear& op);
// Adapters read bf16, so their product rounds its inputs for itself.
inline bool takes_e4m3_inputs(const Program& program, const Linear& op) {
  return has_e4m3_weights(program, op) && !op.has_adapters();
}

}  // namespace lanner::cuda
