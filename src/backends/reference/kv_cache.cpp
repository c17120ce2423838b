#include "backends/reference/kv_cache.h"

#include <algorithm>

#include "base/error.h"

namespace lanner::reference {

void KvCache::write(const Step& step, int sequence, int position, std::span<const float> keys,
                    std::span<const float> values) {
  const size_t page = page_of(step, sequence, position);
  if (page >= pages_.size()) pages_.resize(page + 1);
  pages_[page].resize(kPageTokens * token_floats(shape_));
  const auto token = pages_[page].begin() + position % kPageTokens * token_floats(shape_);
  std::ranges::copy(values, std::ranges::copy(keys, token).out);
}

std::span<const float> KvCache::read(const Step& step, int sequence, int position) const {
  const size_t page = page_of(step, sequence, position);
  if (page >= pages_.size() || pages_[page].empty()) {
    fail("position {} is read from page {}, which was never written", position, page);
  }
  const int64_t floats = token_floats(shape_);
  return std::span(pages_[page]).subspan(position % kPageTokens * floats, floats);
}

size_t KvCache::page_of(const Step& step, int sequence, int position) const {
  const int32_t page =
      step.pages[shape_.group].at(step.sequences[sequence].first_page + position / kPageTokens);
  if (page < 0 || page >= page_count_) fail("position {} has no page in the cache", position);
  return page;
}

}  // namespace lanner::reference
