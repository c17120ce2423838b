#pragma once

#include <functional>
#include <vector>

#include "backends/cuda/kernels/rows/rows.h"
#include "backends/cuda/owners.h"
#include "backends/cuda/plan/scratch.h"
#include "backends/cuda/step_data.h"

namespace lanner::cuda {

class ExpertStream;

// The device's allocations, and how the scratch is divided.
struct Allocations {
  uint8_t *weights, *scratch, *kv, *states;
  float* kept;
  float* pinned;  // for values on their way to a partner on the host
  ExpertStream* expert_stream;
  Token* slot_words;
  std::span<const int64_t> scratch_offsets;
  std::span<const int> pages;
  Card card;  // some kernels need more scratch
};

// Launches an op's kernels for a step with `rows` rows of the op's kind, which is never none.
struct Stage {
  Rows kind;
  std::function<void(Queue& queue, const Frame& frame, int rows)> launch;
  bool reads_caches = false;  // for the step's decodes, and does little else
};

// Of one page of one cache: keys and values, with their scales.
int64_t page_bytes(const Cache& cache, KvType type);

// Turns a program into stages. Touches no device.
class Plan {
 public:
  Plan(const Program& program, const Limits& limits, const Allocations& memory);
  // With no memory behind it: only its sizes mean anything.
  static Allocations nowhere(const Card& card);

  const WeightStore& weights() const { return weights_; }
  BufferPlan place_scratch() const { return plan_buffers(scratch_.lifetimes(), 1024); }

  // The stages of a pass end where those of the next begin.
  struct Pass {
    size_t first_stage, end_stage;
    size_t first_unbroken;  // no stage from here on waits for the host, so they can be a graph
    Floats logits;
  };

  std::vector<Stage> stages;
  std::vector<Pass> passes;
  std::vector<Floats> inputs, outputs;
  std::vector<PageStrip> strips;  // of the caches and the states
  int64_t state_bytes = 0;        // of one slot
  int64_t pinned_floats = 0;      // for handoffs to the host

 private:
  void add(const Embed& op);
  void add(const Splice& op);
  void add(const Norm& op);
  void add(const Activate& op);
  void add(const Combine& op);
  void add(const PickRows& op);
  void add(const Pool& op);
  void add(const NormResidual& op);
  // `map` lacks only its width and target.
  void add_row_map(RowMap map, const Value& out, const char* name, bool picks = false);

  // In groups.cpp.
  void add(const HeadLinear& op);
  void add(const SumGroups& op);
  void add(const Repeat& op);
  Repetition repetition_of(const Repeat& op);
  void add_ranking(const Route& route, Routing& routing);
  // For a kernel that writes an operand only with no norm and no padding.
  Target plain_target(const Value& out);

  // In sparse.cpp.
  void add(const ChooseBlocks& op);
  void add_gathered(const Attend& op, const Attention& attention);

  // In linear.cpp.
  void add(const Linear& op);

  // In experts.cpp.
  void add(const Route& op);
  void add(const Experts& op);

  // In products.cpp.
  Operand operand_of(const Value& value, const std::optional<NormSpec>& norm, bool e4m3 = false);
  // Null if the card has no use for it.
  uint8_t* int8_room(int width, int rows);

  // In attention.cpp.
  void add(const Rope& op);
  void add(const KvWrite& op);
  void add(const PrepareAttention& op);
  void add(const Attend& op);
  void place_caches();
  RopeTable rope_table(const std::optional<RopeSpec>& spec);

  // In recurrent.cpp.
  void add(const CausalConv& op);
  void add(const DeltaRule& op);
  void add(const SelectiveScan& op);
  void add(const GatedNorm& op);
  void add_delta(const DeltaRule& op, const std::optional<HeadGate>& gate);
  HeadGate head_gate(const GatedNorm& op);
  StatePool place_state(int64_t floats);

  // In moves.cpp.
  void add(const Keep& op);
  void add(const Recall& op);
  void add(const PickColumns& op);

  // In ../offload/plan_handoff.cpp.
  void add(const Handoff& op);
  // `streamed` runs the op for the steps that its host does not.
  void add_hosted(const Experts& op, Stage streamed);

  const Program& program_;
  Limits limits_;
  Allocations memory_;
  WeightStore weights_;
  Scratch scratch_;
  std::vector<KvCache> caches_;
  size_t first_unbroken_ = 0;    // of the pass being added
  const Op* next_op_ = nullptr;  // after the one being added, if any
  // Ops that launch nothing: the op that reads their result does their work.
  std::vector<const Route*> routes_;
  const PrepareAttention* prepare_ = nullptr;
  const DeltaRule* delta_ = nullptr;
  const Repeat* repeat_ = nullptr;
};

}  // namespace lanner::cuda
