#include "engine/stream.h"

#include <utility>

#include "engine/run/stream_reader.h"

namespace lanner {

std::string_view finish_reason_name(FinishReason reason) {
  constexpr std::string_view kNames[] = {"stop", "length", "tool_calls", "cancelled"};
  return kNames[static_cast<size_t>(reason)];
}

void Completion::add(Event event) {
  if (std::ssize(choices) <= event.choice) choices.resize(event.choice + 1);
  Choice& choice = choices[event.choice];
  switch (event.kind) {
    case Event::Kind::PromptToken: prompt.push_back(std::move(event.token)); break;
    case Event::Kind::OutputToken: choice.tokens.push_back(std::move(event.token)); break;
    case Event::Kind::Text: choice.text += event.text; break;
    case Event::Kind::Reasoning: choice.reasoning += event.text; break;
    case Event::Kind::ToolCall: choice.tool_calls.push_back({.name = std::move(event.text)}); break;
    case Event::Kind::Arguments: choice.tool_calls[event.call].arguments += event.text; break;
    case Event::Kind::Finish:
      choice.reason = event.reason;
      choice.stop_string = std::move(event.text);
      break;
  }
}

Stream::Reader::Reader(Loop& running_on, std::shared_ptr<Job> submitted)
    : loop(running_on),
      job(std::move(submitted)),
      unfinished(job->choices),
      has_finished_(job->choices) {}

Stream::Reader::~Reader() {
  if (unfinished > 0) cancel();
}

void Stream::Reader::cancel() {
  job->mailbox.cancel();
  loop.revisit(*job);
}

std::vector<Event> Stream::Reader::poll(Clock::time_point deadline) {
  std::vector<Event> events;
  if (unfinished == 0) return events;
  const Mailbox::State state = job->mailbox.take(events, deadline);
  for (const Event& event : events) count(event);

  if (state == Mailbox::State::Failed && events.empty()) job->mailbox.rethrow_failure();
  for (int choice = 0; state == Mailbox::State::Cancelled && choice < job->choices; ++choice) {
    if (has_finished_[choice]) continue;
    events.push_back(
        {.kind = Event::Kind::Finish, .choice = choice, .reason = FinishReason::Cancelled});
    count(events.back());
  }
  if (job->rows_ahead > 0 && job->horizon != kNoHorizon) {
    const int horizon = scored_tokens_ + job->rows_ahead;
    job->horizon = horizon < std::ssize(job->prompt) ? horizon : kNoHorizon;
    loop.revisit(*job);
  }
  return events;
}

void Stream::Reader::count(const Event& event) {
  scored_tokens_ += event.kind == Event::Kind::PromptToken;
  output_tokens += event.kind == Event::Kind::OutputToken;
  reasoning_tokens += event.is_reasoning;
  if (event.kind != Event::Kind::Finish) return;
  has_finished_[event.choice] = true;
  --unfinished;
}

Stream::Stream(std::unique_ptr<Reader> reader) : reader_(std::move(reader)) {}
Stream::Stream(Stream&&) noexcept = default;
Stream& Stream::operator=(Stream&&) noexcept = default;
Stream::~Stream() = default;

std::vector<Event> Stream::poll(std::chrono::milliseconds timeout) {
  return reader_->poll(deadline_after(timeout));
}

bool Stream::finished() const { return reader_->unfinished == 0; }

Completion Stream::collect() {
  Completion completion{.choices = std::vector<Choice>(reader_->job->choices)};
  while (!finished()) {
    for (Event& event : poll(std::chrono::hours(1))) completion.add(std::move(event));
  }
  return completion;
}

void Stream::cancel() { reader_->cancel(); }

std::span<const Token> Stream::prompt() const { return reader_->job->prompt; }

Usage Stream::usage() const {
  const Job& job = *reader_->job;
  return {.prompt_tokens = static_cast<int>(job.prompt.size()),
          .cached_tokens = job.cached_tokens,
          .output_tokens = reader_->output_tokens,
          .reasoning_tokens = reader_->reasoning_tokens,
          .drafted_tokens = job.drafted_tokens,
          .accepted_tokens = job.accepted_tokens,
          .seconds_to_first_token = job.seconds_to_first_token,
          .seconds_to_last_token = job.seconds_to_last_token,
          .seconds_queued = job.seconds_queued};
}

}  // namespace lanner
