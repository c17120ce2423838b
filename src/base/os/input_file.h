#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <utility>

namespace lanner {

// A regular file as it was when it was opened: a read gives those contents, or throws. Removing the
// file, or renaming another over it, does no harm. It is never mapped, because a mapping shows a
// writer's changes and raises SIGBUS once the file is truncated.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  const std::string& name() const { return name_; }
  int64_t size() const { return size_; }

  // Any number of threads may read at once.
  void read(int64_t offset, std::span<std::byte> out) const;
  // Up to `bytes` bytes; fewer if the file ends sooner.
  std::string text(int64_t offset, int64_t bytes) const;

  // For many small reads, of which checking for a change would be half the cost. Those that `reads`
  // makes on this thread are checked once, after it returns. Their files must still be open.
  static void check_once_after(const std::function<void()>& reads);

 private:
  void check_unchanged(bool was_whole = true) const;

  std::string name_;
  int descriptor_ = -1;
  int64_t size_ = 0;
  std::pair<int64_t, int64_t> modified_;
};

// The whole of a regular file; one larger than `max_bytes` is an error.
std::string read_file(const std::filesystem::path& path, int64_t max_bytes);

}  // namespace lanner
