#include "base/os/file_stamp.h"

#include <dlfcn.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/os/process.h"

namespace lanner {

std::string file_stamp(const std::filesystem::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return "";
  return str("{} {}.{} {}.{}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
             status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

std::string build_stamp() {
  // The name of a program, unlike a library's, is only what it was called by.
  Dl_info code{};
  const bool is_library = dladdr(reinterpret_cast<void*>(&build_stamp), &code) != 0 &&
                          code.dli_fname &&
                          std::string_view(code.dli_fname).find(".so") != std::string::npos;
  struct stat status{};
  if (stat(is_library ? code.dli_fname : program_path().c_str(), &status) != 0) {
    return str("process {}", process_id());  // it has been deleted, so it matches no other
  }
  return str("{} {}.{}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

}  // namespace lanner
