// How PagedCache takes in a prefix that was computed earlier, and kept somewhere else.

#include <algorithm>

#include "cache/paged_cache.h"

namespace lanner {

PageId PagedCache::page_of(int pool, PrefixId prefix) const {
  const Group& group = pool < std::ssize(groups_) ? groups_[pool] : states_;
  return prefix < std::ssize(group.page_of_prefix) ? group.page_of_prefix[prefix] : kAbsentPage;
}

std::vector<PagePlace> needed_places(const CacheShape& shape, int pages) {
  std::vector<PagePlace> places;
  const auto groups = static_cast<int>(shape.groups.size());
  if (shape.state_slots > 0 && pages > 0) places.push_back({groups, pages - 1});
  for (int g = 0; g < groups; ++g) {
    const int first =
        first_visible_page(shape.groups[g].window, pages * shape.page_tokens, shape.page_tokens);
    for (int index = pages; index-- > first;) places.push_back({g, index});
  }
  return places;
}

bool PagedCache::can_adopt(const PageTable& table, std::span<const Token> tokens,
                           std::span<const PagePlace> places, int spare_pages) const {
  const std::vector<PrefixId> known = known_start(table, tokens);
  // A sequence also needs a state slot of its own.
  std::vector<int> left;
  for (const Group& group : groups_)
    left.push_back(group.pool.available() - (group.window > 0 ? 0 : spare_pages));
  left.push_back(states_.pool.available() - is_recurrent());
  for (const auto [pool, index] : places) {
    const PageId page = index < std::ssize(known) ? page_of(pool, known[index]) : kAbsentPage;
    const PagePool& pages = pool < std::ssize(groups_) ? groups_[pool].pool : states_.pool;
    left[pool] -= page == kAbsentPage || !pages.is_held(page);
  }
  return std::ranges::min(left) >= 0;
}

void PagedCache::adopt(const PageTable& table, std::span<const Token> tokens,
                       std::span<const PagePlace> places, const FillPages& fill) {
  std::vector<PrefixId> prefixes;
  while (prefixes.size() < tokens.size() / page_tokens_) {
    const PrefixId prefix = index_.insert(next_key(table, prefixes, tokens));
    if (!prefixes.empty()) index_.release(prefixes.back());
    prefixes.push_back(prefix);
  }
  for (Group& group : groups_) group.page_of_prefix.resize(index_.id_limit(), kAbsentPage);
  states_.page_of_prefix.resize(index_.id_limit(), kAbsentPage);
  const auto group_of = [&](const PagePlace& place) -> Group& {
    return place.pool < std::ssize(groups_) ? groups_[place.pool] : states_;
  };

  // The pages that are here are held first, so that those that are not do not take their place.
  std::vector<PageId> pages, fresh(places.size(), kAbsentPage);
  for (const PagePlace& place : places) {
    pages.push_back(page_of(place.pool, prefixes[place.index]));
    if (pages.back() != kAbsentPage) group_of(place).pool.hold(pages.back());
  }
  for (size_t i = places.size(); i-- > 0;) {
    if (pages[i] != kAbsentPage) continue;
    pages[i] = fresh[i] = group_of(places[i]).pool.allocate();
    forget(group_of(places[i]), pages[i]);
  }
  fill(fresh);
  for (size_t i = 0; i < places.size(); ++i) {
    Group& group = group_of(places[i]);
    offer(group, prefixes[places[i].index], pages[i]);
    group.pool.release(pages[i], PagePool::Worth::Cached);
  }
  index_.release(prefixes.back());
}

}  // namespace lanner
