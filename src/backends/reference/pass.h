#pragma once

#include <span>
#include <vector>

#include "backends/common/host_executor.h"
#include "backends/common/host_moves.h"
#include "backends/reference/kv_cache.h"
#include "program/op_description.h"

namespace lanner::reference {

// A view of floats.
struct Matrix {
  float* data;
  int rows, width;
  int64_t stride;

  std::span<float> operator[](int row) const { return {data + row * stride, size_t(width)}; }
};

// One step's forward pass: what the ops read and write.
struct Pass {
  const Program& program;  // every weight is `stored`
  const Step& step;
  const StepRows& rows;
  std::span<float* const> buffers;
  std::span<KvCache> caches;
  std::span<Slots> states;
  const HostKeptRows& kept;
  ThreadPool& pool;

  std::span<const RowInfo> rows_of(Value value) const {
    return rows[program.buffers[value.buffer].rows];
  }
  Matrix matrix(Value value) const {
    return {buffers[value.buffer] + value.offset, static_cast<int>(rows_of(value).size()),
            value.width, program.buffers[value.buffer].width};
  }

  // Decodes whole rows of a weight into `out`.
  void read_rows(WeightId id, int64_t first, std::span<float> out) const {
    program.weights[id].decode_rows(first, out);
  }
  // One row of a weight, or of `width` times `otherwise` if there is none.
  std::vector<float> row_or(std::optional<WeightId> id, int width, float otherwise,
                            int row = 0) const {
    std::vector<float> values(width, otherwise);
    if (id) read_rows(*id, row, values);
    return values;
  }
};

float activate(const Activation& activation, float x, float up);

void run(const Pass& pass, const Embed& op);
void run(const Pass& pass, const Splice& op);
void run(const Pass& pass, const Norm& op);
void run(const Pass& pass, const Activate& op);
void run(const Pass& pass, const Combine& op);
void run(const Pass& pass, const SumGroups& op);
void run(const Pass& pass, const Repeat& op);
void run(const Pass& pass, const PickRows& op);
void run(const Pass& pass, const Pool& op);
void run(const Pass& pass, const Keep& op);
void run(const Pass& pass, const Recall& op);
void run(const Pass& pass, const PickColumns& op);

void run(const Pass& pass, const Linear& op);
void run(const Pass& pass, const HeadLinear& op);
void run(const Pass& pass, const Route& op);
void run(const Pass& pass, const Experts& op);

void run(const Pass& pass, const Rope& op);
void run(const Pass& pass, const KvWrite& op);
void run(const Pass& pass, const ChooseBlocks& op);
void run(const Pass& pass, const Attend& op);

void run(const Pass& pass, const CausalConv& op);
void run(const Pass& pass, const DeltaRule& op);
void run(const Pass& pass, const SelectiveScan& op);
void run(const Pass& pass, const Handoff& op);

void run(const Pass&, const OneOf<NormResidual, GatedNorm, PrepareAttention> auto& op) {
  lacks_op(op);
}

}  // namespace lanner::reference
