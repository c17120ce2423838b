// The ops that draft heads add. Whole heads run on each backend in tests/models/drafters.

#include "backends/suite/cases.h"

namespace lanner::suite {
namespace {

// Chunks on both sides of a page's edge and of the ring's length, then decodes.
Schedule around_edges() {
  Schedule schedule = {{{0, 64}, {1, 1}, {2, 100}}, {{0, 31}, {1, 63}, {2, 28}, {3, 15}}};
  for (int step = 0; step < 3; ++step) schedule.push_back(decodes(0, 4));
  schedule.push_back({{0, 33}, {1, 8}, {3, 2}});
  schedule.push_back(decodes(0, 4));
  return schedule;
}

Scenario recall_case(bool has_pages) {
  Sketch b;
  const Value x = b.input("x", 700), kept = x.columns(3, 601);
  if (has_pages) b.write_cache(x.columns(0, 16), x.columns(16, 16), 1);
  b.output("before", b.recall(kept, Recall::From::Before, kept.width));
  b.keep(kept);
  return {.program = std::move(b).finish(), .schedule = around_edges()};
}

}  // namespace

void add_head_cases(Cases& cases) {
  cases.push_back({"recall_from_slots", kInvariance, [] { return recall_case(false); }});
  cases.push_back({"recall_from_pages", kInvariance, [] { return recall_case(true); }});
  cases.push_back(simple_case("recall_within_a_step", 0, Arithmetic::Float32, 1, [](Sketch& b) {
    b.output("shifted", b.recall(b.input("x", 530).columns(5, 521), Recall::From::Nowhere, 521));
  }));
  cases.push_back({"recall_what_a_picked_row_kept", 0, [] {
                     Sketch b;
                     b.keep(b.pick_rows(b.input("x", 77)));
                     b.output("here", b.pick_rows(b.recall(std::nullopt, Recall::From::Here, 77)));
                     return Scenario{.program = std::move(b).finish(), .schedule = around_edges()};
                   }});
  cases.push_back(simple_case("pick_columns", kInvariance, Arithmetic::Float32, 1, [](Sketch& b) {
    std::vector<int> columns(1100);
    for (int& column : columns) column = b.random.below(90);
    const Value x = b.input("x", 100).columns(7, 90);
    b.output("all", b.pick_columns(x, "columns", columns));
    columns[0] = columns[1099] = -1;
    b.output("absent", b.activate(b.pick_columns(b.pick_rows(x), "some", columns), kSigmoid));
  }));
}

}  // namespace lanner::suite
