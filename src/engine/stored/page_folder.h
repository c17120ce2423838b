#pragma once

#include <filesystem>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "base/os/output_file.h"
#include "engine/stored/digest.h"

namespace lanner {

// Pages on disk, a file for each, in a folder that only this user can open and only this process
// uses. The least recently used go first. Any thread may call any method, but only one may write.
//
// A file is named by its key in hexadecimal. It holds a SHA-256 of the format's version, the key
// and the page, and then the page. So one that is damaged, cut short, renamed or of another version
// fails to read, and nothing need be flushed to the disk.
class PageFolder {
 public:
  // It makes its own folder inside `parent`. A `max_bytes` of 0 takes the default. Throws if the
  // folder cannot be used.
  PageFolder(const std::filesystem::path& parent, int64_t max_bytes);

  bool has(const Digest& key) const;
  // Makes it the most recently used.
  void touch(const Digest& key);
  // False, and the file is deleted, unless it holds exactly such a page.
  bool read(const Digest& key, std::span<std::byte> page);
  // A failure, such as a full disk, only loses the page.
  void write(const Digest& key, std::span<const std::byte> page);
  // Gives the files that were touched new dates, by which the next process will order them.
  void record_touches();

 private:
  struct File {
    Digest key;
    int64_t bytes;
    bool was_touched = false;
  };

  std::filesystem::path path_of(const Digest& key) const;
  void list_files();
  void erase(const Digest& key);
  void make_room(int64_t bytes);

  const std::filesystem::path path_;
  std::optional<OutputFile> lock_;
  int64_t max_bytes_;
  bool has_warned_ = false;

  mutable std::mutex mutex_;
  std::list<File> files_;  // least recently used first
  std::map<Digest, std::list<File>::iterator> by_key_;
  int64_t bytes_ = 0;
};

}  // namespace lanner
