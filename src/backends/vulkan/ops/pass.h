#pragma once

#include "backends/vulkan/frame.h"
#include "backends/vulkan/weights.h"
#include "program/op_description.h"

namespace lanner::vulkan {

class ExpertStream;

// One step's forward pass, as it is recorded.
struct Pass {
  const Program& program;
  const Weights& weights;
  const KvCache& cache;
  const StateSlots& states;
  const Abilities& abilities;
  bool deterministic;
  std::span<const Place> buffers;
  Address workspace;       // each op's to use, as far as its workspace_bytes
  const Memory& exchange;  // on the host: what partners read, and what they write
  Address slot_words;
  const Frame& frame;
  Commands& commands;
  ExpertStream* expert_stream;  // if the program has hosted experts

  Rows kind(Value value) const { return program.buffers[value.buffer].rows; }
  const RowSet& rows(Value value) const { return frame.rows(kind(value)); }
  // Both are 0 for no value.
  Address address(std::optional<Value> value) const {
    return value ? buffers[value->buffer].address + sizeof(float) * value->offset : 0;
  }
  uint32_t stride(std::optional<Value> value) const {
    return value ? program.buffers[value->buffer].width : 0;
  }
  double bytes(Value value) const { return 4.0 * rows(value).count * value.width; }
};

ActivationArguments arguments_of(const std::optional<Activation>& activation);
inline float epsilon_of(const std::optional<NormSpec>& norm) {
  return norm ? norm->epsilon : kNoNorm;
}

Tiling attention_tiling(const Abilities& abilities, bool deterministic);

// For a step of at most `rows`, in sequences of at most `context`.
int64_t workspace_bytes(const Program& program, const Linear& op, int64_t rows, int context);
int64_t workspace_bytes(const Program& program, const HeadLinear& op, int64_t rows, int context);
int64_t workspace_bytes(const Program& program, const Experts& op, int64_t rows, int context);
int64_t workspace_bytes(const Program& program, const Attend& op, int64_t rows, int context);
int64_t workspace_bytes(const Program& program, const ChooseBlocks& op, int64_t rows, int context);
template <OneOf<Embed, Splice, Norm, Activate, Combine, SumGroups, Repeat, SelectiveScan, Rope,
                KvWrite, Route, PickRows, Pool, Keep, Recall, PickColumns, CausalConv, DeltaRule,
                Handoff, NormResidual, GatedNorm, PrepareAttention>
              Kind>
int64_t workspace_bytes(const Program&, const Kind&, int64_t, int) {
  return 0;
}
using ExchangeBytes = std::array<int64_t, 2>;  // as Pass::exchange
ExchangeBytes exchange_bytes(const Handoff& op, int64_t rows);

// An op is recorded only if it has rows.
void record(const Pass& pass, const Embed& op);
void record(const Pass& pass, const Splice& op);
void record(const Pass& pass, const Norm& op);
void record(const Pass& pass, const NormResidual& op);
void record(const Pass& pass, const GatedNorm& op);
void record(const Pass& pass, const Activate& op);
void record(const Pass& pass, const Combine& op);
void record(const Pass& pass, const PickRows& op);
void record(const Pass& pass, const Pool& op);
void record(const Pass& pass, const Handoff& op);

void record(const Pass& pass, const Keep& op);
void record(const Pass& pass, const Recall& op);
void record(const Pass& pass, const PickColumns& op);

void record(const Pass& pass, const Linear& op);
// After its product, in so much of the workspace.
void record_low_ranks(const Pass& pass, const Linear& op);
int64_t low_rank_bytes(const Program& program, const Linear& op, int64_t rows);
void record(const Pass& pass, const Route& op);
void record(const Pass& pass, const Experts& op);

void record(const Pass& pass, const CausalConv& op);
void record(const Pass& pass, const DeltaRule& op);
void record(const Pass& pass, const SelectiveScan& op);

void record(const Pass& pass, const HeadLinear& op);
void record(const Pass& pass, const SumGroups& op);
void record(const Pass& pass, const Repeat& op);
void record(const Pass& pass, const ChooseBlocks& op);

void record(const Pass& pass, const Rope& op);
void record(const Pass& pass, const KvWrite& op);
void record(const Pass& pass, const PrepareAttention& op);
void record(const Pass& pass, const Attend& op);

}  // namespace lanner::vulkan
