#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace lanner {

// Zeroed memory that a process shares with its children. It has no name, so no other can open it.
class SharedMemory {
 public:
  enum class Source : bool { New, FromParent };

  SharedMemory(size_t bytes, Source source);
  ~SharedMemory();
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  std::byte* data() const { return data_; }

 private:
  friend class ChildProcess;

  int descriptor_;
  size_t bytes_;
  std::byte* data_ = nullptr;
};

// This program again, with the same arguments. It has no input, its output is kept for `output`,
// and a terminal's Ctrl-C does not reach it. Destroying this kills it.
class ChildProcess {
 public:
  // `variable` is a NAME=VALUE to add to its environment.
  ChildProcess(const SharedMemory& memory, const std::string& variable);
  ~ChildProcess();
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;

  // Nothing while it runs; then such as "status 1" or "signal 9".
  std::optional<std::string> ending();
  // The last 64 KiB of what it has written.
  std::string output() const;
  // Waits for its end too.
  void kill();

 private:
  void reap(bool wait);

  int output_;
  int64_t id_ = 0;  // or its handle
  std::optional<std::string> ending_;
};

}  // namespace lanner
