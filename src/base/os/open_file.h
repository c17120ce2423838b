#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <utility>

// The system's calls on files, of which this folder's classes are made. Each throws a
// std::system_error. A file that is open can still be renamed or removed.

namespace lanner {

struct FileStatus {
  using Time = std::pair<int64_t, int64_t>;  // seconds since 1970, and nanoseconds

  bool is_regular;
  int64_t size;
  Time modified;    // which a program can set
  Time changed;     // which it cannot
  uint64_t number;  // that no other file on its disk has
};

// A pipe is opened without waiting for its writer.
int open_to_read(const std::filesystem::path& path);
// Makes the file if need be.
int open_to_append(const std::filesystem::path& path);
void close_file(int descriptor);

FileStatus status_of(int descriptor);
// Follows links. Nothing if there is no such file.
std::optional<FileStatus> status_of(const std::filesystem::path& path);

// What a symbolic link names, or nothing if `path` is no link. MinGW's library sees no links.
std::optional<std::filesystem::path> link_target(const std::filesystem::path& path);

// These two return how many bytes they moved, which may be fewer. A read gives 0 at the end.
size_t read_at(int descriptor, int64_t offset, std::span<std::byte> out);
size_t write_at_end(int descriptor, std::span<const std::byte> bytes);

void empty_file(int descriptor);
void flush_file(int descriptor);
// In one step, and over any file that is there.
void rename_file(const std::filesystem::path& from, const std::filesystem::path& to);

// False if another has the lock and `wait` is not set. A file system without locks gives true.
bool lock_file(int descriptor, const std::filesystem::path& path, bool wait);

}  // namespace lanner
