#include "base/os/file_stamp.h"

#include "base/error.h"
#include "base/os/open_file.h"
#include "base/os/process.h"

namespace lanner {

std::string file_stamp(const std::filesystem::path& path) {
  const std::optional<FileStatus> file = status_of(path);
  if (!file) return "";
  return str("{} {}.{} {}.{}", file->size, file->modified.first, file->modified.second,
             file->changed.first, file->changed.second);
}

std::string build_stamp() {
  const std::optional<FileStatus> file = status_of(code_path());
  if (!file) return str("process {}", process_id());  // it has been deleted, so it matches no other
  return str("{} {}.{}", file->size, file->modified.first, file->modified.second);
}

}  // namespace lanner
