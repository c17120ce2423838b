#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "engine/images/image_tiler.h"
#include "engine/load/model_text.h"
#include "engine/run/generation.h"
#include "engine/run/memory_budget.h"
#include "engine/stored/prefix_keeper.h"

namespace lanner {

// What all the jobs of one request share. Once the loop has seen it, only the loop changes it.
struct CheckedRequest {
  explicit CheckedRequest(MemoryBudget& budget) : memory(budget) { budget.refresh(); }

  // Counts what the grammar has grown by, and throws as MemoryLease::spend does.
  void count_grammar_bytes() {
    const auto bytes = std::max(static_cast<int64_t>(grammar->bytes()), grammar_bytes);
    memory.spend(bytes - std::exchange(grammar_bytes, bytes));
  }

  int64_t id = 0;  // given by Loop::submit
  MemoryLease memory;
  int64_t token_bytes = 0,
          grammar_bytes = 0;  // counted for each sample, and so far for the grammar

  std::vector<Token> end_tokens;
  std::optional<int> reasoning_budget;
  bool starts_text = false;  // see DecodeOptions
  size_t mask_words = 0;
  TokenMask allowed;  // empty, unless the model's suppressed tokens do not fit in the logit bias
  std::optional<Grammar> grammar;
  // Each choice starts from a copy of these two.
  std::optional<Constraint> constraint;
  StopStrings stop_strings;

  TiledImages images;
  int64_t image_ticket = 0;  // its place in the queue for the tower, or 0
};

// One prompt of a request, with its choices, or some of the inputs that a request embeds. The loop
// and the job's reader share it.
struct Job : std::enable_shared_from_this<Job> {
  Job(const ModelText& model_text, std::shared_ptr<CheckedRequest> part_of)
      : text(&model_text), request(std::move(part_of)) {}

  // Fixed before the loop sees it.
  const ModelText* text;
  std::shared_ptr<CheckedRequest> request;
  std::vector<Token> prompt;
  std::optional<ReplyPlan> reply;  // for a chat
  int choices = 1;
  int rows_ahead = 0;  // unless 0, how far the prompt may be scored beyond what has been read
  Clock::time_point submitted = Clock::now();

  // The loop's own.
  std::vector<Generation> generations;
  StoredPrefix stored;  // fetched before the loop sees it, and dropped once it is of no more use
  int unfinished = 0;
  bool started = false, is_in_inbox = false;

  // Shared. After changing the horizon or closing the mailbox, call Loop::revisit.
  Mailbox mailbox;
  std::vector<float> pooled;  // a row for each choice, which the reader may have after Finish
  std::atomic<int> horizon = kNoHorizon;  // see Sequence
  std::atomic<int> cached_tokens = 0, drafted_tokens = 0, accepted_tokens = 0;
  std::atomic<double> seconds_to_first_token = 0, seconds_to_last_token = 0, seconds_queued = 0;
};

}  // namespace lanner
