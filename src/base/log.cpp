#include "base/log.h"

#include <spdlog/async_logger.h>
#include <spdlog/details/null_mutex.h>
#include <spdlog/details/thread_pool.h>
#include <spdlog/sinks/base_sink.h>

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "base/error.h"
#include "base/json.h"
#include "base/log_format.h"
#include "base/os/console.h"

namespace lanner {
namespace {

constexpr size_t kQueuedLines = 4096;
constexpr std::chrono::seconds kFlushPatience{1};
constexpr const char* kTimedPattern = "%Y-%m-%dT%H:%M:%S.%eZ %l: %v";
constexpr const char* kJsonPattern = R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l",%v})";

std::atomic<LogFormat> line_format = LogFormat::Text;

// What takes the place of %v in kJsonPattern.
std::string json_members(std::string_view message, const Json* fields = nullptr) {
  Json members = {{"message", message}};
  if (fields) members.update(*fields);
  const std::string object = dump_json(members);
  return object.substr(1, object.size() - 2);
}

// The queue and its thread. spdlog's own sink for standard error would hold the lock of `stderr`
// while it is blocked, and so block every other user of that stream.
class QueuedLines final : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  // Never destroyed, since that would wait for a thread that may be blocked for good.
  static QueuedLines& instance() {
    static auto* const lines = new QueuedLines;
    return *lines;
  }

  void add(LogLevel level, std::string_view line) {
    logger_->log(level == LogLevel::Info      ? spdlog::level::info
                 : level == LogLevel::Warning ? spdlog::level::warn
                                              : spdlog::level::err,
                 line);
  }

  void wait_until_written() {
    std::unique_lock lock(flush_mutex_);
    const int64_t wanted = ++flushes_asked_;
    logger_->flush();
    flushed_.wait_for(lock, kFlushPatience, [&] { return flushes_done_ >= wanted; });
  }

 private:
  QueuedLines() {
    logger_->set_pattern(line_format == LogFormat::Text ? kTimedPattern : kJsonPattern,
                         spdlog::pattern_time_type::utc);
  }

  void sink_it_(const spdlog::details::log_msg& message) override {
    if (const size_t dropped = queue_->overrun_counter(); dropped > reported_drops_) {
      std::string note = str("{} lines were dropped, since nobody was reading them",
                             dropped - std::exchange(reported_drops_, dropped));
      if (line_format == LogFormat::JsonLines) note = json_members(note);
      write_line({message.time, {}, "", spdlog::level::warn, note});
    }
    write_line(message);
  }

  void write_line(const spdlog::details::log_msg& message) {
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    write_unbuffered(stderr, {line.data(), line.size()});
  }

  void flush_() override {
    const std::lock_guard lock(flush_mutex_);
    ++flushes_done_;
    flushed_.notify_all();
  }

  std::mutex flush_mutex_;
  std::condition_variable flushed_;
  int64_t flushes_asked_ = 0, flushes_done_ = 0;
  size_t reported_drops_ = 0;
  std::shared_ptr<spdlog::details::thread_pool> queue_ =
      std::make_shared<spdlog::details::thread_pool>(kQueuedLines, 1);
  std::shared_ptr<spdlog::logger> logger_ =
      std::make_shared<spdlog::async_logger>("", spdlog::sink_ptr(this, [](auto*) {}), queue_,
                                             spdlog::async_overflow_policy::overrun_oldest);
};

std::atomic<LogLevel> least_level = LogLevel::Info;
std::atomic<QueuedLines*> queued_lines = nullptr;
std::recursive_mutex callback_mutex;  // a callback may call the library, which may log
LogCallback* log_callback = nullptr;  // not destroyed at exit, when other threads may still log

std::string with_controls_escaped(std::string_view message) {
  std::string line;
  for (const unsigned char c : message) {
    line += c < 0x20 || c == 0x7f ? str("\\x{:02x}", c) : std::string(1, static_cast<char>(c));
  }
  return line;
}

bool pass_to_callback(LogLevel level, std::string_view line) {
  const std::lock_guard lock(callback_mutex);
  if (!log_callback) return false;
  const LogCallback callback = *log_callback;  // it may replace itself
  callback(level, line);
  return true;
}

void log_line(LogLevel level, std::string_view message, const Json* fields = nullptr) noexcept try {
  if (level < least_level) return;
  const std::string line = with_controls_escaped(message);
  if (pass_to_callback(level, line)) return;
  if (QueuedLines* queue = queued_lines) {
    return queue->add(level, line_format == LogFormat::Text ? line : json_members(line, fields));
  }
  const char* prefix = level == LogLevel::Info      ? ""
                       : level == LogLevel::Warning ? "warning: "
                                                    : "error: ";
  write_unbuffered(stderr, str("{}{}\n", prefix, line));
} catch (...) {  // Out of memory, or a callback's fault: losing the line is the least harm.
}

}  // namespace

void log_info(std::string_view message) noexcept { log_line(LogLevel::Info, message); }
void log_warning(std::string_view message) noexcept { log_line(LogLevel::Warning, message); }
void log_error(std::string_view message) noexcept { log_line(LogLevel::Error, message); }

void log_with_fields(LogLevel level, std::string_view message, const Json& fields) noexcept {
  log_line(level, message, &fields);
}

void set_log_format(LogFormat format) { line_format = format; }

void set_log_level(LogLevel least) { least_level = least; }

void set_log_callback(LogCallback callback) {
  const std::lock_guard lock(callback_mutex);
  delete std::exchange(log_callback, callback ? new LogCallback(std::move(callback)) : nullptr);
}

BackgroundLog::BackgroundLog() { queued_lines = &QueuedLines::instance(); }

BackgroundLog::~BackgroundLog() {
  flush_log();
  queued_lines = nullptr;
}

void flush_log() noexcept {
  if (QueuedLines* queue = queued_lines) queue->wait_until_written();
}

}  // namespace lanner
