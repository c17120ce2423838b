#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/token.h"
#include "cache/page_pool.h"
#include "cache/prefix_index.h"

namespace lanner {

struct CacheShape {
  struct Group {
    int window;  // 0 keeps every token
    int pages;
  };

  int page_tokens;
  std::vector<Group> groups;
  bool frugal = false;  // see PagePool
};

// The most pages that a sequence holds in a windowed group while `rows` of its rows are running.
int window_pages(int window, int rows, int page_tokens);

// One sequence's share of the cache. Its owner sets the first two fields, and only reads the rest.
struct PageTable {
  struct Group {
    std::vector<PageId> pages;  // by position / page_tokens
    int first_held = 0;         // those before it are behind the window, and absent
  };

  uint64_t scope = 0;   // only tables of one scope share pages
  int resume_from = 0;  // where a later prompt is likely to part from this one

  std::vector<Group> groups;       // empty unless open
  std::vector<PrefixId> prefixes;  // of its published pages
};

// Which page holds which tokens, in every cache group. It knows nothing of their contents.
class PagedCache {
 public:
  explicit PagedCache(const CacheShape& shape);

  // The longest start of `tokens`, in whole pages, from which a sequence could go on.
  std::vector<PrefixId> match(uint64_t scope, std::span<const Token> tokens) const;
  // Whether a table opened on that match could reach `tokens` positions, `rows` at a time, and
  // leave `spare_pages` in each group.
  bool has_room(std::span<const PrefixId> match, int tokens, int rows, int spare_pages) const;
  // Returns the positions that the table then has.
  int open(PageTable& table, std::vector<PrefixId> match);

  // Adds pages to cover `tokens` positions. False, and nothing changes, if a group lacks them.
  bool grow(PageTable& table, int tokens);
  // Lets others find the whole pages of `tokens`, which must be written before any later step.
  void publish(PageTable& table, std::span<const Token> tokens);
  // Releases what lies behind the windows, now that the first `tokens` positions are computed.
  void slide(PageTable& table, int tokens);
  void close(PageTable& table);

  // The first page that a query at `position` reads.
  int first_visible(size_t group, int position) const;
  int page_tokens() const { return page_tokens_; }
  size_t groups() const { return groups_.size(); }
  const PagePool& pool(size_t group) const { return groups_[group].pool; }
  int known_prefixes() const { return index_.size(); }
  // The share of its pages that the fullest group has held.
  double usage() const;

 private:
  struct Group {
    int window;
    PagePool pool;
    // Inverses of each other. A page holds its prefix in the index.
    std::vector<PrefixId> prefix_of_page;
    std::vector<PageId> page_of_prefix;
  };

  PrefixIndex::Key next_key(uint64_t scope, std::span<const PrefixId> prefixes,
                            std::span<const Token> tokens) const;
  void offer(Group& group, PrefixId prefix, PageId page);
  void forget(Group& group, PageId page);
  void release(PageTable& table, size_t group, int index);

  int page_tokens_;
  std::vector<Group> groups_;
  PrefixIndex index_;
};

}  // namespace lanner
