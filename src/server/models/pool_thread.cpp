// How the pool's own thread loads models, and makes room for them.

#include <algorithm>

#include "base/log.h"
#include "base/progress.h"
#include "server/models/pool.h"

namespace lanner {
namespace {

// Does slow work without the lock, and has the lock again whether or not that throws.
template <class Work>
auto unlocked(std::unique_lock<std::mutex>& lock, const Work& work) {
  const auto relock = [](std::unique_lock<std::mutex>* dropped) { dropped->lock(); };
  lock.unlock();
  const std::unique_ptr<std::unique_lock<std::mutex>, decltype(relock)> guard(&lock, relock);
  return work();
}

const char* reason_of(const std::exception& error) {
  return dynamic_cast<const std::bad_alloc*>(&error) ? "out of memory" : error.what();
}

int64_t spare_cache_bytes(const MemoryPlan& plan) { return plan.kv_bytes - plan.least_kv_bytes; }

}  // namespace

void ModelPool::run() {
  const ProgressCheck check([this] {
    if (is_stopping_) throw Cancelled("the server is shutting down");
  });
  Lock lock(mutex_);
  while (!is_stopping_) {
    try {
      if (waiters_.empty() || waiters_.front()->entry != closing_for_) closing_ = nullptr;
      admit_waiters();
      if (unload_expired(lock)) continue;
      if (waiters_.empty() ? regrow_a_cache(lock) : serve_first_waiter(lock)) continue;
      Clock::time_point next = Clock::now() + std::chrono::hours(1);
      for (const auto& [name, entry] : entries_) next = std::min(next, expiry_of(entry));
      if (!is_stopping_) has_work_.wait_until(lock, next);
    } catch (const std::exception& error) {  // such as no memory for a message
      log_error(reason_of(error));
      has_work_.wait_for(lock, std::chrono::milliseconds(100));
    }
  }
}

std::vector<ModelPool::Entry*> ModelPool::loaded_by_age() {
  std::vector<Entry*> loaded;
  for (auto& [name, entry] : entries_) {
    if (entry.engine) loaded.push_back(&entry);
  }
  std::ranges::sort(loaded, {}, &Entry::last_used);
  return loaded;
}

int64_t ModelPool::held_bytes() const {
  int64_t bytes = 0;
  for (const auto& [name, entry] : entries_) {
    if (entry.engine) bytes += bytes_of_plan(entry.status.memory);
  }
  return bytes;
}

// A waiter counts as a request from here on, so its model cannot go again before it has woken.
void ModelPool::admit_waiters() {
  const auto admit = [this](Waiter* waiter) {
    waiter->is_admitted = is_open(*waiter->entry);
    waiter->entry->status.requests += waiter->is_admitted;
    return waiter->is_admitted;
  };
  if (waiters_.remove_if(admit) > 0) has_answer_.notify_all();
}

void ModelPool::refuse_waiters(const Entry& entry, const std::string& reason) {
  waiters_.remove_if([&](Waiter* waiter) {
    if (waiter->entry == &entry) waiter->failure = reason;
    return waiter->entry == &entry;
  });
  has_answer_.notify_all();
}

bool ModelPool::unload_expired(Lock& lock) {
  for (Entry* entry : loaded_by_age()) {
    const bool has_failed = is_shared_ && entry->status.requests == 0 && !entry->engine->healthy();
    if (!has_failed && expiry_of(*entry) > Clock::now()) continue;
    has_device_failed_ |= has_failed;
    unload(lock, *entry, has_failed ? "since it has failed" : "since it is idle");
    may_regrow_ = true;
    return true;
  }
  return false;
}

bool ModelPool::serve_first_waiter(Lock& lock) {
  Entry& entry = *waiters_.front()->entry;
  if (entry.engine) return false;  // it has failed, and some of its requests have yet to end
  // The cache may have a newer revision by now.
  if (waiters_.front()->card.options.model != entry.status.card.options.model) entry.need.reset();
  const ModelCard card = entry.status.card = waiters_.front()->card;
  const int64_t held = held_bytes();
  try {
    const auto plan = [&] {
      return loader_.need_of(card.options, loader_.free_bytes(held) + held);
    };
    if (!entry.need) entry.need = unlocked(lock, plan);
    const int64_t free = unlocked(lock, [&] { return loader_.free_bytes(held); });
    if (waiters_.empty() || waiters_.front()->entry != &entry) return true;

    const int64_t lacking = entry.need->bytes - free, loaded = std::ssize(loaded_by_age());
    const bool has_too_many = options_.max_models > 0 && loaded >= options_.max_models;
    if (loaded > 0 && (lacking > 0 || has_too_many)) {
      closing_for_ = &entry;
      return make_room(lock, lacking, has_too_many);
    }
    // With nothing to spare, the engine is left to cut the context to what it finds.
    const bool is_tight = lacking > 0 || entry.need->takes_all;
    load(lock, entry, is_tight ? card.options.context : entry.need->context);
  } catch (const std::exception& error) {
    entry.need.reset();
    if (!is_stopping_)
      refuse_waiters(entry, str("cannot load {}: {}", card.name, reason_of(error)));
  }
  return true;
}

// Idle models give back their caches, if that is enough. Otherwise the least recently used goes.
bool ModelPool::make_room(Lock& lock, int64_t lacking_bytes, bool has_too_many) {
  std::vector<Entry*> idle = loaded_by_age();
  Entry* const oldest = idle.front();
  std::erase_if(idle, [](const Entry* entry) { return entry->status.requests > 0; });
  if (idle.empty()) {
    if (!closing_) closing_ = oldest;
    return false;
  }
  int64_t spare_bytes = 0;
  for (const Entry* entry : idle) spare_bytes += spare_cache_bytes(entry->status.memory);
  if (has_too_many || spare_bytes < lacking_bytes) {
    unload(lock, *idle.front(), str("to make room for {}", closing_for_->status.card.name));
    return true;
  }
  Entry& giver = **std::ranges::find_if(
      idle, [](const Entry* entry) { return spare_cache_bytes(entry->status.memory) > 0; });
  // It keeps half of what is not needed, and the new model shares the rest.
  const MemoryPlan& memory = giver.status.memory;
  const int64_t kept_bytes = std::max<int64_t>(spare_cache_bytes(memory) - lacking_bytes, 0) / 2;
  resize_cache(lock, giver, memory.least_kv_bytes + kept_bytes);
  return true;
}

// Resizing empties a cache, so it is worth doing only to double it.
bool ModelPool::regrow_a_cache(Lock& lock) {
  if (!may_regrow_) return false;
  const std::vector<Entry*> loaded = loaded_by_age();
  const auto is_small = [](const Entry* entry) {
    return 2 * entry->status.memory.kv_bytes <= entry->full_cache_bytes;
  };
  const auto found = std::ranges::find_if(
      loaded, [&](const Entry* entry) { return is_small(entry) && entry->status.requests == 0; });
  if (found == loaded.end()) {
    may_regrow_ = std::ranges::any_of(loaded, is_small);
    return false;
  }
  Entry& entry = **found;
  const int64_t held = held_bytes(), bytes = entry.status.memory.kv_bytes;
  const int64_t more_bytes = unlocked(lock, [&] { return loader_.free_bytes(held); }) / 2;
  if (more_bytes < bytes) {
    may_regrow_ = false;
  } else if (entry.status.requests == 0) {
    resize_cache(lock, entry, std::min(bytes + more_bytes, entry.full_cache_bytes));
    may_regrow_ = entry.status.memory.kv_bytes > bytes;
  }
  return true;
}

void ModelPool::load(Lock& lock, Entry& entry, int context) {
  ModelStatus& status = entry.status;
  EngineOptions options = status.card.options;
  options.context = context;
  const int64_t held = held_bytes();
  const Clock::time_point began = Clock::now();
  closing_ = nullptr;
  admit_waiters();
  install(entry, unlocked(lock, [&] { return loader_.load(options, held); }));
  entry.last_used = Clock::now();
  entry.idle_limit_seconds = options_.idle_seconds > 0 ? options_.idle_seconds : -1;
  entry.full_cache_bytes = status.memory.kv_bytes;
  const double seconds = std::chrono::duration<double>(entry.last_used - began).count();
  ++status.loads;
  status.load_seconds += seconds;
  has_device_failed_ = false;
  may_regrow_ = true;  // the models that went may have left more than this one takes
  log_info(str("loaded {} on {} in {:.2f} s, with a context of {} tokens and {} of memory",
               status.card.name, status.device.name, seconds, status.memory.limits.context,
               format_bytes(bytes_of_plan(status.memory))));
}

void ModelPool::resize_cache(Lock& lock, Entry& entry, int64_t bytes) {
  std::unique_ptr<Engine> engine = take_engine(entry);
  try {
    unlocked(lock, [&] { engine->resize_cache(bytes); });
  } catch (const std::exception& error) {
    entry.status.is_loaded = false;
    unlocked(lock, [&] { engine.reset(); });
    return log_warning(str("unloaded {}, since its cache could not be resized: {}",
                           entry.status.card.name, reason_of(error)));
  }
  install(entry, std::move(engine));
  log_info(str("the cache of {} now takes {}", entry.status.card.name,
               format_bytes(entry.status.memory.kv_bytes)));
}

void ModelPool::unload(Lock& lock, Entry& entry, std::string_view reason) {
  if (closing_ == &entry) closing_ = nullptr;
  std::unique_ptr<Engine> engine = take_engine(entry);
  unlocked(lock, [&] { engine.reset(); });
  entry.status.is_loaded = false;
  has_answer_.notify_all();
  log_info(str("unloaded {}, {}", entry.status.card.name, reason));
}

}  // namespace lanner
