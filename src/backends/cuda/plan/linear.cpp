#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "backends/cuda/plan/adapted_stage.h"
#include "backends/cuda/plan/plan.h"
#include "backends/cuda/plan/products.h"
#include "base/sizes.h"

namespace lanner::cuda {
namespace {

constexpr int64_t kSplitFloats = 8 << 20;
constexpr int kSlabRows = 64;
constexpr int64_t kMaxSlabRows = 32768;  // a grid has at most 65,535 rows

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

}  // namespace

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
  if (scratch_.joins_adapters(op.in) && !p.in.scales) stage.squares_in = p.in.squares;
  if (scratch_.joins_adapters(op.out) && !next.scales) stage.squares_out = next.squares;
  Adapters& adapters = stage.adapters;
  for (size_t i = 0; i < op.parts.size(); ++i) {
    LowRanks& own = adapters.projections[i] = weights_.low_ranks(op.parts[i]);
    own.first_block = std::exchange(adapters.rank_blocks, adapters.rank_blocks + own.rank_blocks);
  }
  adapters.ranks = scratch_.temporary<float>(int64_t{most_rows} * adapters.splits *
                                             adapters.rank_blocks * kRankBlock);
  stages.push_back({kind, std::move(stage)});
}

}  // namespace lanner::cuda
