#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

namespace lanner {

// A file that is written at its end. Every failure is an Error that names it.
class OutputFile {
 public:
  // Makes the file and its folders if need be, and keeps what it holds already.
  explicit OutputFile(const std::filesystem::path& path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }

  void append(std::span<const std::byte> bytes);
  void append(std::string_view text) { append(std::as_bytes(std::span(text))); }
  void clear();
  void discard();  // removes the file

  // Throws, with the numbers, unless the disk has room for the file to grow to `bytes`.
  void require_room(int64_t bytes) const;

  // Takes an advisory lock, held until this is destroyed. False if it is taken and `wait` is not
  // set.
  bool lock(bool wait);

  // Flushes the file to disk and renames it, so that `destination` is never seen half written.
  void publish(const std::filesystem::path& destination);

 private:
  void open();

  std::filesystem::path path_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

}  // namespace lanner
