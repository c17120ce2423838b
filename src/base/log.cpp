#include "base/log.h"

#include <cstdio>

#include "base/error.h"

namespace lanner {
namespace {

void write_line(std::string line, std::string_view message) {
  for (const unsigned char c : message) {
    line += c < 0x20 || c == 0x7f ? str("\\x{:02x}", c) : std::string(1, static_cast<char>(c));
  }
  line += '\n';
  std::fputs(line.c_str(), stderr);  // in one call, which holds the stream's lock
}

}  // namespace

void log_info(std::string_view message) { write_line("", message); }
void log_warning(std::string_view message) { write_line("warning: ", message); }

}  // namespace lanner
