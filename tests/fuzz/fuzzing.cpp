#include "fuzz/fuzzing.h"

#include <unistd.h>

#include <fstream>
#include <stdexcept>

#include "base/error.h"

namespace lanner {

namespace fs = std::filesystem;

std::vector<std::string_view> split_input(std::string_view input, size_t count) {
  std::vector<std::string_view> parts;
  while (parts.size() + 1 < count) {
    parts.push_back(input.substr(0, input.find('\0')));
    input.remove_prefix(std::min(input.size(), parts.back().size() + 1));
  }
  parts.push_back(input);
  return parts;
}

void require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

const fs::path& scratch_folder() {
  static const struct Folder {
    fs::path path = fs::temp_directory_path() / str("lanner-fuzz-{}", getpid());
    Folder() { fs::create_directory(path); }
    ~Folder() { fs::remove_all(path); }
  } folder;
  return folder.path;
}

void write_scratch(std::string_view name, std::string_view bytes, int64_t trailing_zeros) {
  const fs::path path = scratch_folder() / name;
  fs::remove(path);
  if (bytes.empty()) return;
  std::ofstream(path, std::ios::binary) << bytes;
  fs::resize_file(path, bytes.size() + trailing_zeros);
}

}  // namespace lanner

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    lanner::fuzz({data, size});
  } catch (const lanner::Error&) {
  }
  return 0;
}
