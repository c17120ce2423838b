#pragma once

#include <filesystem>
#include <string>

namespace lanner {

// Text that is different once the file has been written or replaced, even if its date was put back.
// It is empty if there is no such file.
std::string file_stamp(const std::filesystem::path& path);

// Text that is different for another build of the program or library that holds this code.
std::string build_stamp();

}  // namespace lanner
