#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "backends/cuda/costs.h"
#include "backends/cuda/offload/expert_stream.h"
#include "backends/cuda/plan/adapted_stage.h"
#include "backends/cuda/plan/plan.h"
#include "base/sizes.h"

namespace lanner::cuda {
namespace {

constexpr int64_t kSplitFloats = 8 << 20;
constexpr int kSlabRows = 64;
constexpr int64_t kMaxSlabRows = 32768;  // a grid has at most 65,535 rows

bool is_skinny(const Queue& queue, int rows) {
  return rows <= kSkinnyRows || queue.deterministic();
}

// Whether a wide product in bf16 or int8 can apply an ungated curve, and write the next operand.
bool wide_can_activate(const Curve& curve) {
  return curve.kind == Curve::Kind::Sigmoid || curve.kind == Curve::Kind::ReluSquared;
}

double matrix_bytes(const Product& p, const Matrix& part) {
  return static_cast<double>(part.tiles) * p.chunks() * part.packing.chunk_bytes;
}

// `matrices` counts how many experts are read.
Work work_of(const Product& p, const std::string& name, double matrices = 1) {
  Work work{name.c_str(), 2.0 * p.rows * p.in.width};
  for (const Matrix& part : std::span(p.parts, p.part_count)) {
    work.bytes += matrices * matrix_bytes(p, part) + (p.gated ? 1.0 : 4.0) * p.rows * part.rows;
    work.operations += 2.0 * p.rows * part.rows * p.in.width;
  }
  return work;
}

// A card at its limit of power gains by each byte that it does not move.
Product with_sharing(Product p) {
  const bool is_plain = p.kind == Product::Kind::Plain, e4m3 = p.in.scales;
  if (is_plain) {
    const int tile_bytes = p.tile_rows * p.in.width * (e4m3 ? 1 : 2);
    p.band = std::max(p.band, kCosts.band_bytes / tile_bytes / 4 * 4);
  }
  if (p.splits > 1 || p.tile_rows < 128 || p.row_tiles() < 2 || (e4m3 && !is_plain)) return p;
  p.cluster = 2, p.shares_inputs = !e4m3;
  return p;
}

void launch_wide(Queue& queue, const Product& product, const Work& work) {
  if (product.int8.codes) return launch_wide_int8(queue, product, work);
  if (!queue.card().hopper) return launch_wide_portable(queue, product, work);
  (product.in.scales ? launch_wide_e4m3 : launch_wide_hopper)(queue, with_sharing(product), work);
}

enum class Inputs : uint8_t { Bf16, E4m3, Int8 };

// The shapes that the card's kernel has. Each one's `resident` counts the whole card.
std::vector<WideShape> wide_shapes(Queue& queue, Product p, Inputs inputs) {
  const auto all = [](std::span<const WideShape> shapes) {
    return std::vector(shapes.begin(), shapes.end());
  };
  const bool portable = inputs == Inputs::Bf16 && !queue.card().hopper;
  std::vector<WideShape> shapes = inputs == Inputs::Int8   ? all(kCosts.int8_shapes)
                                  : inputs == Inputs::E4m3 ? all(kCosts.e4m3_shapes)
                                  : portable               ? all(kCosts.portable_shapes)
                                                           : all(kCosts.hopper_shapes);
  if (p.in_turn > 1 && !p.is_general()) shapes.push_back(kCosts.in_turn_shape);
  for (WideShape& shape : shapes) {
    p.tile_rows = shape.tile_rows, p.weight_tiles = shape.weight_tiles;
    const int sharing = portable ? resident_portable_blocks(queue, p) : 1;
    shape.chunk_cycles *= sharing, shape.job_cycles *= sharing;
    shape.resident = sharing * queue.multiprocessors();
  }
  return shapes;
}

double wide_cycles(const Product& p, const WideShape& shape) {
  const int waves = ceil_div(p.row_tiles() * p.blocks(p.weight_tiles) * p.splits, shape.resident);
  return waves *
         (round_up(ceil_div(p.chunks(), p.splits), 2) * shape.chunk_cycles + shape.job_cycles);
}

// Gives `p` the shape that should finish first. cycles(trial, shape) may change the trial's splits.
template <class Cycles>
void choose_shape(Queue& queue, Product& p, Cycles cycles) {
  double least = INFINITY;
  Product trial = p;
  const Inputs inputs = p.int8.codes ? Inputs::Int8 : p.in.scales ? Inputs::E4m3 : Inputs::Bf16;
  for (const WideShape& shape : wide_shapes(queue, p, inputs)) {
    trial.tile_rows = shape.tile_rows, trial.weight_tiles = shape.weight_tiles;
    if (const double count = cycles(trial, shape); count < least) least = count, p = trial;
  }
}

struct LinearStage {
  std::string name;
  Product product;
  int width;
  // Whether the wide product can finish the op by itself. If not, or if it splits its columns, it
  // leaves sums here for a row kernel.
  bool direct;
  Floats sums;
  int64_t sums_floats;
  Operand rounded;     // if the weights take E4M3 inputs that the operand does not have
  uint8_t* int8_room;  // if the wide product rounds its inputs to int8
  float* factors;

  Product sized(const Queue& queue, int rows) const {
    Product p = product;
    p.rows = rows;
    p.in = sized_for(p.in, rows, is_skinny(queue, rows));
    p.out.operand = sized_for(p.out.operand, rows, is_skinny(queue, rows));
    take_form(queue, rows, {&p.out.floats});
    return p;
  }

  Work work(const Product& p) const { return work_of(p, name); }

  RowMap finishing(const Product& p, const Terms& terms) const {
    return {.in = terms.first,
            .width = width,
            .terms = terms.count,
            .term_stride = terms.stride,
            .curve = p.curve,
            .gated = p.gated,
            .up = p.up,
            .residual = p.residual,
            .out = p.out};
  }

  // If `unfinished` is given, any splits' sums are left as they are, and it then describes them.
  void operator()(Queue& queue, const Frame&, int rows, Terms* unfinished = nullptr) const {
    const bool skinny = is_skinny(queue, rows);
    Product p = sized(queue, rows);
    const Work work = work_of(p, name);
    if (!multiplies_e4m3(queue, rows)) {
      p.in.scales = nullptr;
    } else if (rounded.data) {
      launch_round_to_e4m3(queue, p.in, sized_for(rounded, rows, false), rows);
      p.in = sized_for(rounded, rows, false);
    }
    if (skinny) {
      if (rows > (queue.card().hopper ? 1 : 2) * kSkinnyRows && launch_in_segments(queue, p))
        return;
      p.tile_rows = skinny_tile_rows(rows);
      return launch_skinny(queue, p, work);
    }
    if (int8_room) p.int8 = launch_round_to_int8(queue, p, int8_room);
    choose_shape(queue, p, [&](Product& trial, const WideShape& shape) {
      const bool writes_e4m3 = direct && trial.in.scales && trial.out.operand.scales;
      return writes_e4m3 && shape.weight_tiles != kE4m3GatedTiles ? INFINITY
                                                                  : choose_splits(trial, shape);
    });
    launch_and_finish(queue, p, work, unfinished);
  }

  void launch_and_finish(Queue& queue, Product p, const Work& work, Terms* unfinished) const {
    if (direct && p.splits == 1) return launch_wide(queue, p, work);
    p.split_stride = int64_t{p.rows} * sums.stride;
    const Terms terms{sums, p.splits, p.split_stride};
    RowMap finish = finishing(p, terms);
    // That rounding is far finer than the inputs'.
    finish.in.is_bf16 = p.in.scales && !unfinished && can_read_bf16(queue, finish, p.rows);
    p.gated = false;
    p.out = {.floats = finish.in};
    launch_wide(queue, p, work);
    if (unfinished) {
      *unfinished = terms;
    } else {
      launch_row_map(queue, finish, p.rows, "finish product");
    }
  }

  // A large matrix, or many rows, fill the card without splitting.
  bool launch_unsplit(Queue& queue, Product p) const {
    const Card& card = queue.card();
    const bool many = p.rows > kMaxFactorRows;
    const bool plain = p.splits == 1 && !p.in.squares;
    const bool large = p.splits == 1 || p.blocks(6) >= card.multiprocessors;
    const bool fills = card.hopper ? many || (direct && large) : direct && plain;
    if (!fills) return false;
    if (many && p.in.squares) {
      p.factors = factors;
      launch_norm_factors(queue, p);
    }
    p.in_turn = std::exchange(p.splits, 1);
    choose_shape(queue, p, [&](const Product& trial, const WideShape& shape) {
      const bool fits = (p.in_turn == 1 || takes_turns(shape.tile_rows)) &&
                        (!p.in.squares || many || shape.tile_rows <= kMaxFactorTileRows);
      return fits ? wide_cycles(trial, shape) : INFINITY;
    });
    launch_and_finish(queue, p, work_of(p, name), nullptr);
    return true;
  }

  // The wide product gives the skinny one's bits if it sums the same segments. Their sums take
  // room, so it goes a slab of rows at a time. False if there is too little.
  bool launch_in_segments(Queue& queue, Product p) const {
    p.splits = skinny_segments(queue.card(), p);
    if (launch_unsplit(queue, p)) return true;
    const int64_t room = std::min(sums_floats / p.splits / sums.stride, kMaxSlabRows);
    const int slab = room >= p.rows ? p.rows : static_cast<int>(room) / kSlabRows * kSlabRows;
    if (slab == 0) return false;
    p.split_stride = int64_t{slab} * sums.stride;
    Product raw = p;
    for (Matrix& part : raw.parts) part.bias = nullptr;
    raw.in.squares = nullptr;
    raw.gated = false;
    raw.out = {.floats = sums};
    for (int first = 0; first < p.rows; first += slab) {
      raw.rows = std::min(slab, p.rows - first);
      choose_shape(queue, raw, wide_cycles);
      raw.in.data = p.in.data + int64_t{first} * kChunkColumns;
      launch_wide(queue, raw, work_of(raw, name));
      launch_finish_segments(queue, {p, sums, first, raw.rows});
    }
    return true;
  }

  // Returns the cycles of the best, the row kernel's included.
  double choose_splits(Product& p, const WideShape& shape) const {
    double least = INFINITY;
    int best = 1;
    for (p.splits = 1; p.splits <= p.most_segments(); ++p.splits) {
      const int64_t floats = int64_t{p.splits} * p.rows * sums.stride;
      if (p.splits > 1 && (floats > sums_floats || p.out.floats.is_bf16)) break;
      double cycles = wide_cycles(p, shape);
      if (p.splits > 1 || !direct) {
        cycles +=
            kCosts.finish_cycles + static_cast<double>(floats) / kCosts.finish_floats_per_cycle;
      }
      if (cycles < least) least = cycles, best = p.splits;
    }
    p.splits = best;
    return least;
  }
};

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

Operand Plan::operand_of(const Value& value, const std::optional<NormSpec>& norm, bool e4m3) {
  if (const auto written = scratch_.find_operand(value, norm, e4m3)) return *written;
  const RowMap map{.in = scratch_.floats(value),
                   .width = value.width,
                   .out = {.operand = scratch_.add_operand(value, norm, false, e4m3)}};
  stages.push_back({scratch_.rows_of(value), [=](Queue& queue, const Frame&, int rows) {
                      RowMap sized = map;
                      sized.out.operand = sized_for(map.out.operand, rows, false);
                      launch_row_map(queue, sized, rows, "prepare operand");
                    }});
  return map.out.operand;
}

uint8_t* Plan::int8_room(int width, int rows) {
  return memory_.card.int8 ? scratch_.temporary<uint8_t>(Int8Operand::bytes(width, rows)) : nullptr;
}

void Plan::add(const Linear& op) {
  const bool e4m3 = takes_e4m3_inputs(program_, op);
  Product p{.in = operand_of(op.in, op.norm, e4m3),
            .curve = curve_of(op.activation),
            .gated = op.gated,
            .up = scratch_.floats(op.up),
            .residual = scratch_.floats(op.residual),
            .among_experts = std::ranges::any_of(program_.ops, [](const Op& other) {
              return std::holds_alternative<Experts>(other);
            })};
  int columns = 0;
  for (const Projection& part : std::span(op.parts).first(op.gated ? 1 : op.parts.size())) {
    Matrix& matrix = p.parts[p.part_count++] =
        weights_.matrix(part, op.gated ? &op.parts[1] : nullptr);
    matrix.first_column = columns;
    columns += matrix.rows;
  }
  using Writes = Scratch::Writes;
  p.out = scratch_.target(op.out,
                          op.gated           ? Writes::PlainOperand
                          : p.part_count > 1 ? Writes::Floats
                                             : Writes::AnyOperandWithSquares,
                          e4m3 || !op.gated);
  // A layer norm before the head can leave a few channels 100 times the rest.
  const bool has_outliers = op.out == program_.logits && !op.norm;
  const bool may_round = p.has_integer_codes() && !has_outliers;
  const Operand& next = p.out.operand;
  const bool activates = wide_can_activate(p.curve) && !op.up && !p.out.floats.data &&
                         !next.norm.on && !next.scales && !has_e4m3_weights(program_, op);
  const bool direct = op.gated ? p.curve.kind == Curve::Kind::Sigmoid && !p.out.floats.data
                               : activates || (!op.activation && !op.residual && !next.data);
  const int most_rows = scratch_.most_rows(op.out);
  const Operand rounded = has_e4m3_weights(program_, op) && !p.in.scales
                              ? scratch_.temporary_operand(op.in.width, most_rows, true)
                              : Operand{};
  // With adapters, each part is padded.
  const int stride = round_up(columns + (op.has_adapters() ? 3 * (p.part_count - 1) : 0), 4);
  const int64_t whole = int64_t{most_rows} * stride;
  const int64_t floats = std::max(
      direct ? 0 : whole,
      std::min(kMaxSegments * whole, std::max(kSplitFloats, int64_t{4} * kSlabRows * stride)));
  const LinearStage plain{.name = str("product {} x {}", columns, op.in.width),
                          .product = p,
                          .width = op.out.width,
                          .direct = direct,
                          .sums = {scratch_.temporary<float>(floats), stride},
                          .sums_floats = floats,
                          .rounded = rounded,
                          .int8_room = may_round ? int8_room(op.in.width, most_rows) : nullptr,
                          .factors = scratch_.temporary<float>(most_rows)};
  const Rows kind = scratch_.rows_of(op.out);
  if (!op.has_adapters()) return stages.push_back({kind, plain});

  AdaptedStage<LinearStage> stage{plain, plain, {.splits = rank_splits(p)}, kind};
  stage.bare.product = bare_product(p, {scratch_.temporary<float>(whole), stride});
  stage.bare.direct = true;
  Adapters& adapters = stage.adapters;
  for (size_t i = 0; i < op.parts.size(); ++i) {
    LowRanks& own = adapters.projections[i] = weights_.low_ranks(op.parts[i]);
    own.first_block = std::exchange(adapters.rank_blocks, adapters.rank_blocks + own.rank_blocks);
  }
  adapters.ranks = scratch_.temporary<float>(int64_t{most_rows} * adapters.splits *
                                             adapters.rank_blocks * kRankBlock);
  stages.push_back({kind, std::move(stage)});
}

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
