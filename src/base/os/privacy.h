#pragma once

#include <filesystem>

namespace lanner {

// Lets no other user read or write the file or folder. Throws a std::filesystem::filesystem_error.
void make_private(const std::filesystem::path& path);
// False too if there is no such folder.
bool is_private_folder(const std::filesystem::path& path);

}  // namespace lanner
