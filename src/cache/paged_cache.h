#pragma once

#include <cstdint>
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
  bool frugal = false;  // see PagePool
  int state_slots = 0;  // 0 unless the model is recurrent
};

// The most pages that a sequence holds in a windowed group while `rows` of its rows are running.
int window_pages(int window, int rows, int page_tokens);

inline constexpr int kNoPosition = std::numeric_limits<int>::max();

// Positions at which a recurrent state is worth a snapshot. Each counts as the page edge before it.
struct Landmarks {
  int system_end = 0;              // where other chats are likely to part from this one
  std::vector<int> others;         // less likely places, whose snapshots are reused sooner
  int passing_from = kNoPosition;  // every edge from here on, each replacing the one before
};

// One sequence's share of the cache. Its owner sets the first three fields, and only reads the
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

  uint64_t scope = 0;   // only tables of one scope share pages
  int resume_from = 0;  // where a later prompt is likely to part from this one
  Landmarks landmarks;

  std::vector<Group> groups;       // empty unless open
  std::vector<PrefixId> prefixes;  // of its published pages

  // It goes on from the last. One of these, or else the spare, is its own to write.
  std::vector<SavedState> states;
  PageId spare_state = kAbsentPage;
  int last_passing = 0;  // the position of its newest passing snapshot
};

// Which page holds which tokens, in every cache group, and which slot holds which recurrent state.
// It knows nothing of their contents.
class PagedCache {
 public:
  explicit PagedCache(const CacheShape& shape);

  // The longest start of `tokens`, in whole pages, from which a sequence could go on.
  std::vector<PrefixId> match(uint64_t scope, std::span<const Token> tokens) const;
  // How many of `tokens` an earlier sequence had too, whatever is left of it.
  int shared_tokens(uint64_t scope, std::span<const Token> tokens) const;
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

  // In the next three, the sequence may yet be cut back to any position from `undo_from` on. Steps
  // keep their order, so a state slot, unlike a page, can be released once its step is planned.
  bool is_recurrent() const { return states_.pool.size() > 0; }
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

  PrefixIndex::Key next_key(uint64_t scope, std::span<const PrefixId> prefixes,
                            std::span<const Token> tokens) const;
  void offer(Group& group, PrefixId prefix, PageId page);
  void forget(Group& group, PageId page);
  void release(PageTable& table, size_t group, int index);

  PageId allocate_state();
  PagePool::Worth snapshot_worth(const PageTable& table, int position) const;
  bool is_landmark(const PageTable& table, int position) const;
  void open_states(PageTable& table);
  void publish_states(PageTable& table);
  void release_state(const PageTable& table, const PageTable::SavedState& state);
  void replace_passing(PageTable& table, int position);
  void close_states(PageTable& table);

  int page_tokens_;
  std::vector<Group> groups_;
  Group states_;  // a snapshot is found by the prefix that it follows
  PrefixIndex index_;
};

}  // namespace lanner
