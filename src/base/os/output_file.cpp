#include "base/os/output_file.h"

#include <utility>

#include "base/error.h"
#include "base/os/open_file.h"
#include "base/progress.h"

namespace lanner {

namespace fs = std::filesystem;

namespace {

template <class Action>
auto writing(const fs::path& path, const Action& action) try {
  return action();
} catch (const std::system_error& error) {
  fail("cannot write {}: {}", path.string(), error.code().message());
}

}  // namespace

OutputFile::OutputFile(const fs::path& path) : path_(fs::absolute(path)) {
  std::error_code error;
  fs::create_directories(path_.parent_path(), error);
  if (error) fail("cannot make the folder {}: {}", path_.parent_path().string(), error.message());
  writing(path_, [&] { open(); });
}

OutputFile::~OutputFile() { close_file(descriptor_); }

void OutputFile::open() {
  const int old = std::exchange(descriptor_, open_to_append(path_));
  if (old >= 0) close_file(old);
  size_ = status_of(descriptor_).size;
}

void OutputFile::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const size_t written = writing(path_, [&] { return write_at_end(descriptor_, bytes); });
    size_ += static_cast<int64_t>(written);
    bytes = bytes.subspan(written);
  }
}

void OutputFile::clear() {
  writing(path_, [&] { empty_file(descriptor_); });
  size_ = 0;
}

void OutputFile::discard() {
  std::error_code ignored;
  fs::remove(path_, ignored);
}

void OutputFile::require_room(int64_t bytes) const {
  std::error_code unknown;
  const fs::space_info space = fs::space(path_.parent_path(), unknown);
  if (unknown || space.capacity == 0 || bytes - size_ <= static_cast<int64_t>(space.available))
    return;
  fail("the disk of {} has {} free, but {} is needed", path_.parent_path().string(),
       format_bytes(static_cast<int64_t>(space.available)), format_bytes(bytes - size_));
}

bool OutputFile::lock(bool wait) {
  return writing(path_, [&] {
    while (lock_file(descriptor_, path_, wait)) {
      // The last holder may have renamed or removed the file.
      const std::optional<FileStatus> named = status_of(path_);
      if (named && named->number == status_of(descriptor_).number) return true;
      open();
    }
    return false;
  });
}

void OutputFile::publish(const fs::path& destination) {
  writing(path_, [&] { flush_file(descriptor_); });
  writing(destination, [&] { rename_file(path_, destination); });
}

}  // namespace lanner
