#pragma once

#include <cstdint>
#include <functional>
#include <limits>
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
  int state_slots = 0;       // 0 unless the model is recurrent
  bool evict_first = false;  // see PagePool
};

// The most pages that a sequence holds in a windowed group while `rows` of its rows are running.
int window_pages(int window, int rows, int page_tokens);

// The first page that a query at `position` reads.
int first_visible_page(int window, int position, int page_tokens);

// A page of a sequence, by position / page_tokens. In the pool after the last group, it is the
// recurrent state at the end of that page.
struct PagePlace {
  int pool, index;
};

// What a sequence needs in order to go on after so many pages; in each pool, the last comes first.
std::vector<PagePlace> needed_places(const CacheShape& shape, int pages);

// Is given the new page of each place, or kAbsentPage where the cache has that place already.
using FillPages = std::function<void(std::span<const PageId> pages)>;

inline constexpr int kNoPosition = std::numeric_limits<int>::max();

// Positions at which a recurrent state is worth a snapshot. Each counts as the page edge before it.
struct SnapshotPoints {
  int system_end = 0;              // where other chats are likely to part from this one
  std::vector<int> others;         // less likely places, whose snapshots are reused sooner
  int rolling_from = kNoPosition;  // every edge from here on; each replaces the last
};

// One sequence's share of the cache. Its owner sets the first four fields, and only reads the
// rest.
struct PageTable {
  struct Group {
    std::vector<PageId> pages;  // by position / page_tokens
    int first_held = 0;         // those before it are behind the window, and absent
  };

  // The recurrent state after so many positions.
  struct SavedState {
    int position;
    PageId slot;
    bool is_snapshot;  // others may read it, so it is never written again
  };

  CacheScope scope{};
  std::vector<LaterScope> later_scopes;  // in order
  int resume_from = 0;                   // where a later prompt is likely to part from this one
  SnapshotPoints snapshot_points;

  std::vector<Group> groups;       // empty unless open
  std::vector<PrefixId> prefixes;  // of its published pages

  // The sequence goes on from the last state. It always has one slot that it may write: a state
  // here that is not a snapshot, or else `spare_state`.
  std::vector<SavedState> states;
  PageId spare_state = kAbsentPage;
  int last_rolling = 0;  // the position of its newest rolling snapshot

  // Of the page that ends at this position.
  const CacheScope& scope_before(int end) const;
};

// Which page holds which tokens, in every cache group, and which slot holds which recurrent state.
// It knows nothing of their contents.
class PagedCache {
 public:
  explicit PagedCache(const CacheShape& shape);

  // The longest start of `tokens`, in whole pages, from which a sequence with the table's scopes
  // could go on.
  std::vector<PrefixId> match(const PageTable& table, std::span<const Token> tokens) const;
  // The start of `tokens` that an earlier sequence had too, even if its pages have since been
  // reused.
  std::vector<PrefixId> known_start(const PageTable& table, std::span<const Token> tokens) const;
  // The last page of that prefix, or its snapshot; kAbsentPage if the cache has none.
  PageId page_of(int pool, PrefixId prefix) const;
  // The pages that the fullest group lacks for a table opened on `match` to reach `tokens`
  // positions, `rows` at a time. It is negative if pages would be left over.
  int missing_pages(std::span<const PrefixId> match, int tokens, int rows) const;
  // The state slots that are lacking to open a table on `match`.
  int missing_states(std::span<const PrefixId> match) const;
  // Returns the positions that the table then has.
  int open(PageTable& table, std::vector<PrefixId> match);

  // Adds pages to cover `tokens` positions. False, and nothing changes, if a group lacks them.
  bool grow(PageTable& table, int tokens);
  // Lets others find the whole pages of `tokens`, which must be written before any later step.
  void publish(PageTable& table, std::span<const Token> tokens);
  // Releases what lies behind the windows, now that the first `tokens` positions are computed.
  void slide(PageTable& table, int tokens);
  // Makes every page and snapshot of the table's prefix impossible to find, because they may hold
  // NaNs. The table must publish nothing afterwards.
  void withdraw(PageTable& table);
  void close(PageTable& table);
  // The pages that closing the table would make available in every group.
  int unshared_pages(const PageTable& table) const;

  // Makes `tokens`, which are whole pages, a prefix that can be matched, with pages that `fill`
  // writes. `places` are the needed ones. Each group that keeps every token must have `spare_pages`
  // left over.
  bool can_adopt(const PageTable& table, std::span<const Token> tokens,
                 std::span<const PagePlace> places, int spare_pages) const;
  void adopt(const PageTable& table, std::span<const Token> tokens,
             std::span<const PagePlace> places, const FillPages& fill);

  bool is_recurrent() const { return states_.pool.size() > 0; }
  // In the next three, the sequence may yet be cut back to any position from `undo_from` on. Steps
  // keep their order, so a state slot, unlike a page, can be released once its step is planned.
  // The furthest that a step from `position` could go, for the slots that it would need.
  int state_reach(const PageTable& table, int position, int undo_from) const;
  // Appends to `saves` the slot, if any, for the state after each of the positions [first, end).
  void save_states(PageTable& table, int first, int end, int undo_from, std::vector<PageId>& saves);
  // Releases the states that the sequence, now at `position`, will never go on from.
  void settle_states(PageTable& table, int position, int undo_from);

  // The first page that a query at `position` reads.
  int first_visible(size_t group, int position) const;
  int page_tokens() const { return page_tokens_; }
  size_t groups() const { return groups_.size(); }
  const PagePool& pool(size_t group) const { return groups_[group].pool; }
  const PagePool& state_pool() const { return states_.pool; }
  int known_prefixes() const { return index_.size(); }
  // The share of its pages that the fullest pool has held.
  double usage() const;

 private:
  struct Group {
    int window;
    PagePool pool;
    // Inverses of each other. A page holds its prefix in the index.
    std::vector<PrefixId> prefix_of_page;
    std::vector<PageId> page_of_prefix;
  };

  PrefixIndex::Key next_key(const PageTable& table, std::span<const PrefixId> prefixes,
                            std::span<const Token> tokens) const;
  void offer(Group& group, PrefixId prefix, PageId page);
  void forget(Group& group, PageId page);
  void evict(Group& group, PrefixId prefix);
  void release(PageTable& table, size_t group, int index);

  PageId allocate_state();
  PagePool::Worth snapshot_worth(const PageTable& table, int position) const;
  bool is_snapshot_point(const PageTable& table, int position) const;
  void open_states(PageTable& table);
  void publish_states(PageTable& table);
  void release_state(const PageTable& table, const PageTable::SavedState& state);
  void replace_rolling(PageTable& table, int position);
  void close_states(PageTable& table);

  int page_tokens_;
  std::vector<Group> groups_;
  Group states_;  // a snapshot is found by the prefix that it follows
  PrefixIndex index_;
};

}  // namespace lanner
