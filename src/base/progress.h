#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

namespace lanner {

// "1.5 GiB", "270 MiB".
std::string format_bytes(int64_t bytes);

// While this lives, each Progress that its thread makes calls `check` as it advances, on any
// thread. By throwing, `check` abandons the work.
class ProgressCheck {
 public:
  explicit ProgressCheck(std::function<void()> check);

 private:
  std::shared_ptr<std::function<void()>> check_;
};

// A bar of bytes done, on standard error. Where that is no terminal, it is one line at the start.
// Nothing is shown before the first advance, and any thread may advance it.
class Progress {
 public:
  // `done_bytes` were done earlier, and do not count towards the speed.
  Progress(std::string label, int64_t total_bytes, int64_t done_bytes = 0);
  ~Progress();

  void advance(int64_t bytes);

 private:
  using Clock = std::chrono::steady_clock;
  void draw(Clock::time_point now);
  void finish();

  std::weak_ptr<std::function<void()>> check_;
  std::mutex mutex_;
  std::string label_;
  int64_t total_bytes_, first_bytes_, done_bytes_;
  Clock::time_point started_, drawn_;
  enum class State : uint8_t { Waiting, Drawing, Finished } state_ = State::Waiting;
};

}  // namespace lanner
