#include <algorithm>
#include <cmath>
#include <string>

#include "backends/cuda/plan.h"
#include "base/sizes.h"

namespace lanner::cuda {
namespace {

constexpr int64_t kSplitFloats = 8 << 20;
constexpr int kSlabRows = 64;

bool is_skinny(const Queue& queue, int rows) {
  return rows <= kSkinnyRows || queue.deterministic();
}

// `matrices` counts how many experts are read.
Work work_of(const Product& p, const std::string& name, double matrices = 1) {
  Work work{name.c_str(), 2.0 * p.rows * p.in.width};
  for (const Matrix& part : std::span(p.parts, p.part_count)) {
    work.bytes += matrices * part.tiles * p.chunks() * layout_info(part.layout).chunk_bytes() +
                  (p.gated ? 1.0 : 4.0) * p.rows * part.rows;
    work.operations += 2.0 * p.rows * part.rows * p.in.width;
  }
  return work;
}

void launch_wide(Queue& queue, const Product& product, const Work& work) {
  (queue.card().hopper ? launch_wide_hopper : launch_wide_portable)(queue, product, work);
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

  void operator()(Queue& queue, const Frame&, int rows) const {
    const bool skinny = is_skinny(queue, rows);
    Product p = product;
    p.rows = rows;
    p.in = sized_for(p.in, rows, skinny);
    p.out.operand = sized_for(p.out.operand, rows, skinny);
    const Work work = work_of(p, name);
    if (skinny) {
      if (rows > 2 * kSkinnyRows && launch_in_segments(queue, p)) return;
      p.tile_rows = skinny_tile_rows(rows);
      return launch_skinny(queue, p, work);
    }
    choose_tiles(queue.card(), p);
    if (direct && p.splits == 1) return launch_wide(queue, p, work);

    p.split_stride = int64_t{rows} * sums.stride;
    const RowMap finish{.in = sums,
                        .width = width,
                        .terms = p.splits,
                        .term_stride = p.split_stride,
                        .curve = p.curve,
                        .gated = p.gated,
                        .up = p.up,
                        .residual = p.residual,
                        .out = p.out};
    p.gated = false;
    p.out = {.floats = sums};
    launch_wide(queue, p, work);
    launch_row_map(queue, finish, rows, "finish product");
  }

  // The wide product gives the skinny one's bits if it sums the same segments. Their sums take
  // room, so it goes a slab of rows at a time. False if there is too little.
  bool launch_in_segments(Queue& queue, Product p) const {
    p.splits = skinny_segments(queue.card(), p);
    const int64_t room = sums_floats / p.splits / sums.stride;
    const int slab = room >= p.rows ? p.rows : static_cast<int>(room) / kSlabRows * kSlabRows;
    if (slab == 0) return false;
    p.split_stride = int64_t{slab} * sums.stride;
    Product raw = p;
    for (Matrix& part : raw.parts) part.bias = nullptr;
    raw.gated = false;
    raw.out = {.floats = sums};
    for (int first = 0; first < p.rows; first += slab) {
      raw.rows = std::min(slab, p.rows - first);
      raw.tile_rows = wide_shape(queue.card(), raw.rows >= 256 ? 256 : 64).tile_rows;
      raw.in.data = p.in.data + int64_t{first} * kChunkColumns;
      launch_wide(queue, raw, work_of(raw, name));
      launch_finish_segments(queue, {p, sums, first, raw.rows});
    }
    return true;
  }

  // Picks the tile and the splits that should finish first, by a rough count of cycles.
  void choose_tiles(const Card& card, Product& p) const {
    double least = INFINITY;
    Product trial = p;
    for (const int tile_rows : {64, 128, 256}) {
      const WideShape shape = wide_shape(card, tile_rows);
      if (shape.tile_rows != tile_rows) continue;

      trial.tile_rows = tile_rows;
      const int jobs = trial.row_tiles() * trial.blocks(shape.weight_tiles);
      const double for_chunk = tile_rows == 64 ? 750 : tile_rows == 128 ? 1150 : 1100;
      const double for_job = tile_rows == 64 ? 2500 : 5000;
      for (int splits = 1; splits <= p.most_segments(); ++splits) {
        const int64_t floats = int64_t{splits} * p.rows * sums.stride;
        if (splits > 1 && floats > sums_floats) break;
        const int waves = ceil_div(jobs * splits, shape.resident);
        double cycles = waves * (round_up(ceil_div(p.chunks(), splits), 2) * for_chunk + for_job);
        if (splits > 1 || !direct) cycles += 5000 + static_cast<double>(floats) / 400;
        if (cycles < least) least = cycles, p.tile_rows = tile_rows, p.splits = splits;
      }
    }
  }
};

struct ExpertsStage {
  std::string in_name, out_name;
  Product in, out;
  ExpertOrder order;
  Operand gathered;
  RowMap combine;

  void operator()(Queue& queue, const Frame&, int rows) const {
    const Routing& routing = in.routing;
    const int assignments = rows * routing.chosen, average = assignments / routing.experts;
    const bool skinny_rows = is_skinny(queue, rows);
    const bool wide = !skinny_rows && average > 12 && in.curve.kind == Curve::Kind::Sigmoid;
    // Sorting pays only once rows are likely to share experts.
    const bool sorted = rows > 1 && 2 * assignments > routing.experts;
    const int slots = sorted ? assignments + 8 * routing.experts : assignments;

    Product first = in, second = out;
    first.rows = second.rows = assignments;
    first.tile_rows = second.tile_rows =
        wide ? wide_shape(queue.card(), average > 64 ? 128 : 64).tile_rows
             : skinny_tile_rows(sorted ? std::min(rows, average + 3) : 1);
    first.in = sized_for(in.in, rows, skinny_rows);
    first.out.operand = second.in = sized_for(out.in, slots, false);
    if (sorted) {
      first.order = second.order = order;
      const ExpertSort sort{routing,         rows,
                            first.tile_rows, order,
                            first.in,        wide ? sized_for(gathered, slots, false) : Operand{}};
      launch_expert_sort(queue, sort);
      if (wide) first.in = sort.gathered;
    }
    const double idle = std::pow(1 - static_cast<double>(routing.chosen) / routing.experts, rows);
    const double read = routing.experts * (1 - idle);  // if the choices were random
    const auto launch = wide ? launch_wide : launch_skinny;
    launch(queue, first, work_of(first, in_name, read));
    launch(queue, second, work_of(second, out_name, read));
    RowMap map = combine;
    map.out.operand = sized_for(map.out.operand, rows, false);
    launch_row_map(queue, map, rows, "combine experts");
  }
};

}  // namespace

Operand Plan::operand_of(const Value& value, const std::optional<NormSpec>& norm) {
  if (const auto written = scratch_.find_operand(value, norm)) return *written;
  const RowMap map{.in = scratch_.floats(value),
                   .width = value.width,
                   .out = {.operand = scratch_.add_operand(value, norm, false)}};
  stages.push_back({scratch_.rows_of(value), [=](Queue& queue, const Frame&, int rows) {
                      RowMap sized = map;
                      sized.out.operand = sized_for(map.out.operand, rows, false);
                      launch_row_map(queue, sized, rows, "prepare operand");
                    }});
  return map.out.operand;
}

void Plan::add(const Linear& op) {
  Product p{.in = operand_of(op.in, op.norm),
            .curve = curve_of(op.activation),
            .gated = op.gated,
            .up = scratch_.floats(op.up),
            .residual = scratch_.floats(op.residual)};
  int columns = 0;
  for (const Projection& part : std::span(op.parts).first(op.gated ? 1 : op.parts.size())) {
    Matrix& matrix = p.parts[p.part_count++] =
        weights_.matrix(part, op.gated ? &op.parts[1] : nullptr);
    matrix.first_column = columns;
    columns += matrix.rows;
  }
  using Writes = Scratch::Writes;
  p.out = scratch_.target(op.out, op.gated           ? Writes::PlainOperand
                                  : p.part_count > 1 ? Writes::Floats
                                                     : Writes::AnyOperandWithSquares);
  const bool direct = op.gated ? p.curve.kind == Curve::Kind::Sigmoid && !p.out.floats.data
                               : !op.activation && !op.residual && !p.out.operand.data;
  const int stride = round_up(columns, 4);
  const int64_t whole = int64_t{scratch_.most_rows(op.out)} * stride;
  const int64_t floats = std::max(
      direct ? 0 : whole,
      std::min(kMaxSegments * whole, std::max(kSplitFloats, int64_t{4} * kSlabRows * stride)));
  stages.push_back(
      {scratch_.rows_of(op.out), LinearStage{.name = str("product {} x {}", columns, op.in.width),
                                             .product = p,
                                             .width = op.out.width,
                                             .direct = direct,
                                             .sums = {scratch_.temporary<float>(floats), stride},
                                             .sums_floats = floats}});
}

void Plan::add(const Route& op) { routes_.push_back(&op); }

void Plan::add(const Experts& op) {
  const Route& route = **std::ranges::find(routes_, op.routes, &Route::out);
  if (op.experts > kMaxExperts || route.count > kMaxChosenExperts) {
    fail("the CUDA backend chooses at most {} of {} experts, not {} of {}", kMaxChosenExperts,
         kMaxExperts, route.count, op.experts);
  }
  const Routing routing{scratch_.floats(route.logits), op.experts, route.count, route.renormalize,
                        weights_.vector(route.expert_scales)};
  const int assignments = scratch_.most_rows(op.out) * route.count;
  const int slots = assignments + 8 * op.experts, stride = round_up(op.out.width, 4);
  const Matrix gate = weights_.matrix(op.gate, &op.up, op.experts);
  const Floats results{scratch_.temporary<float>(int64_t{assignments} * stride), stride};
  stages.push_back(
      {scratch_.rows_of(op.out),
       ExpertsStage{
           .in_name = str("experts {} x {}", gate.rows, op.in.width),
           .out_name = str("experts {} x {}", op.out.width, gate.rows / 2),
           .in = {.kind = Product::Kind::ExpertsIn,
                  .parts = {gate},
                  .part_count = 1,
                  .in = operand_of(op.in, op.norm),
                  .curve = curve_of(op.activation),
                  .gated = true,
                  .routing = routing},
           .out = {.kind = Product::Kind::ExpertsOut,
                   .parts = {weights_.matrix(op.down, nullptr, op.experts)},
                   .part_count = 1,
                   .in = scratch_.temporary_operand(gate.rows / 2, slots),
                   .out = {.floats = results},
                   .routing = routing},
           .order = {scratch_.temporary<int>(1), scratch_.temporary<ExpertTile>(assignments),
                     scratch_.temporary<int>(slots), scratch_.temporary<int>(assignments)},
           .gathered = scratch_.temporary_operand(op.in.width, slots),
           .combine = {.in = {results.data, route.count * stride},
                       .width = op.out.width,
                       .terms = route.count,
                       .term_stride = stride,
                       .routing = routing,
                       .residual = scratch_.floats(op.residual),
                       .out = scratch_.target(op.out, Scratch::Writes::AnyOperand)}}});
}

}  // namespace lanner::cuda
