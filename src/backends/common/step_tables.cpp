#include "backends/common/step_tables.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace lanner {

void check_step(const Step& step, const Limits& limits) {
  if (std::ssize(step.tokens) > limits.rows ||
      std::cmp_greater(result_count(step), limits.outputs)) {
    fail("a step has {} rows and {} outputs, but there is room for {} and {}", step.tokens.size(),
         result_count(step), limits.rows, limits.outputs);
  }
}

bool picks_all_rows(const Step& step) {
  int row = 0;
  return step.outputs.size() == step.tokens.size() &&
         std::ranges::all_of(step.outputs, [&](const auto& output) { return output.row == row++; });
}

int length_bucket(const Step& step, int least) {
  int longest = least;
  for (const StepSequence& sequence : step.sequences) {
    longest = std::max(longest, sequence.position + sequence.rows + step.furthest_move(sequence));
  }
  return static_cast<int>(std::bit_ceil<unsigned>(longest));
}

bool checks_drafts(const Step& step) {
  return std::ranges::any_of(step.sequences, [](const auto& one) { return one.guesses > 0; });
}

int guesses_after(const Step& step, size_t output) {
  const StepSequence& sequence = step.sequences[step.outputs[output].sequence];
  const int later_rows = sequence.first_row + sequence.rows - 1 - step.outputs[output].row;
  return later_rows == sequence.guesses ? sequence.guesses : 0;
}

int guess_word(const Step& step, size_t output) {
  if (step.rounds == 0) return 0;
  size_t first = output;
  while (first > 0 && step.outputs[first - 1].sequence == step.outputs[output].sequence) --first;
  return slot_word(guessed_token(static_cast<int>(output - first)));
}

int spliced_width(const Program& program) {
  int width = 0;
  for (const Op& op : program.ops) {
    const auto* splice = std::get_if<Splice>(&op);
    if (splice) width = std::max(width, splice->first + splice->in.width);
  }
  return width;
}

bool has_spans(const Step& step) {
  return std::ranges::any_of(step.details, [](const RowDetails& row) { return row.span_end != 0; });
}

int rows_before_span(const Step& step, int row, int most) {
  for (int i = 1; i < most && !step.details.empty(); ++i) {
    if (step.details[row + i].span_end > step.details[row].span_end) return i;
  }
  return most;
}

std::vector<PrefillTile> prefill_tiles(const Step& step, int most_untiled_rows, int tile_rows) {
  std::vector<PrefillTile> tiles;
  for (const StepSequence& sequence : step.sequences) {
    if (sequence.rows <= most_untiled_rows) continue;
    for (int i = 0; i < sequence.rows; i += tiles.back().rows) {
      const int row = sequence.first_row + i, most = std::min(tile_rows, sequence.rows - i);
      tiles.push_back({row, rows_before_span(step, row, most), sequence.position + i});
    }
  }
  std::ranges::sort(tiles, std::greater(), &PrefillTile::position);
  return tiles;
}

size_t page_entries(const Step& step) {
  return step.pages.empty() ? 0 : step.pages.size() * step.pages[0].size();
}

int64_t most_page_entries(const Limits& limits, int page_tokens, size_t groups) {
  return static_cast<int64_t>(groups) * limits.sequences *
         (ceil_div(limits.context, page_tokens) + 1);
}

}  // namespace lanner
