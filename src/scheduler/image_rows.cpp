// How the Scheduler puts the rows of images in a Step.

#include <algorithm>

#include "scheduler/scheduler.h"

namespace lanner {
namespace {

void append_details(const Sequence& sequence, int position, Step& step) {
  const std::span<const PromptSpan> ahead = spans_from(sequence.spec.spans, position);
  const int turn = position + rope_shift_at(sequence.spec.spans, position);
  RowDetails& details = step.details.emplace_back(RowDetails{{turn, turn, turn}});
  if (ahead.empty() || position < ahead[0].first) return;

  const PromptSpan& span = ahead[0];
  const int index = position - span.first, start = turn - index;
  if (span.columns > 0) {
    details.rope = {start, start + index / span.columns, start + index % span.columns};
  }
  if (span.is_whole) details.span_end = span.end();
  if (span.token) step.tokens[step.details.size() - 1] = *span.token;
  details.floats = std::ssize(step.spliced);
  const auto own = span.floats->begin() + int64_t{span.first_row + index} * span.row_floats;
  step.spliced.insert(step.spliced.end(), own, own + span.row_floats);
}

}  // namespace

void Scheduler::place_images(Flight& flight) {
  Step& step = flight.step;
  step.details.clear();
  step.spliced.clear();
  bool has_images = false;
  for (size_t i = 0; i < step.sequences.size(); ++i) {
    StepSequence& part = step.sequences[i];
    const std::vector<PromptSpan>& spans = flight.sequences[i]->spec.spans;
    part.rope_shift += rope_shift_at(spans, part.position);
    const std::span<const PromptSpan> ahead = spans_from(spans, part.position);
    has_images |= !ahead.empty() && ahead[0].first < part.position + part.rows;
  }
  for (size_t i = 0; has_images && i < step.sequences.size(); ++i) {
    const StepSequence& part = step.sequences[i];
    for (int row = 0; row < part.rows; ++row) {
      append_details(*flight.sequences[i], part.position + row, step);
    }
  }
}

}  // namespace lanner
