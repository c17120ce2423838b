#include "server/calls/exchange.h"

#include <algorithm>

namespace lanner {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kClientCheckInterval = 100ms;
constexpr auto kKeepAliveInterval = 3s;

}  // namespace

Exchange::Exchange(Engine& engine, Translation translation)
    : reply_(std::move(translation.reply)),
      choices_per_stream_(translation.request.choices),
      streams_(engine.submit(std::move(translation.request), std::move(translation.prompts))) {}

bool Exchange::run(const std::function<bool()>& client_left, const HttpWriter& write) {
  Clock::time_point written = Clock::now(), checked = written;
  const auto flush = [&] {
    if (!reply_->streamed()) return true;
    if (Clock::now() - written >= kKeepAliveInterval) reply_->keep_alive();
    const std::string bytes = reply_->take();
    if (bytes.empty()) return true;
    written = Clock::now();
    return write(bytes);
  };

  reply_->begin(streams_);
  do {
    if (!flush()) return false;
    if (Clock::now() - checked >= kClientCheckInterval) {
      if (client_left()) return false;
      checked = Clock::now();
    }
  } while (forward_events());
  reply_->end(usage());
  written = Clock::now();  // nothing may follow the last event
  return flush();
}

// Waits on the first unfinished stream, and looks in on the others. False once all have finished.
bool Exchange::forward_events() {
  auto timeout = kClientCheckInterval;
  for (int i = 0; i < std::ssize(streams_); ++i) {
    if (streams_[i].finished()) continue;
    for (Event& event : streams_[i].poll(std::exchange(timeout, 0ms))) {
      if (event.kind == Event::Kind::Finish && event.reason == FinishReason::Cancelled) {
        throw ApiError(503, "the server shut down before the answer was complete");
      }
      if (event.kind == Event::Kind::Finish) finish_reasons_.push_back(event.reason);
      event.choice += i * choices_per_stream_;
      reply_->add(std::move(event));
    }
  }
  if (std::ranges::all_of(streams_, &Stream::finished)) return false;
  if (!reply_->is_complete()) return true;
  for (Stream& stream : streams_) stream.cancel();
  finish_reasons_.push_back(FinishReason::Stop);
  return false;
}

Usage Exchange::usage() const {
  Usage total = {.seconds_to_first_token = streams_[0].usage().seconds_to_first_token,
                 .seconds_queued = streams_[0].usage().seconds_queued};
  for (const Stream& stream : streams_) {
    const Usage usage = stream.usage();
    total.prompt_tokens += usage.prompt_tokens;
    total.cached_tokens += usage.cached_tokens;
    total.output_tokens += usage.output_tokens;
    total.reasoning_tokens += usage.reasoning_tokens;
    total.seconds_to_last_token =
        std::max(total.seconds_to_last_token, usage.seconds_to_last_token);
  }
  return total;
}

}  // namespace lanner
