#include "base/thread_pool.h"

#include <gtest/gtest.h>

#include "base/error.h"

namespace lanner {
namespace {

TEST(ThreadPool, RunsEachTaskOnce) {
  for (const int threads : {1, 3, 64}) {
    ThreadPool pool(threads);
    for (int tasks = 0; tasks < 200; tasks += 7) {
      std::vector<int> runs(tasks), by_thread(threads);
      pool.for_each(tasks, [&](int task, int thread) {
        ++runs[task];
        ++by_thread.at(thread);
      });
      EXPECT_EQ(runs, std::vector<int>(tasks, 1));
    }
  }
}

TEST(ThreadPool, OthersTakeOverTheShareOfAStalledThread) {
  ThreadPool pool(2);
  std::atomic<int> done = 0;
  pool.for_each(100, [&](int task, int) {
    while (task == 0 && done < 99) std::this_thread::yield();
    ++done;
  });
  EXPECT_EQ(done, 100);
}

TEST(ThreadPool, RethrowsAndCarriesOn) {
  ThreadPool pool(3);
  const auto throw_once = [](int task, int) {
    if (task == 17) fail("task {} failed", task);
  };
  EXPECT_THROW(pool.for_each(50, throw_once), Error);
  std::atomic<int> done = 0;
  pool.for_each(50, [&](int, int) { ++done; });
  EXPECT_EQ(done, 50);
}

}  // namespace
}  // namespace lanner
