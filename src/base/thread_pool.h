#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace lanner {

// Persistent threads for loops that may last only microseconds. Each thread starts on its own
// contiguous share of the tasks, then takes from the end of the others'. A loop ends when its tasks
// are done, not when every thread has reported, so a thread that has lost its core delays nothing
// but the task in its hands. Threads spin briefly between loops, and then sleep.
class ThreadPool {
 public:
  // `threads` counts the caller; 0 stands for the cores that the process may use.
  explicit ThreadPool(int threads = 0);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) for each task under `tasks`, with `thread` under threads(). If a task
  // throws, those not yet started are skipped and the first exception is rethrown here. Callers on
  // different threads take turns; a task must not start a loop on its own pool.
  template <class Body>
  void for_each(int tasks, const Body& body) {
    run(tasks, &body, [](const void* context, int task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* context, int task, int thread);

  // The next task in the low half and the end in the high half, so that one exchange claims a task.
  struct alignas(64) Share {
    std::atomic<uint64_t> range = 0;
  };

  void run(int tasks, const void* context, Call call);
  void work(int thread);
  void execute(int task, int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex turn_;
  std::exception_ptr error_;
  alignas(64) std::atomic<int> loops_ = 0;
  const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> failed_ = false, stopping_ = false;
  alignas(64) std::atomic<int> unfinished_ = 0;
};

}  // namespace lanner
