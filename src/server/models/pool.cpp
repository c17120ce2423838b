// What requests do with the pool. pool_thread.cpp loads and unloads.

#include "server/models/pool.h"

#include <algorithm>

#include "base/log.h"
#include "hub/hub.h"
#include "server/api_error.h"

namespace lanner {
namespace {

constexpr std::chrono::milliseconds kWaiterCheckInterval{100};
constexpr double kLongestIdleSeconds = 1e9;  // the clock could overflow beyond it

void add_counts(LatencyHistogram& sum, const LatencyHistogram& more) {
  for (size_t i = 0; i < sum.counts.size(); ++i) sum.counts[i] += more.counts[i];
  sum.sum_seconds += more.sum_seconds;
}

// What is under way now, with the counts of both.
Statistics with_earlier_counts(Statistics now, const Statistics& earlier) {
  for (const auto count :
       {&Statistics::requests, &Statistics::steps, &Statistics::preemptions,
        &Statistics::prompt_tokens, &Statistics::cached_tokens, &Statistics::output_tokens,
        &Statistics::drafts, &Statistics::drafted_tokens, &Statistics::accepted_tokens}) {
    now.*count += earlier.*count;
  }
  add_counts(now.first_token, earlier.first_token);
  add_counts(now.between_tokens, earlier.between_tokens);
  return now;
}

}  // namespace

ModelPool::ModelPool(const EngineOptions& loading, const PoolOptions& options, bool is_shared)
    : options_(options),
      is_shared_(is_shared),
      max_waiters_(loading.max_waiting),
      loader_(loading, options.memory_bytes, is_shared) {
  if (may_unload()) thread_ = std::thread([this] { run(); });
}

ModelPool::~ModelPool() {
  cancel_all();
  if (thread_.joinable()) thread_.join();
}

ModelCard ModelPool::load_sole(const NamedModel& model) {
  const Clock::time_point began = Clock::now();
  ModelCard card{model.name, with_adapters_located(model.options)};
  std::unique_ptr<Engine> engine = loader_.load(card.options, 0);
  card.options.model = locate_model_offline(model.options.model).string();
  card.summary = summarize_model(engine->model(), card.options.model);

  const Lock lock(mutex_);
  Entry& entry = entries_[card.name];
  entry.status = {.card = card,
                  .loads = 1,
                  .load_seconds = std::chrono::duration<double>(Clock::now() - began).count()};
  entry.last_used = Clock::now();
  if (options_.idle_seconds > 0) entry.idle_limit_seconds = options_.idle_seconds;
  install(entry, std::move(engine));
  has_work_.notify_one();
  return card;
}

ModelPool::Lease ModelPool::acquire(const ModelCard& card, const KeepWaiting& keep_waiting,
                                    std::optional<double> idle_seconds) {
  Lock lock(mutex_);
  if (is_draining_) throw ApiError(503, "the server is shutting down");
  Entry& entry = entry_of(card);
  const auto lease = [&] {
    entry.last_used = Clock::now();
    entry.idle_limit_seconds = options_.idle_seconds > 0 ? options_.idle_seconds : -1;
    if (idle_seconds && may_unload()) entry.idle_limit_seconds = *idle_seconds;
    lock.unlock();
    return Lease(*this, entry);
  };
  if (is_open(entry)) {
    ++entry.status.requests;
    return lease();
  }
  if (waiters_.size() >= max_waiters_) {
    throw ApiError(
        503, str("{} requests are waiting for models to load; try again later", waiters_.size()));
  }

  Waiter waiter{&entry, card};
  waiters_.push_back(&waiter);
  has_work_.notify_one();
  const auto is_answered = [&] {
    return waiter.is_admitted || !waiter.failure.empty() || is_stopping_;
  };
  try {
    do {
      lock.unlock();
      if (!keep_waiting()) throw Cancelled("the request was cancelled");
      lock.lock();
    } while (!has_answer_.wait_for(lock, kWaiterCheckInterval, is_answered));
    if (!waiter.failure.empty()) throw ApiError(500, waiter.failure);
    if (!waiter.is_admitted) throw Cancelled("the request was cancelled");
  } catch (...) {
    if (!lock.owns_lock()) lock.lock();
    waiters_.remove(&waiter);
    entry.status.requests -= waiter.is_admitted;
    has_work_.notify_one();
    throw;
  }
  return lease();
}

void ModelPool::release(Entry& entry) {
  const Lock lock(mutex_);
  entry.last_used = Clock::now();
  if (--entry.status.requests == 0) has_work_.notify_one();
}

void ModelPool::unload_when_idle(const std::string& name) {
  Lock lock(mutex_);
  const auto found = entries_.find(name);
  if (found == entries_.end() || !may_unload()) return;
  Entry& entry = found->second;
  entry.idle_limit_seconds = 0;
  has_work_.notify_one();
  // The pool's thread may be busy with a long load.
  has_answer_.wait_for(lock, std::chrono::seconds(10), [&] {
    return !entry.status.is_loaded || entry.status.requests > 0 || entry.idle_limit_seconds != 0;
  });
}

std::vector<ModelStatus> ModelPool::statuses() const {
  const Lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  std::vector<ModelStatus> statuses;
  for (const auto& [name, entry] : entries_) {
    ModelStatus& status = statuses.emplace_back(entry.status);
    status.statistics = with_earlier_counts(
        entry.engine ? entry.engine->statistics() : Statistics{}, entry.status.statistics);
    status.statistics.waiting +=
        static_cast<int>(std::ranges::count(waiters_, &entry, &Waiter::entry));
    if (status.requests == 0) {
      status.idle_seconds = std::chrono::duration<double>(now - entry.last_used).count();
    }
    if (entry.idle_limit_seconds >= 0 && entry.idle_limit_seconds <= kLongestIdleSeconds) {
      status.seconds_left = entry.idle_limit_seconds - status.idle_seconds;
    }
  }
  return statuses;
}

bool ModelPool::is_loaded(const std::string& name) const {
  const Lock lock(mutex_);
  return entries_.contains(name) && entries_.at(name).status.is_loaded;
}

int ModelPool::context_of(const ModelCard& card) {
  Lock lock(mutex_);
  Entry& entry = entry_of(card);
  if (entry.status.loads > 0) return entry.status.memory.limits.context;
  if (entry.planned_context > 0) return entry.planned_context;
  lock.unlock();
  int context = card.options.context > 0 ? card.options.context : card.summary.context_length;
  try {
    context = loader_.need_of(card.options, loader_.first_free_bytes()).context;
  } catch (const Error& error) {
    log_warning(str("requests for {} will fail: {}", card.name, error.what()));
  }
  lock.lock();
  return entry.planned_context = context;
}

bool ModelPool::healthy() const {
  const Lock lock(mutex_);
  return !has_device_failed_ && std::ranges::all_of(entries_, [](const auto& named) {
    return !named.second.engine || named.second.engine->healthy();
  });
}

void ModelPool::begin_draining() {
  const Lock lock(mutex_);
  is_draining_ = true;
}

void ModelPool::cancel_all() {
  const Lock lock(mutex_);
  is_draining_ = is_stopping_ = true;
  for (auto& [name, entry] : entries_) {
    if (!entry.engine) continue;
    entry.engine->drain(std::chrono::milliseconds(0));
    entry.engine->cancel_all();
  }
  has_work_.notify_one();
  has_answer_.notify_all();
}

ModelPool::Entry& ModelPool::entry_of(const ModelCard& card) {
  const auto [place, is_new] = entries_.try_emplace(card.name);
  if (is_new) place->second.status.card = card;
  return place->second;
}

// A sole model that has failed stays, and says so to each request. Another is loaded again.
bool ModelPool::is_open(const Entry& entry) const {
  return entry.engine && &entry != closing_ && (!is_shared_ || entry.engine->healthy());
}

ModelPool::Clock::time_point ModelPool::expiry_of(const Entry& entry) const {
  const double seconds = entry.idle_limit_seconds;
  if (!entry.engine || entry.status.requests > 0 || seconds < 0 || seconds > kLongestIdleSeconds) {
    return Clock::time_point::max();
  }
  return entry.last_used +
         std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

void ModelPool::install(Entry& entry, std::unique_ptr<Engine> engine) {
  entry.status.device = engine->device();
  entry.status.memory = engine->memory();
  entry.status.is_loaded = true;
  entry.engine = std::move(engine);
}

std::unique_ptr<Engine> ModelPool::take_engine(Entry& entry) {
  entry.status.statistics =
      with_earlier_counts(entry.engine->statistics(), entry.status.statistics);
  return std::move(entry.engine);
}

}  // namespace lanner
