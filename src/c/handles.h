#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/os/process.h"
#include "c/lanner.h"
#include "engine/engine.h"
#include "text/chat/request_field.h"

// What lies behind the handles of lanner.h, and how exceptions become statuses.

struct lanner_params {
  // Setters cannot report an error, so this throws the first one; it also throws Cancelled.
  const lanner::Json& read() const;
  // Also refuses a name that is not among `known`.
  lanner::RequestField read(const std::vector<std::string_view>& known) const;
  void check_cancelled() const;

  lanner::Json values = lanner::Json::object();
  std::vector<lanner::ImageFile> images;
  size_t images_in_messages = 0;  // of those that lanner_params_add_message made
  std::exception_ptr failure;
  std::atomic<bool> cancelled = false;
};

// Each stream has a copy, which keeps the engine alive.
struct lanner_model {
  // A forked child has none of the engine's threads, so it can neither use nor stop them.
  bool forked() const { return lanner::process_id() != process; }
  lanner::Engine& engine() const;

  std::shared_ptr<lanner::Engine> shared_engine;
  int64_t process = lanner::process_id();
};

struct lanner_result {
  std::string text, json = "{}";
  std::vector<lanner::Token> tokens;
  std::vector<float> floats;
  size_t width = 0;
};

namespace lanner {

// Keeps the message of the exception that is being handled, for lanner_last_error.
lanner_status current_status() noexcept;

template <class T>
T* required(T* pointer, std::string_view name) {
  if (!pointer) fail<InvalidRequest>("{} is NULL", name);
  return pointer;
}

template <class Body>
lanner_status guarded(const Body& body) noexcept {
  try {
    return body();
  } catch (...) {
    return current_status();
  }
}

// Gives the caller a new handle, with what `make` returns.
template <class Handle, class Make>
lanner_status create(Handle** handle, const Make& make) noexcept {
  return guarded([&] {
    *required(handle, "the output pointer") = nullptr;
    *handle = new Handle(make());
    return LANNER_OK;
  });
}

inline void store_size(size_t* target, size_t size) {
  if (target) *target = size;
}

// Reads "prompt", which is text or token ids. Text too long for `context` is refused early.
std::vector<Token> read_prompt(const RequestField& request, const Tokenizer& tokenizer,
                               std::optional<int> context = std::nullopt);

}  // namespace lanner
