#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/token.h"
#include "cache/cache_scope.h"

namespace lanner {

// Consecutive rows of a prompt that an image fills.
struct PromptSpan {
  int first = 0, rows = 0;
  // Unless 0, rope takes the rows as a grid this wide, and the text after it goes on from the
  // grid's longer side. So rope's positions fall behind the cache's for good.
  int columns = 0;
  int rope_shift = 0;          // of the text before it
  bool is_whole = false;       // its rows see each other, so no step may end among them
  std::optional<Token> token;  // what a step has for each row, if not the prompt's token
  CacheScope scope{};          // for the pages from its first on; it covers all earlier spans

  int image = 0, first_row = 0;  // which of the request's images, and which of that one's rows
  int row_floats = 0;
  // All the rows of that image. The sequence stops before the span until its owner sets them, and
  // needs them until it has passed the span.
  std::shared_ptr<const std::vector<float>> floats;

  int end() const { return first + rows; }
  int shift_after() const {
    return columns == 0 ? rope_shift : rope_shift + std::max(columns, rows / columns) - rows;
  }
};

// The spans that end after `position`.
inline std::span<const PromptSpan> spans_from(std::span<const PromptSpan> spans, int position) {
  return {std::ranges::upper_bound(spans, position, {}, &PromptSpan::end), spans.end()};
}

// For a row of text.
inline int rope_shift_at(std::span<const PromptSpan> spans, int position) {
  const size_t passed = spans.size() - spans_from(spans, position).size();
  return passed == 0 ? 0 : spans[passed - 1].shift_after();
}

}  // namespace lanner
