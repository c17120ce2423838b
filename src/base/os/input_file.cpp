#include "base/os/input_file.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/os/open_file.h"

namespace lanner {
namespace {

thread_local std::vector<const InputFile*>* unchecked_files = nullptr;

}  // namespace

InputFile::InputFile(const std::filesystem::path& path) : name_(path.string()) {
  std::string problem = "it is not a regular file";
  try {
    descriptor_ = open_to_read(path);
    const FileStatus status = status_of(descriptor_);
    size_ = status.size;
    modified_ = status.modified;
    if (status.is_regular) return;
  } catch (const std::system_error& error) {
    problem = error.code().message();
  }
  if (descriptor_ >= 0) close_file(descriptor_);
  fail("cannot read {}: {}", name_, problem);
}

InputFile::~InputFile() { close_file(descriptor_); }

void InputFile::read(int64_t offset, std::span<std::byte> out) const try {
  while (!out.empty()) {
    const size_t got = read_at(descriptor_, offset, out);
    if (got == 0) break;
    offset += static_cast<int64_t>(got);
    out = out.subspan(got);
  }
  if (!unchecked_files || !out.empty()) return check_unchanged(out.empty());
  if (std::ranges::count(*unchecked_files, this) == 0) unchecked_files->push_back(this);
} catch (const std::system_error& error) {
  fail("cannot read {}: {}", name_, error.code().message());
}

// A writer sets the time before it changes a byte, so a check after a read misses no write.
void InputFile::check_unchanged(bool was_whole) const try {
  const FileStatus status = status_of(descriptor_);
  if (!was_whole || status.size != size_ || status.modified != modified_) {
    fail("{} was changed while in use; it must be loaded again", name_);
  }
} catch (const std::system_error& error) {
  fail("cannot read {}: {}", name_, error.code().message());
}

void InputFile::check_once_after(const std::function<void()>& reads) {
  std::vector<const InputFile*> files;
  auto* const outer = std::exchange(unchecked_files, &files);
  try {
    reads();
  } catch (...) {
    unchecked_files = outer;
    throw;
  }
  unchecked_files = outer;
  for (const InputFile* file : files) file->check_unchanged();
}

std::string InputFile::text(int64_t offset, int64_t bytes) const {
  std::string contents(std::max<int64_t>(0, std::min(bytes, size_ - offset)), '\0');
  read(offset, std::as_writable_bytes(std::span(contents)));
  return contents;
}

std::string read_file(const std::filesystem::path& path, int64_t max_bytes) {
  const InputFile file(path);
  if (file.size() > max_bytes) {
    fail("{} has {} bytes; the limit is {}", file.name(), file.size(), max_bytes);
  }
  return file.text(0, file.size());
}

}  // namespace lanner
