#include "backends/common/kept_rows.h"

#include <algorithm>

namespace lanner {

KeptLayout::KeptLayout(const Program& program, const Limits& limits, int page_tokens)
    : width_(program.kept_width),
      ring_places_(limits.sequences * kKeptPositions),
      page_tokens_(page_tokens) {
  if (program.groups.empty()) return;
  // A window of 0 keeps every token, and so comes first.
  const auto longest_kept = std::ranges::min_element(program.groups, {}, &CacheGroup::window);
  group_ = static_cast<int>(longest_kept - program.groups.begin());
}

int64_t KeptLayout::places(std::span<const int> pages) const {
  return width_ == 0 ? 0 : int64_t{ring_places_} + (group_ < 0 ? 0 : pages[group_]);
}

void KeptLayout::add_to(Footprint& footprint) const {
  footprint.executor_bytes += ring_bytes();
  if (group_ >= 0) footprint.page_bytes[group_] += row_bytes();
}

int32_t KeptLayout::place(const Step& step, const StepSequence& sequence, int position) const {
  if (!ends_page(position)) return sequence.slot * kKeptPositions + position % kKeptPositions;
  const int32_t page = step.pages[group_][sequence.first_page + position / page_tokens_];
  return page == kNoPage ? RowPlaces::kNowhere : ring_places_ + page;
}

RowPlaces KeptLayout::places_of(const Step& step, const StepSequence& sequence,
                                int position) const {
  RowPlaces places;
  const bool is_new = position + kKeptPositions >= sequence.position + sequence.rows;
  if (is_new || ends_page(position)) places.own = place(step, sequence, position);
  if (position > 0) places.before = place(step, sequence, position - 1);
  return places;
}

}  // namespace lanner
