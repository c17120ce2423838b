#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

// The standard streams, and the terminal that they may be.

namespace lanner {

bool is_terminal(std::FILE* stream);
// 80 where it is not known.
int terminal_columns(std::FILE* stream);

// Writes all of `text`, without the stream's buffer or lock. A signal does not cut it short.
std::error_code write_unbuffered(std::FILE* stream, std::string_view text);

// Absent means that the process was started with no standard input at all.
enum class InputState : uint8_t { Ready, Silent, Absent };
InputState wait_for_input(std::chrono::milliseconds patience);

// The file that a shell reads nothing from, such as /dev/null.
std::string_view empty_input_name();
// From now on, stdin gives its bytes as they are, and no line end is changed.
void read_input_as_bytes();

// Waits for a line, with only the editing that the terminal itself has. Lines that were pasted come
// together. Each ends in \n. Ctrl-C gives empty text, and the end of input gives none.
std::optional<std::string> read_terminal_lines();

// Makes the C library read and measure characters as UTF-8.
void use_utf8_locale();

// Returns a function that puts the terminal's modes, such as its echo, back as they are now.
std::function<void()> save_terminal_modes();

}  // namespace lanner
