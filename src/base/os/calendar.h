#pragma once

#include <cstdint>
#include <string>

namespace lanner {

enum class TimeZone : bool { Utc, Local };

// As strftime does. Empty if the pattern is wrong, or gives more than 255 bytes.
std::string format_time(const std::string& pattern, int64_t unix_seconds, TimeZone zone);

}  // namespace lanner
