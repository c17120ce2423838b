#include "backends/cuda/kernels/rows/moves.h"
#include "backends/cuda/plan/plan.h"

namespace lanner::cuda {
namespace {

Stage move_stage(const RowMove& planned, Rows kind, Recall::From place) {
  static_assert(sizeof(RowPlaces) == 2 * sizeof(int) && offsetof(RowPlaces, own) == 0);
  return {kind, [=](Queue& queue, const Frame& frame, int rows) {
            RowMove move = planned;
            move.rows = frame.rows(kind).info;
            if (place != Recall::From::Nowhere) {
              move.places =
                  reinterpret_cast<const int*>(frame.places) + (place == Recall::From::Before);
            }
            launch_row_move(queue, move, rows);
          }};
}

}  // namespace

void Plan::add(const Keep& op) {
  const RowMove move{.in = scratch_.floats(op.in), .kept = memory_.kept, .width = op.in.width};
  stages.push_back(move_stage(move, scratch_.rows_of(op.in), Recall::From::Here));
}

void Plan::add(const Recall& op) {
  const RowMove move{.in = scratch_.floats(op.in),
                     .out = scratch_.floats(op.out),
                     .kept = memory_.kept,
                     .width = op.out.width};
  stages.push_back(move_stage(move, Rows::All, op.from));
}

void Plan::add(const PickColumns& op) {
  const ColumnPick pick{.in = scratch_.floats(op.in),
                        .out = scratch_.floats(op.out),
                        .columns = weights_.vector(op.columns),
                        .width = op.out.width};
  stages.push_back({scratch_.rows_of(op.out), [=](Queue& queue, const Frame&, int rows) {
                      launch_column_pick(queue, pick, rows);
                    }});
}

}  // namespace lanner::cuda
