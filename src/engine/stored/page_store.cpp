#include "engine/stored/page_store.h"

#include <chrono>
#include <cstdlib>
#include <tuple>

#include "base/error.h"
#include "base/log.h"
#include "base/option_name.h"
#include "base/os/machine.h"
#include "base/progress.h"

namespace lanner {
namespace {

// With a folder and no size, this share of the free memory holds the pages on their way.
constexpr int64_t kFreeBytesPerStoredByte = 8;
constexpr std::chrono::milliseconds kDiskPatience{10};
constexpr std::chrono::seconds kTouchInterval{60};
constexpr size_t kMaxQueuedTouches = 1 << 20;

}  // namespace

std::shared_ptr<PageStore> PageStore::open(const EngineOptions& options) {
  if (options.kv_host_memory_bytes == 0 && options.kv_disk.empty()) return nullptr;
  static std::mutex mutex;
  static auto& stores =
      *new std::map<std::tuple<int64_t, std::string, int64_t>, std::weak_ptr<PageStore>>;
  const std::lock_guard lock(mutex);
  std::weak_ptr<PageStore>& known =
      stores[{options.kv_host_memory_bytes, options.kv_disk, options.kv_disk_bytes}];
  if (std::shared_ptr<PageStore> store = known.lock()) return store;

  const int64_t free_bytes = available_memory_bytes();
  if (options.kv_host_memory_bytes > free_bytes) {
    fail("{} {} does not fit: the host has {} free", option_name("kv_host_memory"),
         format_bytes(options.kv_host_memory_bytes), format_bytes(free_bytes));
  }
  const int64_t bytes = options.kv_host_memory_bytes > 0 ? options.kv_host_memory_bytes
                                                         : free_bytes / kFreeBytesPerStoredByte;
  auto store = std::make_shared<PageStore>(bytes, options.kv_disk, options.kv_disk_bytes);
  known = store;
  return store;
}

PageStore::PageStore(int64_t host_bytes, const std::string& folder, int64_t folder_bytes)
    : max_bytes_(host_bytes) {
  if (folder.empty()) return;
  folder_.emplace(folder, folder_bytes);
  writer_ = std::thread([this] { write_pages(); });
}

PageStore::~PageStore() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  has_work_.notify_one();
  if (writer_.joinable()) writer_.join();
}

bool PageStore::has(const Digest& key) const {
  const std::lock_guard lock(mutex_);
  return by_key_.contains(key) || (folder_ && folder_->has(key));
}

// A page that the disk has lost while memory kept it is written again.
void PageStore::touch(const Digest& key) {
  const std::lock_guard lock(mutex_);
  const auto found = by_key_.find(key);
  if (found != by_key_.end()) entries_.splice(entries_.end(), entries_, found->second);
  if (!folder_ || unwritten_.size() >= kMaxQueuedTouches) return;
  const bool is_lost = found != by_key_.end() && !folder_->has(key);
  unwritten_.push_back({key, is_lost ? found->second->page : nullptr});
  has_work_.notify_one();
}

StoredPage PageStore::find(const Digest& key, int64_t bytes) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = by_key_.find(key); found != by_key_.end()) return found->second->page;
  }
  StoredPage page = folder_ && folder_->has(key) ? allocate(bytes) : nullptr;
  if (!page || !folder_->read(key, *page)) return nullptr;
  const std::lock_guard lock(mutex_);
  remember(key, page);
  return page;
}

StoredPage PageStore::allocate(int64_t bytes) {
  if (bytes > max_bytes_) return nullptr;
  const std::lock_guard lock(mutex_);
  for (auto entry = entries_.begin(); *held_bytes_ + bytes > max_bytes_;) {
    if (entry == entries_.end()) return nullptr;
    if (entry->page.use_count() > 1) {  // forgetting it would free nothing
      ++entry;
      continue;
    }
    by_key_.erase(entry->key);
    entry = entries_.erase(entry);
  }
  // The system zeroes a large block only as it is touched, which is on the threads that fill it.
  auto span = std::make_unique<std::span<std::byte>>();
  auto* const memory = static_cast<std::byte*>(std::calloc(bytes, 1));
  if (!memory) return nullptr;
  *span = {memory, static_cast<size_t>(bytes)};
  *held_bytes_ += bytes;
  return {span.release(), [held = held_bytes_](std::span<std::byte>* page) {
            *held -= std::ssize(*page);
            std::free(page->data());
            delete page;
          }};
}

void PageStore::add(const Digest& key, StoredPage page) {
  const std::lock_guard lock(mutex_);
  if (folder_) unwritten_.push_back({key, page});
  remember(key, std::move(page));
  has_work_.notify_one();
}

void PageStore::remember(const Digest& key, StoredPage page) {
  if (by_key_.contains(key)) return;
  std::list<Entry> added = {{key, std::move(page)}};
  by_key_[key] = added.begin();
  entries_.splice(entries_.end(), added);
}

bool PageStore::wait_for_disk() {
  std::unique_lock lock(mutex_);
  if (unwritten_.empty()) return false;
  has_written_.wait_for(lock, kDiskPatience);
  return true;
}

void PageStore::write_pages() {
  auto next_record = std::chrono::steady_clock::now() + kTouchInterval;
  std::unique_lock lock(mutex_);
  for (bool is_last = false; !is_last;) {
    has_work_.wait_until(lock, next_record, [&] { return is_stopping_ || !unwritten_.empty(); });
    is_last = is_stopping_ && unwritten_.empty();
    const Entry* next = unwritten_.empty() ? nullptr : &unwritten_.front();
    lock.unlock();
    try {
      if (next && next->page) folder_->write(next->key, *next->page);
      if (next) folder_->touch(next->key);
      if (const auto now = std::chrono::steady_clock::now(); is_last || now >= next_record) {
        next_record = now + kTouchInterval;
        folder_->record_touches();
      }
    } catch (const std::exception& error) {  // such as no memory for a file's name
      log_error(error.what());
    }
    lock.lock();
    if (next) unwritten_.pop_front();
    has_written_.notify_all();
  }
}

}  // namespace lanner
