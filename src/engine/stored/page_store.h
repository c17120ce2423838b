#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "engine/options.h"
#include "engine/stored/page_folder.h"

namespace lanner {

// The bytes of one page or state. They count against their store for as long as anything holds
// them.
using StoredPage = std::shared_ptr<std::span<std::byte>>;

// Pages in host memory, and on disk if there is a folder, by keys that say all about them. The
// least recently used go first. Any thread may call any method.
class PageStore {
 public:
  // Null if the options ask for none. Engines with the same options get the same store.
  static std::shared_ptr<PageStore> open(const EngineOptions& options);

  PageStore(int64_t host_bytes, const std::string& folder, int64_t folder_bytes);
  ~PageStore();  // waits until all is on disk

  int64_t host_bytes() const { return max_bytes_; }
  bool has(const Digest& key) const;
  // Makes it the most recently used.
  void touch(const Digest& key);
  // From memory, or else from the disk. Null if it is not there, or memory has no room for it.
  StoredPage find(const Digest& key, int64_t bytes);

  // Zeros. Null if requests and the disk's queue hold all the memory.
  StoredPage allocate(int64_t bytes);
  void add(const Digest& key, StoredPage page);
  // Until one more page is on disk, for a moment at most. False if none is on its way.
  bool wait_for_disk();

 private:
  struct Entry {
    Digest key;
    StoredPage page;
  };

  void remember(const Digest& key, StoredPage page);
  void write_pages();

  const int64_t max_bytes_;
  const std::shared_ptr<std::atomic<int64_t>> held_bytes_ =
      std::make_shared<std::atomic<int64_t>>();
  std::optional<PageFolder> folder_;

  mutable std::mutex mutex_;
  std::condition_variable has_work_, has_written_;
  std::list<Entry> entries_;  // least recently used first
  std::map<Digest, std::list<Entry>::iterator> by_key_;
  // The disk's queue. An entry without a page is a touch, which must keep its place among the
  // writes.
  std::deque<Entry> unwritten_;
  bool is_stopping_ = false;
  std::thread writer_;
};

}  // namespace lanner
