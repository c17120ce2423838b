#include "backends/cuda/plan/products.h"

#include <algorithm>

#include "backends/cuda/plan/plan.h"

namespace lanner::cuda {
namespace {

double matrix_bytes(const Product& p, const Matrix& part) {
  return static_cast<double>(part.tiles) * p.chunks() * part.packing.chunk_bytes;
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

}  // namespace

bool is_skinny(const Queue& queue, int rows) {
  return rows <= kSkinnyRows || queue.deterministic();
}

bool wide_can_activate(const Curve& curve) {
  return curve.kind == Curve::Kind::Sigmoid || curve.kind == Curve::Kind::ReluSquared;
}

Work work_of(const Product& p, const std::string& name, double matrices) {
  Work work{name.c_str(), 2.0 * p.rows * p.in.width};
  for (const Matrix& part : std::span(p.parts, p.part_count)) {
    work.bytes += matrices * matrix_bytes(p, part) + (p.gated ? 1.0 : 4.0) * p.rows * part.rows;
    work.operations += 2.0 * p.rows * part.rows * p.in.width;
  }
  return work;
}

void launch_wide(Queue& queue, const Product& product, const Work& work) {
  if (product.int8.codes) return launch_wide_int8(queue, product, work);
  if (!queue.card().hopper) return launch_wide_portable(queue, product, work);
  (product.in.scales ? launch_wide_e4m3 : launch_wide_hopper)(queue, with_sharing(product), work);
}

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

}  // namespace lanner::cuda
