#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <unordered_map>
#include <vector>

#include "engine/images/image_encoder.h"
#include "engine/run/job.h"
#include "engine/run/mask_workers.h"
#include "engine/run/score_cache.h"
#include "engine/statistics.h"
#include "scheduler/scheduler.h"
#include "speculation/speculator.h"

namespace lanner {

struct LoopOptions {
  SchedulerOptions scheduler;
  int max_waiting;  // requests that have nothing running
  // Keeps two steps in flight. Where the host itself computes, that would only delay each token.
  bool overlap;
  PrefixKeeper* keeper = nullptr;  // it outlives the loop
};

// The one thread that drives the scheduler and the executor. Any thread may call any method.
//
// An exception in one request's work fails that request. If the scheduler itself runs out of
// memory, the requests under way fail and the loop goes on. Only the device's failure ends it.
class Loop {
 public:
  // The speculator and the encoder may be null.
  Loop(std::unique_ptr<Executor> executor, std::unique_ptr<Speculator> speculator,
       std::unique_ptr<ImageEncoder> encoder, const LoopOptions& options);
  ~Loop();

  // Takes all these jobs of one request, or throws and takes none. Further jobs of a request that
  // was accepted are never refused as Overloaded.
  void submit(std::span<const std::shared_ptr<Job>> jobs);
  // The job was cancelled, or its horizon has moved.
  void revisit(Job& job) noexcept;

  // As in Engine.
  bool drain(std::chrono::milliseconds timeout);
  void cancel_all();
  bool healthy() const;
  Statistics statistics() const;

  // For benchmarks: waits until nothing can run, then calls `errand` on the loop's thread, with the
  // time at which the last step ended.
  void when_idle(const std::function<void(Executor&, Clock::time_point)>& errand);
  // For those errands alone. Null for a model with no tower.
  ImageEncoder* encoder() { return encoder_.get(); }

 private:
  // loop.cpp: requests coming and going. From update() on, the caller holds the mutex.
  void run();
  void wake() noexcept;
  bool read_inbox(bool idle);
  void start_afresh();
  void update(Job& job);
  void end(Generation& generation);
  void abandon(Job& job);
  void fail_jobs(const std::exception_ptr& failure);
  void refresh_statistics();

  // loop_steps.cpp: running a step.
  bool advance();
  void restore_prefixes();
  void speculate();
  void start_guesses();
  void collect_guesses();
  void prepare_masks();
  Generation* masked_generation(const StepOutput& output) const;
  void sample_with_masks(const Step& step);
  void order_masks(Generation& generation);
  void collect_masks();
  void fail_job(Job& job);
  void start_step(const Step& step);
  void sample(std::span<const TokenMask> masks);
  const StepResult& wait();
  void complete_step();
  bool deliver(Generation& generation, const Outcome& outcome, const StepResult& result);
  void count_prompt(Generation& generation);
  void count_token(Generation& generation, const Outcome& outcome);

  // loop_images.cpp
  bool feed_images();

  // The loop's own. Steps live in the scheduler, so it must outlast the executor.
  LoopOptions options_;
  Scheduler scheduler_;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<Speculator> speculator_;
  ScoreCache scores_;
  bool is_unsampled_ = false;  // a step is submitted, and waits for its masks
  int steps_in_flight_ = 0;    // sampled, and not yet awaited
  bool is_guessing_ = false;   // one of those is a draft head's
  int64_t image_tickets_ = 0;
  Clock::time_point step_began_, step_ended_;
  std::vector<TokenMask> masks_;
  std::vector<Generation*> awaited_masks_;
  std::vector<std::shared_ptr<Job>> ended_;
  std::vector<std::shared_ptr<Job>>
      restorable_;  // they have a stored prefix, and have yet to start

  // The loop holds this while it hands out tokens, so statistics never lag behind a stream.
  mutable std::mutex mutex_;
  std::condition_variable work_, quiet_;
  std::atomic<bool> has_mail_ = false;
  std::unordered_map<Job*, std::shared_ptr<Job>> jobs_;  // unfinished
  // Jobs to start or to revisit, each at most once. It always has the capacity for all of jobs_.
  std::vector<std::shared_ptr<Job>> inbox_;
  std::vector<std::packaged_task<void()>> errands_;
  Statistics statistics_;
  int64_t last_request_id_ = 0;
  int waiting_requests_ = 0;                        // in the scheduler
  int unseen_requests_ = 0, unseen_sequences_ = 0;  // in the inbox
  bool draining_ = false, stopping_ = false;
  std::exception_ptr failure_;

  MaskWorkers mask_workers_{[this] { wake(); }};
  std::unique_ptr<ImageEncoder> encoder_;  // its thread calls wake() too
  std::thread thread_;
};

}  // namespace lanner
