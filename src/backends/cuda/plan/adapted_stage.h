#pragma once

#include <span>
#include <utility>

#include "backends/cuda/kernels/products/adapters.h"
#include "backends/cuda/kernels/rows/rows.h"
#include "backends/cuda/step_data.h"

// The launches of a Linear that has adapters.

namespace lanner::cuda {

// Only the sums of a product, as Terms wants them.
inline Product bare_product(Product p, Floats totals) {
  int column = 0;
  for (Matrix& part : std::span(p.parts, p.part_count)) {
    part.bias = nullptr;
    part.first_column = std::exchange(column, column + round_up(part.rows, 4));
  }
  p.in.squares = nullptr;
  p.curve = {}, p.gated = false, p.up = p.residual = {};
  p.out = {.floats = totals};
  return p;
}

// `plain` is the stage of the product with no adapters, and `bare` that of its bare_product.
template <class LinearStage>
struct AdaptedStage {
  LinearStage plain, bare;
  Adapters adapters;
  Rows kind;
  // The kernel that finishes an adapted product can apply a norm's factor whatever the rows. So
  // between two such products the operand keeps its squares, which saves a row kernel.
  float *squares_in = nullptr, *squares_out = nullptr;

  void operator()(Queue& queue, const Frame& frame, int rows) const {
    Adapters own = adapters;
    own.tiles = frame.rows(kind).adapter_tiles;
    own.tile_count = frame.rows(kind).adapter_tile_count;
    if (own.tile_count == 0) return plain(queue, frame, rows);
    Product p = plain.sized(queue, rows);
    if (squares_in) p.in.squares = squares_in;
    if (squares_out) p.out.operand.squares = squares_out;
    if (rows == 1 && !queue.deterministic()) {
      p.tile_rows = skinny_tile_rows(rows);
      return launch_adapted_skinny(queue, p, own, plain.work(p));
    }

    p.factors = plain.factors;
    const double ranks = 1.0 * own.rank_blocks * kRankBlock;
    const auto launch_down = [&](bool follows_product) {
      launch_down_to_ranks(queue, p, own, follows_product,
                           {"adapters down", 2 * ranks * own.tile_count * p.in.width});
    };
    const bool goes_beside = queue.card().hopper && !queue.deterministic() && rows > kSkinnyRows;
    if (!goes_beside) launch_down(false);
    const Floats totals = bare.product.out.floats;
    Terms terms{totals};
    bare(queue, frame, rows, &terms);
    if (goes_beside) launch_down(true);
    const Work work{"adapters up", 4.0 * (terms.count + 1) * rows * totals.stride};
    const Operand& next = p.out.operand;
    // An operand that is normalized, or in E4M3, needs a kernel that sees more of a row.
    if (!(next.norm.on && !next.squares) && !(next.scales && multiplies_e4m3(queue, rows))) {
      return launch_finish_adapted(queue, p, own, terms, work);
    }
    const RowMap finish = plain.finishing(p, {totals});
    p.curve = {}, p.up = p.residual = {};
    p.out = {.floats = totals};
    launch_finish_adapted(queue, p, own, terms, work);
    launch_row_map(queue, finish, rows, "finish product");
  }
};

}  // namespace lanner::cuda
