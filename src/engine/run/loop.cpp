// How requests enter and leave the Loop.

#include "engine/run/loop.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/os/machine.h"
#include "engine/request.h"

namespace lanner {
namespace {

// After memory has run out, the failed requests have this long to free some.
constexpr int kRestartAttempts = 500;
constexpr std::chrono::milliseconds kRestartPause{10};

}  // namespace

Loop::Loop(std::unique_ptr<Executor> executor, std::unique_ptr<Speculator> speculator,
           std::unique_ptr<ImageEncoder> encoder, const LoopOptions& options)
    : options_(options),
      scheduler_(options.scheduler),
      executor_(std::move(executor)),
      speculator_(std::move(speculator)),
      encoder_(std::move(encoder)),
      thread_([this] { run(); }) {}

Loop::~Loop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake();
  thread_.join();
}

void Loop::wake() noexcept {
  {
    const std::lock_guard lock(mutex_);
    has_mail_ = true;
  }
  work_.notify_one();
}

void Loop::submit(std::span<const std::shared_ptr<Job>> jobs) {
  CheckedRequest& request = *jobs.front()->request;
  // All that allocates comes before any change, so that a request is never taken in part.
  decltype(jobs_) added;
  for (const std::shared_ptr<Job>& job : jobs) added.emplace(job.get(), job);
  {
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    const bool is_new = request.id == 0;
    const int waiting = waiting_requests_ + unseen_requests_;
    if (is_new && draining_) fail<Overloaded>("the engine is shutting down");
    if (is_new && waiting >= options_.max_waiting) {
      fail<Overloaded>("the queue is full, with {} requests waiting; try again later", waiting);
    }
    if (const size_t most = inbox_.size() + jobs_.size() + jobs.size(); most > inbox_.capacity()) {
      jobs_.reserve(2 * most);
      inbox_.reserve(2 * most);
    }

    if (is_new) {
      request.id = ++last_request_id_;
      ++unseen_requests_;
      statistics_.requests += std::ssize(jobs);
    }
    jobs_.merge(added);
    for (const std::shared_ptr<Job>& job : jobs) {
      unseen_sequences_ += job->choices;
      job->is_in_inbox = true;
      inbox_.push_back(job);
    }
    has_mail_ = true;
  }
  work_.notify_one();
}

void Loop::revisit(Job& job) noexcept {
  {
    const std::lock_guard lock(mutex_);
    if (!jobs_.contains(&job) || std::exchange(job.is_in_inbox, true)) return;
    inbox_.push_back(job.shared_from_this());
    has_mail_ = true;
  }
  work_.notify_one();
}

bool Loop::drain(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  draining_ = true;
  return quiet_.wait_until(lock, deadline_after(timeout), [&] { return jobs_.empty(); });
}

void Loop::cancel_all() {
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [address, job] : jobs_) {
      job->mailbox.cancel();
      if (!std::exchange(job->is_in_inbox, true)) inbox_.push_back(job);
    }
    has_mail_ = true;
  }
  work_.notify_one();
}

bool Loop::healthy() const {
  const std::lock_guard lock(mutex_);
  return !failure_;
}

Statistics Loop::statistics() const {
  const std::lock_guard lock(mutex_);
  Statistics now = statistics_;
  now.waiting += unseen_sequences_;
  return now;
}

void Loop::when_idle(const std::function<void(Executor&, Clock::time_point)>& errand) {
  std::unique_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  std::future<void> done = errands_
                               .emplace_back([&] {
                                 if (failure_) std::rethrow_exception(failure_);
                                 errand(*executor_, step_ended_);
                               })
                               .get_future();
  lock.unlock();
  work_.notify_one();
  done.get();
}

void Loop::run() {
  ask_for_full_speed();
  try {
    for (bool idle = true;;) {
      try {
        if (!read_inbox(idle)) break;
        idle = !advance() && !(options_.keeper && options_.keeper->save_while_idle(scheduler_));
      } catch (const std::bad_alloc&) {
        start_afresh();
      }
    }
    while (steps_in_flight_ > 0) wait();
    while (options_.keeper && options_.keeper->save_while_idle(scheduler_)) {
    }
  } catch (const std::exception& error) {
    const std::string message = str("the device has failed: {}", error.what());
    log_error(message);
    const std::lock_guard lock(mutex_);
    failure_ = std::make_exception_ptr(Error(message));
    fail_jobs(failure_);
    for (std::packaged_task<void()>& errand : errands_) errand();
  }
}

// False when it is time to stop.
bool Loop::read_inbox(bool idle) {
  if (!idle && !has_mail_.load(std::memory_order_relaxed)) return true;
  std::unique_lock lock(mutex_);
  while (!has_mail_) {
    work_.wait(lock, [&] { return has_mail_ || !errands_.empty(); });
    if (has_mail_) break;  // errands wait until there is no work
    std::packaged_task<void()> errand = std::move(errands_.back());
    errands_.pop_back();
    lock.unlock();
    errand();
    lock.lock();
  }
  has_mail_ = false;
  for (const std::shared_ptr<Job>& job : inbox_) update(*job);
  inbox_.clear();
  unseen_requests_ = unseen_sequences_ = 0;
  refresh_statistics();
  return !stopping_;
}

// Memory ran out in the middle of a change to the scheduler or the speculator, so neither can be
// trusted. The device is sound, and a new scheduler starts with an empty cache.
void Loop::start_afresh() {
  log_error(speculator_
                ? "out of memory: the requests under way have failed, and drafts are now off"
                : "out of memory: the requests under way have failed");
  if (is_unsampled_) sample({});
  while (steps_in_flight_ > 0) wait();
  speculator_.reset();
  is_guessing_ = false;
  awaited_masks_.clear();
  restorable_.clear();
  {
    const std::lock_guard lock(mutex_);
    fail_jobs(std::current_exception());
  }
  wake();  // read_inbox may have been interrupted after it cleared the flag
  for (int attempt = 1;; ++attempt) {
    try {
      scheduler_ = Scheduler(options_.scheduler);
      return;
    } catch (const std::bad_alloc&) {
      if (attempt == kRestartAttempts) throw;
      std::this_thread::sleep_for(kRestartPause);
    }
  }
}

void Loop::update(Job& job) {
  job.is_in_inbox = false;
  if (!std::exchange(job.started, true)) {
    job.unfinished = job.choices;
    for (Generation& generation : job.generations) {
      generation.spec.request = job.request->id;
      generation.sequence = &scheduler_.add(std::move(generation.spec), &generation);
      if (options_.scheduler.prefix_cache) scores_.follow(generation);
    }
    if (job.stored.pages > 0) restorable_.push_back(job.shared_from_this());
  }
  if (job.mailbox.state() != Mailbox::State::Open) abandon(job);
  for (Generation& generation : job.generations) {
    if (generation.sequence) generation.sequence->horizon = job.horizon;
  }
}

void Loop::end(Generation& generation) {
  if (speculator_) speculator_->forget(*generation.sequence);
  scores_.forget(generation);
  if (options_.keeper) options_.keeper->note_end(*generation.sequence, scheduler_.cache());
  scheduler_.remove(*std::exchange(generation.sequence, nullptr));
  if (--generation.job->unfinished > 0) return;
  // The job must outlive this turn of the loop: the executor may be about to read its masks, and
  // the caller may be going through its generations.
  ended_.push_back(jobs_.at(generation.job));
  jobs_.erase(generation.job);
  if (jobs_.empty()) quiet_.notify_all();
}

void Loop::abandon(Job& job) {
  for (Generation& generation : job.generations) {
    if (generation.sequence) end(generation);
  }
}

// Fails and forgets every job, without touching the scheduler.
void Loop::fail_jobs(const std::exception_ptr& failure) {
  for (const auto& [address, job] : jobs_) {
    job->mailbox.fail(failure);
    for (Generation& generation : job->generations) generation.sequence = nullptr;
  }
  scores_.forget_all();
  jobs_.clear();
  inbox_.clear();
  statistics_.running = statistics_.waiting = 0;
  statistics_.kv_usage = 0;
  waiting_requests_ = unseen_requests_ = unseen_sequences_ = 0;
  quiet_.notify_all();
}

void Loop::refresh_statistics() {
  statistics_.running = scheduler_.running();
  statistics_.waiting = scheduler_.waiting();
  statistics_.preemptions = scheduler_.preemptions();
  statistics_.kv_usage = scheduler_.cache().usage();
  waiting_requests_ = scheduler_.waiting_requests();
}

}  // namespace lanner
