#pragma once

#include <cstdint>
#include <string_view>

#include "base/json_fwd.h"
#include "base/log.h"

// The form of a server's log lines.

namespace lanner {

enum class LogFormat : uint8_t { Text, JsonLines };

// Call it before the first BackgroundLog, whose lines alone it changes. A line of JSON has `time`,
// `level` and `message`.
void set_log_format(LogFormat format);

// A line whose JSON also has the members of `fields`.
void log_with_fields(LogLevel level, std::string_view message, const Json& fields) noexcept;

}  // namespace lanner
