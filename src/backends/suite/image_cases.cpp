// What images need of the ops: spliced and joined rows, rope on three axes, and spans.

#include <cmath>

#include "backends/suite/cases.h"

namespace lanner::suite {
namespace {

void place_on_grid(Place place, RowDetails& row) {
  if (place.position % 3 == 2) return;
  row.rope = {7, 7 + place.position / 5, 7 + place.position % 5};
  row.floats = 0;
}

RopeSpec rope_with_axes(Sketch& b, int pairs) {
  std::vector<float> table(2 * static_cast<size_t>(pairs));
  for (int i = 0; i < pairs; ++i) {
    table[i] = std::pow(100.0F, -static_cast<float>(i) / static_cast<float>(pairs));
    table[pairs + i] = static_cast<float>(i % 3);
  }
  return {.frequencies = b.floats(table, 2), .has_axes = true};
}

Scenario spliced_rows() {
  Sketch b;
  const Value x = b.input("x", 700);
  b.output("replaced", b.splice(x));
  b.output("added", b.splice(x.columns(3, 45), 701, true));
  b.output("picked", b.splice(b.pick_rows(x), 13, true));
  b.output("turned", b.rope(x.columns(0, 144), 72, rope_with_axes(b, 36)));
  b.output("by time", b.rope(b.pick_rows(x), 100, b.rope_spec(20)));
  return {
      .program = std::move(b).finish(), .schedule = row_counts(), .edit_details = place_on_grid};
}

Scenario joined_rows() {
  Sketch b;
  const Value x = b.input("x", 36);
  b.output("four", b.join_rows(x, 4));
  b.output("nine, normalized", b.rms_norm(b.join_rows(b.add(x, x), 9)));
  return {.program = std::move(b).finish(),
          .schedule = {{{0, 9}}, {{1, 300, 292}, {2, 12, 3}}},
          .picks_first_rows = true};
}

Scenario clamped_rows() {
  constexpr Activation kClamp{.kind = Activation::Kind::Clamp, .limit = 1.25F, .alpha = 0.125F};
  Sketch b;
  const Value x = b.input("x", 70);
  b.output("between products",
           b.project(b.activate(b.project(x, Format::BF16, 50), kClamp), Format::BF16, 30));
  b.output("alone", b.activate(x, kClamp));
  return {std::move(b).finish(), row_counts(), Arithmetic::FloatProduct, 2};
}

Scenario attention(int window, int head_size) {
  constexpr int kHeads = 2;
  Sketch b;
  const Value x = b.input("qkv", (kHeads + 2) * head_size);
  const RopeSpec rope = rope_with_axes(b, head_size / 2);
  const Value queries = x.columns(2 * head_size, kHeads * head_size);
  const CacheId cache = b.write_cache(b.rope(x.columns(0, head_size), head_size, rope),
                                      x.columns(head_size, head_size), 1, window);
  const auto attend = [&](std::string name, Value rows, bool sees_spans) {
    b.output(std::move(name), b.attend({.queries = b.rope(rows, head_size, rope),
                                        .cache = cache,
                                        .scale = 1.5F / std::sqrt(static_cast<float>(head_size)),
                                        .sees_spans = sees_spans}));
  };
  attend("spans", queries, true);
  attend("picked", b.pick_rows(queries), true);
  attend("causal", queries, false);
  return {.program = std::move(b).finish(), .arithmetic = Arithmetic::Attention};
}

// Spans that follow each other, that pass a tile and a window, and that lie within a short run.
Scenario attention_in_spans(int window, int head_size) {
  Scenario scenario = attention(window, head_size);
  scenario.schedule = {{{0, 14, 14}},         {{1, 340, 30}, {2, 15, 3}},
                       {{0, 330, 5}, {1, 1}}, {{2, 1}, {3, 14}},
                       {{3, 12, 12}},         decodes(0, 3)};
  scenario.edit_details = [](Place place, RowDetails& row) {
    place_on_grid(place, row);
    for (const auto& [first, end] : {std::pair{2, 6}, {6, 11}, {17, 25}, {37, 335}}) {
      if (place.position >= first && place.position < end) row.span_end = end;
    }
  };
  return scenario;
}

Scenario attention_after_an_image() {
  Scenario scenario = attention(0, 64);
  scenario.schedule = {{{0, 40}, {1, 40, 2}}, decodes(0, 2), decodes(0, 2), {{1, 5, 5}}};
  scenario.rope_shift = 9;
  return scenario;
}

}  // namespace

void add_image_cases(Cases& cases) {
  cases.push_back({"image_spliced_rows", kInvariance, spliced_rows});
  cases.push_back({"image_joined_rows", 0, joined_rows});
  cases.push_back({"image_clamped_rows", 0, clamped_rows});
  cases.push_back({"image_rope_shift", kInvariance, attention_after_an_image});
  cases.push_back({"image_spans", 0, [] { return attention_in_spans(0, 72); }});
  cases.push_back({"image_spans_in_window", 0, [] { return attention_in_spans(20, 64); }});
}

}  // namespace lanner::suite
