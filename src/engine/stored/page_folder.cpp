#include "engine/stored/page_folder.h"

#include <algorithm>
#include <charconv>
#include <tuple>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/option_name.h"
#include "base/os/input_file.h"
#include "base/os/privacy.h"
#include "base/sizes.h"

namespace lanner {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPageFormat = "lanner page 1";
constexpr int64_t kDefaultFolderBytes = int64_t{32} << 30;  // or half of the disk's room
constexpr int64_t kDiskBlockBytes = 4096;
constexpr const char* kUnfinishedName = "page.incomplete";

Digest checksum_of(const Digest& key, std::span<const std::byte> page) {
  return digest_of({std::as_bytes(std::span(kPageFormat)), std::as_bytes(std::span(key)), page});
}

std::optional<Digest> key_of_name(const std::string& name) {
  Digest key{};
  if (name.size() != 2 * key.size() || name.find_first_not_of("0123456789abcdef") != name.npos) {
    return std::nullopt;
  }
  for (size_t i = 0; i < key.size(); ++i)
    std::from_chars(&name[2 * i], &name[2 * i] + 2, key[i], 16);
  return key;
}

int64_t bytes_on_disk(int64_t file_bytes) { return round_up(file_bytes, kDiskBlockBytes); }

}  // namespace

PageFolder::PageFolder(const fs::path& parent, int64_t max_bytes)
    : path_(fs::absolute(parent) / "lanner-pages"), max_bytes_(max_bytes) {
  const std::string setting = option_setting("kv_disk", parent.string());
  try {
    if (fs::create_directories(parent)) make_private(parent);
    fs::create_directory(path_);
    make_private(path_);
    if (!lock_.emplace(path_ / "lock").lock(/*wait=*/false)) {
      fail("{} is in use by another lanner; give each its own folder", setting);
    }
    make_private(lock_->path());
    fs::remove(path_ / kUnfinishedName);
    list_files();
    if (max_bytes_ == 0) {
      const auto room = static_cast<int64_t>(fs::space(path_).available) + bytes_;
      max_bytes_ = std::min(kDefaultFolderBytes, room / 2);
    }
    make_room(0);
  } catch (const fs::filesystem_error& error) {
    fail("cannot use {}: {}", setting, error.code().message());
  }
}

void PageFolder::list_files() {
  std::vector<std::tuple<fs::file_time_type, Digest, int64_t>> found;
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    const std::optional<Digest> key = key_of_name(entry.path().filename().string());
    if (!key || !entry.is_regular_file()) continue;
    found.emplace_back(entry.last_write_time(), *key, entry.file_size());
  }
  std::ranges::sort(found);
  for (const auto& [time, key, bytes] : found) {
    by_key_[key] = files_.insert(files_.end(), {key, bytes_on_disk(bytes)});
    bytes_ += files_.back().bytes;
  }
}

fs::path PageFolder::path_of(const Digest& key) const {
  std::string name;
  for (const uint8_t byte : key) name += str("{:02x}", byte);
  return path_ / name;
}

bool PageFolder::has(const Digest& key) const {
  const std::lock_guard lock(mutex_);
  return by_key_.contains(key);
}

void PageFolder::touch(const Digest& key) {
  const std::lock_guard lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return;
  found->second->was_touched = true;
  files_.splice(files_.end(), files_, found->second);
}

bool PageFolder::read(const Digest& key, std::span<std::byte> page) {
  try {
    const InputFile file(path_of(key));
    Digest checksum{};
    if (file.size() == std::ssize(checksum) + std::ssize(page)) {
      file.read(0, std::as_writable_bytes(std::span(checksum)));
      file.read(std::ssize(checksum), page);
      if (checksum == checksum_of(key, page)) return true;
    }
  } catch (const Error&) {  // it is a miss, like any other damage
  }
  erase(key);
  return false;
}

void PageFolder::write(const Digest& key, std::span<const std::byte> page) {
  const int64_t bytes = bytes_on_disk(std::ssize(key) + std::ssize(page));
  if (bytes > max_bytes_ || has(key)) return;
  make_room(bytes);
  const fs::path unfinished = path_ / kUnfinishedName;
  try {
    // Were the folder deleted, it would be made again for all to read.
    if (!is_private_folder(path_)) fail("{} is gone, or is no longer private", path_.string());
    OutputFile file(unfinished);
    make_private(unfinished);
    file.clear();
    const Digest checksum = checksum_of(key, page);
    file.append(std::as_bytes(std::span(checksum)));
    file.append(page);
    fs::rename(unfinished, path_of(key));
  } catch (const std::exception& error) {
    std::error_code ignored;
    fs::remove(unfinished, ignored);
    if (!std::exchange(has_warned_, true))
      log_warning(str("pages are not being kept on disk: {}", error.what()));
    return;
  }
  has_warned_ = false;
  const std::lock_guard lock(mutex_);
  by_key_[key] = files_.insert(files_.end(), {key, bytes});
  bytes_ += bytes;
}

void PageFolder::record_touches() {
  std::vector<Digest> keys;
  {
    const std::lock_guard lock(mutex_);
    for (File& file : files_) {
      if (std::exchange(file.was_touched, false)) keys.push_back(file.key);
    }
  }
  std::error_code ignored;
  for (const Digest& key : keys)
    fs::last_write_time(path_of(key), fs::file_time_type::clock::now(), ignored);
}

void PageFolder::erase(const Digest& key) {
  {
    const std::lock_guard lock(mutex_);
    const auto found = by_key_.find(key);
    if (found == by_key_.end()) return;
    bytes_ -= found->second->bytes;
    files_.erase(found->second);
    by_key_.erase(found);
  }
  std::error_code ignored;
  fs::remove(path_of(key), ignored);
}

void PageFolder::make_room(int64_t bytes) {
  while (true) {
    std::unique_lock lock(mutex_);
    if (files_.empty() || bytes_ + bytes <= max_bytes_) return;
    const Digest oldest = files_.front().key;
    lock.unlock();
    erase(oldest);
  }
}

}  // namespace lanner
