#pragma once

#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "media/image_file.h"

namespace lanner {

bool input_is_terminal();

// All of standard input, byte for byte.
std::string read_piped_bytes();

// What a message calls the input: its path, or "standard input" for "-".
std::string input_name(const std::string& path);

// Throws unless `text` is UTF-8 with no NUL byte. The bytes do not say which other encoding they
// are in, and a wrong guess would silently give a wrong result.
void require_utf8_text(std::string_view text, std::string_view name);

// A text that a user saved, as UTF-8. A byte-order mark is dropped, UTF-16 that has one is
// converted, and CRLF becomes LF. The path may name a pipe, or be "-" for standard input.
std::string read_text(const std::string& path);
Json read_json(const std::string& path);
ImageFile read_image(const std::string& path);

}  // namespace lanner
