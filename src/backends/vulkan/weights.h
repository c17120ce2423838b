#pragma once

#include <map>

#include "backends/vulkan/runtime/commands.h"
#include "program/program.h"

namespace lanner::vulkan {

// Projections of one format that are packed as one matrix, and take one dispatch.
struct Matrix {
  std::vector<Projection> parts;
  bool gated = false;  // the two parts' rows alternate, instead of following each other
  int experts = 1;
  // Of streamed experts: where the piece that has arrived lies, and its share of them all.
  Address piece = 0;
  double share = 1;

  const Weight& first(const Program& program) const { return program.weights[parts[0].weight]; }
  uint32_t outputs(const Program& program) const;  // of one expert
};

Matrix matrix_of(const Embed& op);
inline Matrix matrix_of(const HeadLinear& op) { return {{{op.weights}}, false, op.heads}; }
std::vector<Matrix> matrices_of(const Program& program, const Linear& op);
Matrix gate_and_up_of(const Experts& op);
Matrix down_of(const Experts& op);
inline Matrix gate_and_up_of(const SharedExpert& mlp) { return {{mlp.gate, mlp.up}, true}; }
inline Matrix down_of(const SharedExpert& mlp) { return {{mlp.down}}; }

// A program's weights on the device: matrices packed, and the rest as float32.
class Weights final : public WeightSet {
 public:
  // Only lists them.
  explicit Weights(const Program& program);

  int64_t bytes() const { return Memory::bytes_for(sizes_); }
  void upload(Context& context, const Program& program);

  // 0 for what is absent.
  Address packed(const Matrix& matrix) const {
    return matrix.piece != 0 ? matrix.piece : find(key_of(Kind::Packed, matrix));
  }
  Address bias(const Matrix& matrix) const { return find(key_of(Kind::Bias, matrix)); }
  Address low_ranks(const Projection& part) const {
    return find({Kind::LowRanks, {part.low_ranks[0].down}});
  }
  Address grid(Format format) const { return find(key_of(format)); }
  Address floats(std::optional<WeightId> id) const {
    return find({Kind::Floats, {id.value_or(-1)}});
  }

 private:
  enum class Kind : uint8_t { Packed, Bias, Floats, Grid, LowRanks };
  using Key = std::pair<Kind, std::vector<int>>;
  struct Entry {
    size_t piece;
    Matrix matrix;
  };

  static Key key_of(Kind kind, const Matrix& matrix);
  static Key key_of(Format format) { return {Kind::Grid, {static_cast<int>(format)}}; }
  void add(const Key& key, const Matrix& matrix, int64_t bytes);
  Address find(const Key& key) const;

  std::map<Key, Entry> entries_;
  std::vector<int64_t> sizes_;
  Memory memory_;
};

}  // namespace lanner::vulkan
