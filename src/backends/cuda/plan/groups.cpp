// The ops on a row's heads or groups, and routing.
#include "backends/cuda/kernels/rows/groups.h"
#include "backends/cuda/plan/plan.h"
#include "base/error.h"

namespace lanner::cuda {
namespace {

// A stage that only needs its operand laid out for the step.
template <class Task>
auto launcher(const Task& planned, void (*launch)(Queue&, const Task&, int)) {
  return [=](Queue& queue, const Frame&, int rows) {
    Task task = planned;
    task.out.operand = sized_for(task.out.operand, rows, false);
    launch(queue, task, rows);
  };
}

struct HeadStage {
  HeadProduct planned;
  Operand for_tiles;  // none if they cannot take this shape

  void operator()(Queue& queue, const Frame&, int rows) const {
    HeadProduct p = planned;
    const bool tiled = for_tiles.data && rows > kFewHeadProductRows && !queue.deterministic();
    p.in.operand = sized_for(tiled ? for_tiles : p.in.operand, rows, false);
    p.out.operand = sized_for(p.out.operand, rows, false);
    if (!tiled) return launch_head_rows(queue, p, rows);
    if (p.in.floats.data) {
      const RowMap map{
          .in = p.in.floats, .width = for_tiles.width, .out = {.operand = p.in.operand}};
      launch_row_map(queue, map, rows, "prepare operand");
    }
    launch_head_tiles(queue, p, rows);
  }
};

}  // namespace

Target Plan::plain_target(const Value& out) {
  using Writes = Scratch::Writes;
  return scratch_.target(out, out.width % kChunkColumns ? Writes::Floats : Writes::PlainOperand);
}

void Plan::add(const HeadLinear& op) {
  const auto operand = reads_operand(op) ? scratch_.find_operand(op.in, {}) : std::nullopt;
  HeadStage stage{{.in = operand ? Target{.operand = *operand} : Target{scratch_.floats(op.in)},
                   .weights = weights_.bf16_rows(op.weights, kHeadProductColumns),
                   .heads = op.heads,
                   .inputs = op.in.width / op.heads,
                   .outputs = op.out.width / op.heads,
                   .out = plain_target(op.out)}};
  if (reads_operand(op) && stage.planned.outputs % 8 == 0) {
    stage.for_tiles =
        operand ? *operand : scratch_.temporary_operand(op.in.width, scratch_.most_rows(op.in));
  }
  stages.push_back({scratch_.rows_of(op.out), stage});
}

void Plan::add(const SumGroups& op) {
  const GroupSum sum{.in = scratch_.floats(op.in),
                     .groups = op.in.width / op.group,
                     .group = op.group,
                     .across = op.direction == SumGroups::Direction::Across,
                     .out = plain_target(op.out)};
  stages.push_back({scratch_.rows_of(op.out), launcher(sum, launch_group_sum)});
}

Repetition Plan::repetition_of(const Repeat& op) {
  return {.in = scratch_.floats(op.in),
          .gates = scratch_.floats(op.gates),
          .residual = scratch_.floats(op.residual),
          .out = scratch_.floats(op.out),
          .width = op.in.width,
          .copies = op.copies,
          .curve = op.gates ? curve_of(op.activation) : Curve{},
          .scale = op.scale};
}

// A norm of each copy that follows makes them itself.
void Plan::add(const Repeat& op) {
  const auto* next = std::get_if<Norm>(next_op_);
  const bool aligned = op.in.offset % 4 == 0 && (!op.residual || op.residual->offset % 4 == 0);
  if (next && next->in == op.out && next->group == op.in.width && op.copies > 1 && aligned &&
      can_hold_group(op.in.width)) {
    repeat_ = &op;
    return;
  }
  const Repetition repetition = repetition_of(op);
  stages.push_back({scratch_.rows_of(op.out), [=](Queue& queue, const Frame&, int rows) {
                      launch_repetition(queue, repetition, rows);
                    }});
}

// Groups are too much work for each kernel to repeat, so they get a launch.
void Plan::add_ranking(const Route& route, Routing& routing) {
  const Ranking& ranking = route.ranking;
  routing.ranks = routing.logits;
  routing.biases = weights_.vector(ranking.biases);
  routing.softmax = ranking.softmax;
  if (ranking.kept_groups == ranking.groups) return;
  if (ranking.groups > kMaxExpertGroups) {
    fail("the CUDA backend takes at most {} groups of experts, not {}", kMaxExpertGroups,
         ranking.groups);
  }
  const int64_t floats = int64_t{scratch_.most_rows(route.out)} * routing.experts;
  routing.ranks = {scratch_.temporary<float>(floats), routing.experts};
  const GroupRanking groups{.logits = routing.logits,
                            .ranks = routing.ranks,
                            .biases = std::exchange(routing.biases, nullptr),
                            .experts = routing.experts,
                            .groups = ranking.groups,
                            .kept_groups = ranking.kept_groups,
                            .leaders = ranking.leaders};
  stages.push_back({scratch_.rows_of(route.out), [=](Queue& queue, const Frame&, int rows) {
                      launch_group_ranking(queue, groups, rows);
                    }});
}

}  // namespace lanner::cuda
