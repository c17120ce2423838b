#pragma once

#include <span>

#include "program/backend.h"

namespace lanner {

// Where Keep puts a row, and where the row before it was put.
struct RowPlaces {
  static constexpr int32_t kNowhere = -1;
  int32_t own = kNowhere, before = kNowhere;
};

// The places of the rows that Keep stores. Each slot has a ring for its newest positions. The last
// position of a page has a place that goes with the page, so a prefix that is reused has it too.
class KeptLayout {
 public:
  KeptLayout(const Program& program, const Limits& limits, int page_tokens);

  int width() const { return width_; }  // 0 if the program keeps nothing
  int64_t row_bytes() const { return int64_t{sizeof(float)} * width_; }
  // `pages` has the number of pages in each cache group.
  int64_t places(std::span<const int> pages) const;
  int64_t ring_bytes() const { return ring_places_ * row_bytes(); }
  void add_to(Footprint& footprint) const;

  RowPlaces places_of(const Step& step, const StepSequence& sequence, int position) const;
  // The place that goes with a page of this group, if any does.
  int32_t place_of_page(int group, int32_t page) const {
    return width_ > 0 && group == group_ ? ring_places_ + page : RowPlaces::kNowhere;
  }

 private:
  bool ends_page(int position) const { return group_ >= 0 && (position + 1) % page_tokens_ == 0; }
  int32_t place(const Step& step, const StepSequence& sequence, int position) const;

  int width_, ring_places_, page_tokens_;
  int group_ = -1;  // whose pages have places
};

}  // namespace lanner
