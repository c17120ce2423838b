#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "backends/cuda/offload/expert_stream.h"
#include "backends/cuda/plan/plan.h"
#include "backends/cuda/plan/products.h"
#include "base/sizes.h"

namespace lanner::cuda {
namespace {

struct ExpertsStage {
  std::string in_name, out_name;
  Product in, out;
  ExpertOrder order;
  int* place_of;
  float* weights;
  Operand gathered;
  uint8_t* int8_room;  // in its place, if the wide products round their inputs to int8
  Floats hidden;       // for ungated experts' sums, if a wide product cannot activate them
  RowMap combine;
  ExpertStream* stream;  // if the weights are on the host

  void operator()(Queue& queue, const Frame&, int rows) const {
    const Routing& routing = in.routing;
    const int assignments = rows * routing.per_row();
    const int average = rows * routing.chosen / routing.experts;
    const bool skinny_rows = is_skinny(queue, rows);
    // The FP8 product keeps up with memory even for one row of an expert.
    const bool can_e4m3 = gathered.scales && multiplies_e4m3(queue, rows);
    const bool wide = !skinny_rows && (can_e4m3 || average > kCosts.skinny_expert_rows) &&
                      (!in.gated || in.curve.kind == Curve::Kind::Sigmoid);
    // Sorting takes a launch. Then rows share the experts that they have in common, and no block
    // has to route.
    const bool sorted = wide || stream || (rows > 1 && assignments >= kCosts.sorted_choices);
    const int slots = sorted ? assignments + 8 * routing.places() : assignments;

    Product first = in, second = out;
    first.rows = second.rows = assignments;
    first.tile_rows = second.tile_rows = skinny_tile_rows(sorted ? std::min(rows, average + 3) : 1);
    const bool e4m3 = wide && can_e4m3, int8 = wide && int8_room;
    if (wide) {
      const int wanted = average > kCosts.medium_tile_expert_rows  ? 128
                         : average > kCosts.small_tile_expert_rows ? 64
                                                                   : 32;
      const Inputs inputs = int8 ? Inputs::Int8 : e4m3 ? Inputs::E4m3 : Inputs::Bf16;
      const std::vector<WideShape> shapes = wide_shapes(queue, first, inputs);
      const WideShape shape = std::ranges::min(
          shapes, {}, [&](const WideShape& other) { return std::abs(other.tile_rows - wanted); });
      first.tile_rows = second.tile_rows = shape.tile_rows;
      first.weight_tiles = second.weight_tiles = shape.weight_tiles;
    }
    first.in = sized_for(in.in, rows, skinny_rows);
    first.out.operand = second.in = sized_for(out.in, slots, false);
    Operand slot_rows = wide ? sized_for(gathered, slots, false) : Operand{};
    if (!e4m3) slot_rows.scales = second.in.scales = nullptr;
    RowMap map = combine;
    map.out.operand = sized_for(map.out.operand, rows, skinny_rows);
    if (sorted) {
      if (has_many_rows(queue, rows)) map.weights = weights;
      first.order = second.order = order;
      const ExpertSort sort{.routing = routing,
                            .rows = rows,
                            .tile_rows = first.tile_rows,
                            .order = order,
                            .place_of = place_of,
                            .weights = map.weights,
                            .in = first.in,
                            .gathered = slot_rows};
      launch_expert_sort(queue, sort);
      if (sort.gathered.data) first.in = sort.gathered;
    }
    const auto launch = [&](Product product, const Work& work) {
      if (int8) product.int8 = launch_round_to_int8(queue, product, int8_room);
      const auto multiply = wide ? launch_wide : launch_skinny;
      stream ? stream->multiply(queue, multiply, product, work) : multiply(queue, product, work);
    };
    const bool activates_apart = wide && hidden.data;
    if (activates_apart) first.out = {.floats = hidden};
    launch(first, work_of(first, in_name, experts_read(rows)));
    if (activates_apart) {
      launch_row_map(
          queue,
          {.in = hidden, .width = out.in.width, .curve = in.curve, .out = {.operand = second.in}},
          slots, "activate experts");
    }

    const Work work = work_of(second, out_name, experts_read(rows));
    // Mixing adds in another order than a large batch does.
    if (!sorted && skinny_rows && !queue.deterministic() && can_mix_experts(queue.card(), second)) {
      second.kind = Product::Kind::ExpertsMixed;
      second.rows = rows, second.residual = map.residual, second.out = map.out;
      return launch_skinny(queue, second, work);
    }
    second.out.floats.is_bf16 = map.in.is_bf16 = e4m3 && can_read_bf16(queue, map, rows);
    launch(second, work);
    launch_row_map(queue, map, rows, "combine experts");
  }

  // How many different experts the rows would take if their choices were random.
  double experts_read(int rows) const {
    const Routing& routing = in.routing;
    const double idle = std::pow(1 - static_cast<double>(routing.chosen) / routing.experts, rows);
    return routing.places() - routing.held * idle;
  }
};

}  // namespace

void Plan::add(const Route& op) { routes_.push_back(&op); }

void Plan::add(const Experts& op) {
  const Route& route = **std::ranges::find(routes_, op.routes, &Route::out);
  const int experts = route.logits.width;
  Routing routing{.logits = scratch_.floats(route.logits),
                  .experts = experts,
                  .chosen = route.count,
                  .renormalize = route.renormalize,
                  .scales = weights_.vector(route.expert_scales),
                  .first_held = route.first_held,
                  .held = op.experts,
                  .shared = op.shared.has_value(),
                  .shared_logit = op.shared ? scratch_.floats(op.shared->logit) : Floats{}};
  if (experts > kMaxExperts || routing.per_row() > kMaxChosenExperts) {
    fail("the CUDA backend chooses at most {} of {} experts, not {} of {}", kMaxChosenExperts,
         kMaxExperts, routing.per_row(), experts);
  }
  add_ranking(route, routing);

  const int assignments = scratch_.most_rows(op.out) * routing.per_row();
  const int slots = assignments + 8 * routing.places(), stride = round_up(op.out.width, 4);
  const auto stack = [&](const Projection& first, const Projection* up) {
    return op.hosted ? weights_.hosted_matrix(first, up, op.experts)
                     : weights_.matrix(first, up, op.experts);
  };
  const Matrix gate = stack(op.gate, op.up ? &*op.up : nullptr);
  // A host answers in floats alone.
  const auto writes = op.hosted ? Scratch::Writes::Floats : Scratch::Writes::AnyOperandWithSquares;
  const int hidden = op.up ? gate.rows / 2 : gate.rows, hidden_stride = round_up(hidden, 4);
  const auto both_take_e4m3 = [&](const Projection& in, const Projection& out, int count) {
    return takes_e4m3_inputs(program_.weights[in.weight], count) &&
           takes_e4m3_inputs(program_.weights[out.weight], count);
  };
  const bool e4m3 = op.up && both_take_e4m3(op.gate, op.down, op.experts) &&
                    (!op.shared || both_take_e4m3(op.shared->gate, op.shared->down, 1));
  const Floats results{scratch_.temporary<float>(int64_t{assignments} * stride), stride};
  ExpertsStage stage{
      .in_name = str("experts {} x {}", gate.rows, op.in.width),
      .out_name = str("experts {} x {}", op.out.width, hidden),
      .in = {.kind = Product::Kind::ExpertsIn,
             .part_count = 1,
             .in = operand_of(op.in, op.norm),
             .curve = curve_of(op.activation),
             .gated = op.up.has_value(),
             .among_experts = true,
             .routing = routing,
             .parts = {gate}},
      .out = {.kind = Product::Kind::ExpertsOut,
              .part_count = 1,
              .in = scratch_.temporary_operand(hidden, slots, e4m3),
              .out = {.floats = results},
              .among_experts = true,
              .routing = routing,
              .parts = {stack(op.down, nullptr)}},
      .order = {scratch_.temporary<int>(1), scratch_.temporary<ExpertTile>(assignments),
                scratch_.temporary<int>(slots), scratch_.temporary<int>(assignments)},
      .place_of = scratch_.temporary<int>(assignments),
      .weights = scratch_.temporary<float>(assignments),
      .hidden = {op.up || wide_can_activate(curve_of(op.activation))
                     ? nullptr
                     : scratch_.temporary<float>(int64_t{slots} * hidden_stride),
                 hidden_stride},
      .combine = {.in = {results.data, routing.per_row() * stride},
                  .width = op.out.width,
                  .terms = routing.per_row(),
                  .term_stride = stride,
                  .routing = routing,
                  .residual = scratch_.floats(op.residual),
                  .out = scratch_.target(op.out, writes, true)},
      .stream = op.hosted ? memory_.expert_stream : nullptr};
  if (op.shared) {
    stage.in.parts[1] = weights_.matrix(op.shared->gate, &op.shared->up);
    stage.out.parts[1] = weights_.matrix(op.shared->down);
  }
  if (stage.in.has_integer_codes() && stage.out.has_integer_codes()) {
    stage.int8_room = int8_room(std::max(op.in.width, hidden), slots);
  }
  if (!stage.int8_room) stage.gathered = scratch_.temporary_operand(op.in.width, slots, e4m3);
  if (op.hosted) return add_hosted(op, {scratch_.rows_of(op.out), std::move(stage)});
  stages.push_back({scratch_.rows_of(op.out), std::move(stage)});
}

}  // namespace lanner::cuda
