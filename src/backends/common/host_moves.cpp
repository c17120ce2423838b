#include "backends/common/host_moves.h"

#include <algorithm>

namespace lanner {

void HostKeptRows::allocate(std::span<const int> pages) {
  if (layout_.width() > 0) memory_.emplace(layout_.places(pages) * layout_.row_bytes());
}

float* HostKeptRows::at(int32_t place) const {
  if (place == RowPlaces::kNowhere) return nullptr;
  return reinterpret_cast<float*>(memory_->data() + place * layout_.row_bytes());
}

void HostKeptRows::keep(const Step& step, const RowInfo& row, const float* in) const {
  float* kept = at(layout_.places_of(step, step.sequences[row.sequence], row.position).own);
  if (kept) std::copy_n(in, layout_.width(), kept);
}

void HostKeptRows::recall(const Recall& op, const Step& step, const RowInfo& row,
                          const float* before, float* out) const {
  const StepSequence& sequence = step.sequences[row.sequence];
  const float* source = nullptr;
  if (op.in && row.position > sequence.position) {
    source = before;
  } else if (op.from != Recall::From::Nowhere) {
    const RowPlaces places = layout_.places_of(step, sequence, row.position);
    source = at(op.from == Recall::From::Before ? places.before : places.own);
  }
  source ? std::copy_n(source, op.out.width, out) : std::fill_n(out, op.out.width, 0.0F);
}

void pick_columns(const float* in, std::span<const float> columns, float* out) {
  for (const float column : columns) *out++ = column < 0 ? kAbsentColumn : in[int(column)];
}

}  // namespace lanner
