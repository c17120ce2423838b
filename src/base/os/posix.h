#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <ctime>
#include <string>
#include <vector>

// What posix.cpp needs from linux.cpp or macos.cpp.

namespace lanner {

timespec modification_time(const struct stat& status);
timespec change_time(const struct stat& status);

// A descriptor that no child inherits, or -1 with errno set.
int open_file_with_no_name();

char** environment_entries();
// The words of the command line after the program's name.
std::vector<std::string> program_arguments();

// Only advice: small pages work too.
void ask_for_huge_pages(std::byte* data, size_t bytes);
// Sets bit 0 of a page's byte if the page is in memory.
void find_resident_pages(std::byte* data, size_t bytes, unsigned char* pages);

}  // namespace lanner
