#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "engine/stored/page_store.h"
#include "program/page_copier.h"
#include "scheduler/scheduler.h"

namespace lanner {

// All that a sequence needs to start after so many pages of its prompt.
struct StoredPrefix {
  int pages = 0;
  std::vector<PagePlace> places;
  std::vector<StoredPage> contents;  // one for each place
};

// Copies one engine's prefixes to a store, and back. A sequence's pages are copied once it has
// ended, a few beside each step, so they are in the store before the device reuses them.
//
// A page's key is a SHA-256 that is chained from the engine's fingerprint through the scope and the
// tokens of each page up to it.
class PrefixKeeper {
 public:
  // `page_bytes` has each cache group's, and then a state slot's.
  PrefixKeeper(std::shared_ptr<PageStore> store, const Digest& fingerprint, PageCopier& copier,
               CacheShape shape, std::vector<int64_t> page_bytes);

  // The longest start of the prompt that the store has. Any thread may call this, and it may read
  // the disk. The other methods are the loop's.
  StoredPrefix fetch(const SequenceSpec& spec) const;

  // With no step in flight. The scheduler can adopt the prefix.
  void restore(Scheduler& scheduler, const Sequence& sequence, const StoredPrefix& prefix);

  // Before the sequence is removed.
  void note_end(const Sequence& sequence, const PagedCache& cache);
  // Copies a few pages, and any that the next step could overwrite. `in_flight` may be null.
  void save_beside_steps(const Scheduler& scheduler, const Step* in_flight);
  // The same with nothing running. False if there was nothing to do.
  bool save_while_idle(const Scheduler& scheduler);

 private:
  struct Unsaved {
    PageTable table;  // only its scopes
    std::vector<Token> tokens;
    std::vector<Digest> chain;
    std::vector<PagePlace> places;  // to keep; those that the device will reuse first come first
    std::deque<PagePlace> left;
  };

  std::vector<Digest> chain_of(const PageTable& table, std::span<const Token> tokens) const;
  bool is_urgent(const PagedCache& cache, int pages_ahead) const;
  bool save_some(const PagedCache& cache, const Step* in_flight);
  void pass_next();

  const std::shared_ptr<PageStore> store_;
  const Digest fingerprint_;
  PageCopier& copier_;
  const CacheShape shape_;
  const std::vector<int64_t> page_bytes_;

  std::deque<Unsaved> unsaved_;
  std::vector<int> unsaved_pages_;  // in each pool
};

}  // namespace lanner
