#pragma once

#include <optional>
#include <vector>

#include "backends/common/host_memory.h"
#include "backends/cpu/packing.h"
#include "base/thread_pool.h"
#include "program/backend.h"
#include "program/op_description.h"

namespace lanner::cpu {

// A program's weights, each held once, as its ops need it: packed for a product, as floats for a
// gain or a bias, or left where it is for a table that is only looked up.
class Weights final : public WeightSet {
 public:
  // Reads nothing yet.
  Weights(const Program& program, const Kernels& kernels);

  int64_t bytes() const { return bytes_; }
  void load(ThreadPool& pool);

  const PackedMatrix& matrix(WeightId id) const { return *entries_[id].matrix; }
  std::optional<HostMatrix> host_matrix(WeightId id) const override;
  float* floats(std::optional<WeightId> id) const { return id ? entries_[*id].floats : nullptr; }
  int rows(WeightId id) const { return static_cast<int>(entries_[id].source.rows); }
  int columns(WeightId id) const { return static_cast<int>(entries_[id].source.cols); }
  void look_up(WeightId table, int row, std::span<float> out) const;

 private:
  struct Entry {
    Weight source;
    std::optional<PackedMatrix> matrix;
    bool as_floats = false, as_table = false;
    int64_t matrix_at = 0, floats_at = 0;
    float* floats = nullptr;
  };

  void note_use(const WeightUse& use, const Kernels& kernels);

  std::vector<Entry> entries_;
  int64_t bytes_ = 0;
  std::optional<HostMemory> memory_;
};

}  // namespace lanner::cpu
