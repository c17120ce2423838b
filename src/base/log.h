#pragma once

#include <string_view>

namespace lanner {

// One line each on standard error, from any thread. Control characters are escaped, so text from
// a user or a file cannot forge a line.
void log_info(std::string_view message);
void log_warning(std::string_view message);

}  // namespace lanner
