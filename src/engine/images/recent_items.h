#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>

#include "cache/cache_scope.h"

namespace lanner {

// The most recently used items that fit in some bytes, by digest. The newest is kept even if it
// alone is too large.
template <class Item>
class RecentItems {
 public:
  explicit RecentItems(int64_t most_bytes) : most_bytes_(most_bytes) {}

  std::shared_ptr<const Item> find(const CacheScope& key) {
    const auto found = places_.find(key);
    if (found == places_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->item;
  }

  void add(const CacheScope& key, std::shared_ptr<const Item> item, int64_t bytes) {
    Entries added = {{key, std::move(item), bytes}};
    if (!places_.emplace(key, added.begin()).second) return;
    entries_.splice(entries_.begin(), added);
    for (bytes_ += bytes; bytes_ > most_bytes_ && entries_.size() > 1; entries_.pop_back()) {
      bytes_ -= entries_.back().bytes;
      places_.erase(entries_.back().key);
    }
  }

 private:
  struct Entry {
    CacheScope key;
    std::shared_ptr<const Item> item;
    int64_t bytes;
  };
  using Entries = std::list<Entry>;

  int64_t most_bytes_, bytes_ = 0;
  Entries entries_;  // the newest first
  std::map<CacheScope, typename Entries::iterator> places_;
};

}  // namespace lanner
