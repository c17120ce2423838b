#pragma once

#include <string>

#include "base/json_fwd.h"

namespace lanner {

bool input_is_terminal();

// All of standard input, byte for byte.
std::string read_piped_bytes();

// A text that a user saved, as UTF-8. A byte-order mark is dropped, UTF-16 is converted, and
// CRLF becomes LF. The path may name a pipe, or be "-" for standard input.
std::string read_text(const std::string& path);
Json read_json(const std::string& path);

}  // namespace lanner
