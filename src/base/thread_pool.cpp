#include "base/thread_pool.h"

#include <chrono>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/os/machine.h"

namespace lanner {
namespace {

// Long enough to bridge the host's work between two steps, since waking takes about 50 us.
constexpr std::chrono::microseconds kSpinForWork(400);
// A task this late has probably lost its core. Sleeping offers it ours.
constexpr std::chrono::microseconds kSpinForStraggler(200);
constexpr uint64_t kOneFromEnd = uint64_t{1} << 32;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns the first value that is `wanted`.
template <class Wanted>
int await(const std::atomic<int>& word, std::chrono::microseconds spin, Wanted wanted) {
  const auto deadline = std::chrono::steady_clock::now() + spin;
  for (unsigned polls = 1;; ++polls) {
    const int value = word.load(std::memory_order_acquire);
    if (wanted(value)) return value;
    if (polls % 128 != 0) {
      relax();
    } else if (std::chrono::steady_clock::now() > deadline) {
      word.wait(value, std::memory_order_acquire);
      --polls;
    }
  }
}

// Returns a task, or -1 if the range is empty.
int claim(std::atomic<uint64_t>& range, bool from_front) {
  uint64_t seen = range.load(std::memory_order_relaxed);
  while (true) {
    const auto next = static_cast<int>(seen & 0xffffffff), end = static_cast<int>(seen >> 32);
    if (next == end) return -1;
    if (range.compare_exchange_weak(seen, from_front ? seen + 1 : seen - kOneFromEnd,
                                    std::memory_order_acquire, std::memory_order_relaxed)) {
      return from_front ? next : end - 1;
    }
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads > 0 ? threads : usable_cores()) {
  try {
    for (int thread = 1; thread < this->threads(); ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}", this->threads(), error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++loops_;
  loops_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int tasks, const void* context, Call call) {
  const std::lock_guard lock(turn_);
  if (tasks <= 1 || workers_.empty()) {
    for (int task = 0; task < tasks; ++task) call(context, task, 0);
    return;
  }
  context_ = context;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const auto boundary = [&](uint64_t share) {
    return (share * tasks + shares_.size() - 1) / shares_.size();
  };
  for (size_t share = 0; share < shares_.size(); ++share) {
    shares_[share].range.store(boundary(share) | boundary(share + 1) << 32,
                               std::memory_order_release);
  }
  ++loops_;
  loops_.notify_all();
  work(0);
  await(unfinished_, kSpinForStraggler, [](int left) { return left == 0; });
  if (failed_.load(std::memory_order_relaxed)) {
    failed_ = false;
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

// A loop cannot end while a claimed task is unreported, so a thread that comes late either finds
// nothing or joins the current loop.
void ThreadPool::work(int thread) {
  for (int step = 0; step < threads(); ++step) {
    std::atomic<uint64_t>& range = shares_[(thread + step) % threads()].range;
    int done = 0;
    for (int task = 0; (task = claim(range, step == 0)) >= 0; ++done) execute(task, thread);
    if (done > 0 && unfinished_.fetch_sub(done) == done) return unfinished_.notify_one();
    if (unfinished_.load(std::memory_order_relaxed) == 0) return;
  }
}

void ThreadPool::execute(int task, int thread) {
  if (failed_.load(std::memory_order_relaxed)) return;
  try {
    call_(context_, task, thread);
  } catch (...) {
    if (!failed_.exchange(true)) error_ = std::current_exception();
  }
}

void ThreadPool::serve(int thread) {
  ask_for_full_speed();
  for (int seen = 0;;) {
    seen = await(loops_, kSpinForWork, [seen](int loops) { return loops != seen; });
    if (stopping_) return;
    work(thread);
  }
}

}  // namespace lanner
