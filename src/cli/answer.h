#pragma once

#include <atomic>

#include "engine/stream.h"

namespace lanner {

// Prints a reply as it comes: the answer on standard output, and reasoning on standard error.
// Once `interrupted` is set, the reply is cancelled, and what there is of it is returned.
Choice print_answer(Stream& stream, const std::atomic<bool>& interrupted = false);

// One line on standard error.
void print_speed(const Usage& usage);

// An aside on standard error, dimmed on a terminal.
void print_note(const std::string& text);

}  // namespace lanner
