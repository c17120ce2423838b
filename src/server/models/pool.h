#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "server/models/catalog.h"
#include "server/models/loader.h"

namespace lanner {

// A zero stands for no limit.
struct PoolOptions {
  int max_models = 0;
  int idle_seconds = 0;
  int64_t memory_bytes = 0;
};

// A model that has been asked about since the server started.
struct ModelStatus {
  ModelCard card;
  bool is_loaded = false;
  // Of its newest load.
  DeviceInfo device{};
  MemoryPlan memory;

  int requests = 0;  // that are using it
  double idle_seconds = 0;
  std::optional<double> seconds_left;  // until it is unloaded for being idle
  // Over all its loads.
  Statistics statistics;
  int64_t loads = 0;
  double load_seconds = 0;
};

// The loaded models. A thread of its own loads and unloads them, one at a time and in the order of
// the requests, without the lock that requests for the other models take. Any thread may call any
// method.
class ModelPool {
  struct Entry;
  struct Release {
    ModelPool* pool;
    void operator()(Entry* entry) const { pool->release(*entry); }
  };

 public:
  using Clock = std::chrono::steady_clock;

  // Keeps a model loaded.
  class Lease {
   public:
    Engine& engine() const { return *entry_->engine; }

   private:
    friend class ModelPool;
    Lease(ModelPool& pool, Entry& entry) : entry_(&entry, {&pool}) {}
    std::unique_ptr<Entry, Release> entry_;
  };

  // `loading` has the device. `is_shared` if there can be more than one model.
  ModelPool(const EngineOptions& loading, const PoolOptions& options, bool is_shared);
  ~ModelPool();

  // For the only model: downloads and loads it on the caller's thread.
  ModelCard load_sole(const NamedModel& model);

  // Waits until the model is loaded. Throws an ApiError if it cannot be, and whatever
  // `keep_waiting` throws. `idle_seconds` replaces the server's own time until the next request,
  // and is negative for no limit.
  Lease acquire(const ModelCard& card, const KeepWaiting& keep_waiting,
                std::optional<double> idle_seconds = {});
  // Once its requests have ended. If it has none, this waits until it is gone.
  void unload_when_idle(const std::string& name);

  std::vector<ModelStatus> statuses() const;
  bool is_loaded(const std::string& name) const;
  // What a model has had, or else will have if it is loaded now. Reads no weights.
  int context_of(const ModelCard& card);
  // False from a failure of the device until a model has been loaded again.
  bool healthy() const;

  // From now on, acquire throws a 503.
  void begin_draining();
  // Ends the requests that are running, and those that wait for a model.
  void cancel_all();

 private:
  struct Entry {
    ModelStatus status;              // its statistics leave out those of `engine`
    std::unique_ptr<Engine> engine;  // null also while its cache is resized
    std::optional<ModelNeed> need;
    int planned_context = 0;       // for listings, until it is loaded
    int64_t full_cache_bytes = 0;  // as it was loaded
    Clock::time_point last_used;
    double idle_limit_seconds = -1;
  };
  struct Waiter {
    Entry* entry;
    ModelCard card;
    bool is_admitted = false;
    std::string failure;
  };
  using Lock = std::unique_lock<std::mutex>;

  void release(Entry& entry);

  // The caller holds the lock.
  Entry& entry_of(const ModelCard& card);
  bool is_open(const Entry& entry) const;
  bool may_unload() const { return is_shared_ || options_.idle_seconds > 0; }
  Clock::time_point expiry_of(const Entry& entry) const;
  std::vector<Entry*> loaded_by_age();
  int64_t held_bytes() const;
  void install(Entry& entry, std::unique_ptr<Engine> engine);
  std::unique_ptr<Engine> take_engine(Entry& entry);
  void admit_waiters();
  void refuse_waiters(const Entry& entry, const std::string& reason);

  // On the pool's thread, which drops the lock for anything slow. Those with a result return false
  // if there is nothing to do until something changes.
  void run();
  bool unload_expired(Lock& lock);
  bool serve_first_waiter(Lock& lock);
  bool make_room(Lock& lock, int64_t lacking_bytes, bool has_too_many);
  bool regrow_a_cache(Lock& lock);
  void load(Lock& lock, Entry& entry, int context);
  void resize_cache(Lock& lock, Entry& entry, int64_t bytes);
  void unload(Lock& lock, Entry& entry, std::string_view reason);

  const PoolOptions options_;
  const bool is_shared_;
  const size_t max_waiters_;
  const ModelLoader loader_;

  mutable std::mutex mutex_;
  std::condition_variable has_work_, has_answer_;
  std::map<std::string, Entry> entries_;  // none is ever erased
  std::list<Waiter*> waiters_;
  // A busy model that takes no new requests, so that it will come to rest and make room.
  Entry *closing_ = nullptr, *closing_for_ = nullptr;
  bool may_regrow_ = false, has_device_failed_ = false, is_draining_ = false;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace lanner
