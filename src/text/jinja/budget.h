#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/error.h"

namespace lanner::jinja {

class TemplateError : public Error {
 public:
  using Error::Error;
};

// The template called raise_exception.
class Refusal : public Error {
 public:
  using Error::Error;
};

inline constexpr size_t kMaxSourceBytes = 1 << 20;
inline constexpr int kMaxNesting = 256;     // of a template's syntax, and of lists and dicts
inline constexpr int kMaxCallDepth = 1024;  // statements and expressions in progress

struct Limits {
  int64_t steps = 100'000'000;  // each a statement, an expression, an item or 64 bytes of text
  size_t text_bytes = 64 << 20;
  size_t memory_bytes = 512 << 20;
};

// Holds its thread to the limits while it lives. Every operation on a value spends from it, which
// is why it is not passed around.
class Budget {
 public:
  explicit Budget(const Limits& limits) : limits_(limits), outer_(std::exchange(current_, this)) {}
  Budget(const Budget&) = delete;
  ~Budget() { current_ = outer_; }

  static void spend(size_t steps = 1) {
    if (current_ && (current_->steps_ += steps) > static_cast<size_t>(current_->limits_.steps)) {
      fail<TemplateError>("it took more than {} steps", current_->limits_.steps);
    }
  }
  static void spend_on_bytes(size_t bytes) { spend(1 + bytes / 64); }

  static void check_text_size(size_t bytes) {
    if (current_ && bytes > current_->limits_.text_bytes) {
      fail<TemplateError>("it made a text of more than {} bytes", current_->limits_.text_bytes);
    }
  }

  // Memory that counts against the budget until its owner dies.
  class Lease {
   public:
    Lease() = default;
    Lease(Lease&& other) noexcept : bytes_(std::exchange(other.bytes_, 0)) {}
    Lease& operator=(Lease&& other) noexcept {
      std::swap(bytes_, other.bytes_);
      return *this;
    }
    ~Lease() {
      if (bytes_ && current_) current_->memory_ -= bytes_;
    }

    void grow(size_t bytes) {
      if (!current_) return;
      bytes_ += bytes;
      if ((current_->memory_ += bytes) > current_->limits_.memory_bytes) {
        fail<TemplateError>("it used more than {} bytes of memory", current_->limits_.memory_bytes);
      }
    }

   private:
    size_t bytes_ = 0;
  };

  // One level of recursion.
  class Level {
   public:
    Level() {
      if (depth_ >= kMaxCallDepth) {
        fail<TemplateError>("it recursed more than {} levels deep", kMaxCallDepth);
      }
      spend();
      ++depth_;
    }
    Level(const Level&) = delete;
    ~Level() { --depth_; }
  };

 private:
  static inline thread_local Budget* current_ = nullptr;
  static inline thread_local int depth_ = 0;

  Limits limits_;
  Budget* outer_;
  size_t steps_ = 0, memory_ = 0;
};

}  // namespace lanner::jinja
