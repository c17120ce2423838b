#include "cache/paged_cache.h"

#include <algorithm>
#include <utility>

#include "base/sizes.h"

namespace lanner {
namespace {

// The answer for a model that has no cache groups.
constexpr int kAmplePages = 1 << 30;

int most_pages(const CacheShape& shape) {
  int most = 1;
  for (const CacheShape::Group& group : shape.groups) most = std::max(most, group.pages);
  return most;
}

}  // namespace

int window_pages(int window, int rows, int page_tokens) {
  return ceil_div(window + rows, page_tokens) + 2;
}

int first_visible_page(int window, int position, int page_tokens) {
  return window == 0 ? 0 : std::max(0, position - window + 1) / page_tokens;
}

const CacheScope& PageTable::scope_before(int end) const {
  const auto later = std::ranges::lower_bound(later_scopes, end, {}, &LaterScope::position);
  return later == later_scopes.begin() ? scope : later[-1].scope;
}

PagedCache::PagedCache(const CacheShape& shape)
    : page_tokens_(shape.page_tokens),
      states_{.window = 0,
              .pool = PagePool(shape.state_slots, shape.evict_first),
              .prefix_of_page = std::vector(shape.state_slots, kNoPrefix)},
      index_(shape.page_tokens, most_pages(shape)) {
  for (const CacheShape::Group& group : shape.groups) {
    groups_.push_back({.window = group.window,
                       .pool = PagePool(group.pages, shape.evict_first),
                       .prefix_of_page = std::vector(group.pages, kNoPrefix)});
  }
}

int PagedCache::first_visible(size_t group, int position) const {
  return first_visible_page(groups_[group].window, position, page_tokens_);
}

PrefixIndex::Key PagedCache::next_key(const PageTable& table, std::span<const PrefixId> prefixes,
                                      std::span<const Token> tokens) const {
  const int end = static_cast<int>(prefixes.size() + 1) * page_tokens_;
  return {.scope = table.scope_before(end),
          .parent = prefixes.empty() ? kNoPrefix : prefixes.back(),
          .tokens = tokens.subspan(prefixes.size() * page_tokens_, page_tokens_)};
}

std::vector<PrefixId> PagedCache::match(const PageTable& table,
                                        std::span<const Token> tokens) const {
  std::vector<PrefixId> prefixes;
  std::vector<int> last_gap(groups_.size(), -1);
  size_t usable = 0;
  while (prefixes.size() < tokens.size() / page_tokens_) {
    const PrefixId prefix = index_.find(next_key(table, prefixes, tokens));
    if (prefix == kNoPrefix) break;
    const int index = static_cast<int>(prefixes.size());
    prefixes.push_back(prefix);
    bool whole = !is_recurrent() || states_.page_of_prefix[prefix] != kAbsentPage;
    for (size_t g = 0; g < groups_.size(); ++g) {
      if (groups_[g].page_of_prefix[prefix] == kAbsentPage) last_gap[g] = index;
      whole &= last_gap[g] < first_visible(g, (index + 1) * page_tokens_);
    }
    if (whole) usable = prefixes.size();
  }
  prefixes.resize(usable);
  return prefixes;
}

std::vector<PrefixId> PagedCache::known_start(const PageTable& table,
                                              std::span<const Token> tokens) const {
  std::vector<PrefixId> prefixes;
  while (prefixes.size() < tokens.size() / page_tokens_) {
    const PrefixId prefix = index_.find(next_key(table, prefixes, tokens));
    if (prefix == kNoPrefix) break;
    prefixes.push_back(prefix);
  }
  return prefixes;
}

int PagedCache::missing_pages(std::span<const PrefixId> match, int tokens, int rows) const {
  int missing = -kAmplePages;
  for (size_t g = 0; g < groups_.size(); ++g) {
    const Group& group = groups_[g];
    const int first = first_visible(g, static_cast<int>(match.size()) * page_tokens_);
    int needed = ceil_div(tokens, page_tokens_) - first;
    if (group.window > 0) needed = std::min(needed, window_pages(group.window, rows, page_tokens_));
    for (const PrefixId prefix : match.subspan(first)) {
      needed -= group.pool.is_held(group.page_of_prefix[prefix]);
    }
    missing = std::max(missing, needed - group.pool.available());
  }
  return missing;
}

int PagedCache::missing_states(std::span<const PrefixId> match) const {
  if (!is_recurrent()) return 0;
  const bool takes_snapshot =
      !match.empty() && !states_.pool.is_held(states_.page_of_prefix[match.back()]);
  return std::max(0, 1 + takes_snapshot - states_.pool.available());
}

int PagedCache::open(PageTable& table, std::vector<PrefixId> match) {
  const int pages = static_cast<int>(match.size());
  for (size_t g = 0; g < groups_.size(); ++g) {
    PageTable::Group held{.pages = std::vector(pages, kAbsentPage),
                          .first_held = first_visible(g, pages * page_tokens_)};
    for (int index = held.first_held; index < pages; ++index) {
      held.pages[index] = groups_[g].page_of_prefix[match[index]];
      groups_[g].pool.hold(held.pages[index]);
    }
    table.groups.push_back(std::move(held));
  }
  if (!match.empty()) index_.hold(match.back());
  table.prefixes = std::move(match);
  if (is_recurrent()) open_states(table);
  return pages * page_tokens_;
}

bool PagedCache::grow(PageTable& table, int tokens) {
  const int pages = ceil_div(tokens, page_tokens_);
  for (size_t g = 0; g < groups_.size(); ++g) {
    if (pages - std::ssize(table.groups[g].pages) > groups_[g].pool.available()) return false;
  }
  for (size_t g = 0; g < groups_.size(); ++g) {
    while (std::ssize(table.groups[g].pages) < pages) {
      const PageId page = groups_[g].pool.allocate();
      forget(groups_[g], page);
      table.groups[g].pages.push_back(page);
    }
  }
  return true;
}

void PagedCache::publish(PageTable& table, std::span<const Token> tokens) {
  while (table.prefixes.size() < tokens.size() / page_tokens_) {
    // A table needs a hold only on its last prefix, since each prefix keeps its parent alive.
    const PrefixId prefix = index_.insert(next_key(table, table.prefixes, tokens));
    if (!table.prefixes.empty()) index_.release(table.prefixes.back());
    for (size_t g = 0; g < groups_.size(); ++g) {
      groups_[g].page_of_prefix.resize(index_.id_limit(), kAbsentPage);
      offer(groups_[g], prefix, table.groups[g].pages[table.prefixes.size()]);
    }
    table.prefixes.push_back(prefix);
  }
  if (is_recurrent()) publish_states(table);
}

// Two sequences may compute the same page. The index takes whichever copy is still in use.
void PagedCache::offer(Group& group, PrefixId prefix, PageId page) {
  const PageId known = group.page_of_prefix[prefix];
  if (known != kAbsentPage) {
    if (group.pool.is_held(known)) return;
    group.pool.supersede(known, page);
    forget(group, known);
  }
  index_.hold(prefix);
  group.page_of_prefix[prefix] = page;
  group.prefix_of_page[page] = prefix;
}

void PagedCache::forget(Group& group, PageId page) {
  const PrefixId prefix = std::exchange(group.prefix_of_page[page], kNoPrefix);
  if (prefix == kNoPrefix) return;
  group.page_of_prefix[prefix] = kAbsentPage;
  index_.release(prefix);
}

void PagedCache::evict(Group& group, PrefixId prefix) {
  const PageId page = group.page_of_prefix[prefix];
  if (page == kAbsentPage) return;
  if (!group.pool.is_held(page)) group.pool.discard(page);
  forget(group, page);
}

void PagedCache::withdraw(PageTable& table) {
  for (const PrefixId prefix : table.prefixes) {
    for (Group& group : groups_) evict(group, prefix);
    if (is_recurrent()) evict(states_, prefix);
  }
  if (!table.prefixes.empty()) index_.release(table.prefixes.back());
  table.prefixes.clear();
}

int PagedCache::unshared_pages(const PageTable& table) const {
  int fewest = kAmplePages;
  for (size_t g = 0; g < table.groups.size(); ++g) {
    // Shared pages belong to a prefix, so the table's own pages are its last ones.
    const PageTable::Group& held = table.groups[g];
    const auto end = static_cast<int>(held.pages.size());
    int first = end;
    while (first > held.first_held && !groups_[g].pool.is_shared(held.pages[first - 1])) --first;
    fewest = std::min(fewest, end - first);
  }
  return table.groups.empty() ? 0 : fewest;
}

void PagedCache::release(PageTable& table, size_t g, int index) {
  Group& group = groups_[g];
  const PageId page = std::exchange(table.groups[g].pages[index], kAbsentPage);
  if (index < std::ssize(table.prefixes)) offer(group, table.prefixes[index], page);

  const int resume_page = table.resume_from / page_tokens_;
  const bool in_resume_window = group.window > 0 && index < resume_page &&
                                index >= first_visible(g, resume_page * page_tokens_);
  using enum PagePool::Worth;
  const bool findable = group.prefix_of_page[page] != kNoPrefix;
  group.pool.release(page, !findable ? Nothing : in_resume_window ? Kept : Cached);
}

void PagedCache::slide(PageTable& table, int tokens) {
  // A match ends at a page's edge, so the window at the last edge is held, not the one at `tokens`.
  const int edge = (tokens - 1) / page_tokens_ * page_tokens_;
  for (size_t g = 0; g < groups_.size(); ++g) {
    const int first = first_visible(g, edge);
    for (int& index = table.groups[g].first_held; index < first; ++index) release(table, g, index);
  }
}

void PagedCache::close(PageTable& table) {
  if (is_recurrent()) close_states(table);
  // Last page first: a prefix is worth more than its continuation, so it should be reused later.
  for (size_t g = 0; g < table.groups.size(); ++g) {
    const PageTable::Group& held = table.groups[g];
    for (int index = static_cast<int>(held.pages.size()) - 1; index >= held.first_held; --index) {
      release(table, g, index);
    }
  }
  if (!table.prefixes.empty()) index_.release(table.prefixes.back());
  table.groups.clear();
  table.prefixes.clear();
}

double PagedCache::usage() const {
  const auto held = [](const PagePool& pool) {
    return 1 - static_cast<double>(pool.available()) / pool.size();
  };
  double most = is_recurrent() ? held(states_.pool) : 0;
  for (const Group& group : groups_) most = std::max(most, held(group.pool));
  return most;
}

}  // namespace lanner
