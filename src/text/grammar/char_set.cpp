#include "text/grammar/char_set.h"

#include <utf8proc.h>

#include <algorithm>
#include <map>

namespace lanner {
namespace {

constexpr uint32_t kLastCode = 0x10ffff;

std::map<std::string_view, std::vector<CharSet::Range>> scan_categories() {
  std::map<std::string_view, std::vector<CharSet::Range>> categories;
  for (int32_t low = 0, end = 0; low <= int32_t{kLastCode}; low = end) {
    const auto category = utf8proc_category(low);
    while (end <= int32_t{kLastCode} && utf8proc_category(end) == category) ++end;
    categories[utf8proc_category_string(low)].emplace_back(low, end - 1);
  }
  return categories;
}

}  // namespace

CharSet::CharSet(std::vector<Range> ranges) {
  std::ranges::sort(ranges);
  const auto add = [&](uint32_t low, uint32_t high) {
    if (low > high) return;
    if (ranges_.empty() || ranges_.back().high + 1 < low) return ranges_.push_back({low, high});
    ranges_.back().high = std::max(ranges_.back().high, high);
  };
  for (const auto [low, high] : ranges) add(low, std::min(high, 0xd7ffU));
  for (const auto [low, high] : ranges) add(std::max(low, 0xe000U), std::min(high, kLastCode));
}

CharSet CharSet::of(std::u32string_view characters) {
  std::vector<Range> ranges;
  for (const char32_t code : characters) ranges.push_back({code, code});
  return CharSet(std::move(ranges));
}

std::optional<CharSet> CharSet::category(std::string_view name) {
  static const auto kCategories = scan_categories();
  std::vector<Range> ranges;
  for (const auto& [known, members] : kCategories) {
    if (known.starts_with(name)) ranges.insert(ranges.end(), members.begin(), members.end());
  }
  if (name.empty() || ranges.empty()) return std::nullopt;
  return CharSet(std::move(ranges));
}

bool CharSet::contains(uint32_t code) const {
  const auto range = std::ranges::lower_bound(ranges_, code, {}, &Range::high);
  return range != ranges_.end() && range->low <= code;
}

CharSet CharSet::operator~() const {
  std::vector<Range> gaps;
  uint32_t next = 0;
  for (const auto [low, high] : ranges_) {
    if (low > next) gaps.push_back({next, low - 1});
    next = high + 1;
  }
  gaps.push_back({next, kLastCode});
  return CharSet(std::move(gaps));
}

CharSet CharSet::operator|(const CharSet& other) const {
  std::vector<Range> both = ranges_;
  both.insert(both.end(), other.ranges_.begin(), other.ranges_.end());
  return CharSet(std::move(both));
}

}  // namespace lanner
