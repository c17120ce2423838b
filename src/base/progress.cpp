#include "base/progress.h"

#include <algorithm>
#include <cstdio>

#include "base/error.h"
#include "base/log.h"
#include "base/os/console.h"

namespace lanner {
namespace {

constexpr int kBarCells = 20;
constexpr auto kRedrawInterval = std::chrono::milliseconds(100);

thread_local std::weak_ptr<std::function<void()>> this_threads_check;

}  // namespace

std::string format_bytes(int64_t bytes) {
  if (bytes < 1024) return str("{} B", bytes);
  double value = static_cast<double>(bytes) / 1024;
  std::string_view prefixes = "KMGTPE";
  for (; value >= 1024; value /= 1024) prefixes.remove_prefix(1);
  return str("{:.{}f} {}iB", value, value < 100 ? 1 : 0, prefixes.front());
}

ProgressCheck::ProgressCheck(std::function<void()> check)
    : check_(std::make_shared<std::function<void()>>(std::move(check))) {
  this_threads_check = check_;
}

Progress::Progress(std::string label, int64_t total_bytes, int64_t done_bytes)
    : check_(this_threads_check),
      label_(std::move(label)),
      total_bytes_(total_bytes),
      first_bytes_(done_bytes),
      done_bytes_(done_bytes) {
  std::ranges::replace_if(label_, [](unsigned char c) { return c < 0x20 || c == 0x7f; }, '?');
}

Progress::~Progress() { finish(); }

void Progress::advance(int64_t bytes) {
  if (const auto check = check_.lock()) (*check)();
  const std::lock_guard lock(mutex_);
  done_bytes_ += bytes;
  const auto now = Clock::now();
  if (state_ == State::Waiting) {
    started_ = now;
    state_ = is_terminal(stderr) ? State::Drawing : State::Finished;
    if (state_ == State::Finished) log_info(str("{} ({})", label_, format_bytes(total_bytes_)));
  }
  if (done_bytes_ >= total_bytes_) finish();
  if (state_ == State::Drawing && now - drawn_ >= kRedrawInterval) draw(now);
}

void Progress::draw(Clock::time_point now) {
  drawn_ = now;
  const double share = std::min(1.0, 1.0 * done_bytes_ / std::max<int64_t>(total_bytes_, 1));
  const double seconds = std::max(0.1, std::chrono::duration<double>(now - started_).count());
  const std::string figures =
      str(" [{:<{}}] {:3.0f}% of {}, {}/s", std::string(static_cast<int>(share * kBarCells), '='),
          kBarCells, share * 100, format_bytes(total_bytes_),
          format_bytes(static_cast<int64_t>((done_bytes_ - first_bytes_) / seconds)));
  // A line that wrapped could not be drawn over.
  const int columns = terminal_columns(stderr) - 1;
  const int label_columns = std::max<int>(0, columns - std::ssize(figures));
  const std::string line = (label_.substr(0, label_columns) + figures).substr(0, columns);
  write_unbuffered(stderr, str("\r{}\033[K", line));
}

void Progress::finish() {
  if (state_ == State::Drawing) {
    draw(Clock::now());
    write_unbuffered(stderr, "\n");
  }
  state_ = State::Finished;
}

}  // namespace lanner
