// Ops on the heads or groups of a row. Each target's operand has no norm and no padding.
#pragma once

#include "backends/cuda/kernels/queue.h"
#include "backends/cuda/kernels/values.h"

namespace lanner::cuda {

// A HeadLinear op. The weights are bf16, each row padded with zeros to a multiple of this.
inline constexpr int kHeadProductColumns = 32;
struct HeadProduct {
  Target in;  // either form
  const uint16_t* weights;
  int heads, inputs, outputs;
  Target out;
};
// Only heads of whole chunks can come as an operand.
inline bool reads_operand(const HeadLinear& op) { return op.in.width / op.heads % 64 == 0; }

// For few rows, and for any row that must not depend on its batch.
inline constexpr int kFewHeadProductRows = 32;
void launch_head_rows(Queue& queue, const HeadProduct& product, int rows);
// For more. It needs an operand, and outputs in eights.
void launch_head_tiles(Queue& queue, const HeadProduct& product, int rows);

// A SumGroups op.
struct GroupSum {
  Floats in;
  int groups, group;
  bool across;
  Target out;
};
void launch_group_sum(Queue& queue, const GroupSum& sum, int rows);

// A Repeat op.
struct Repetition {
  Floats in, gates, residual, out;
  int width, copies;
  Curve curve;
  float scale;
};
void launch_repetition(Queue& queue, const Repetition& repetition, int rows);

// Writes what each expert ranks by, which is -infinity outside the groups that are kept.
inline constexpr int kMaxExpertGroups = 32;
struct GroupRanking {
  Floats logits, ranks;
  const float* biases;
  int experts, groups, kept_groups, leaders;
};
void launch_group_ranking(Queue& queue, const GroupRanking& ranking, int rows);

}  // namespace lanner::cuda
