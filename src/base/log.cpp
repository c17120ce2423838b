#include "base/log.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "base/error.h"

namespace lanner {
namespace {

void write_line(std::string line, std::string_view message) {
  static const auto logger = [] {
    auto made = spdlog::stderr_logger_mt("lanner");
    made->set_pattern("%v");
    return made;
  }();
  for (const unsigned char c : message) {
    line += c < 0x20 || c == 0x7f ? str("\\x{:02x}", c) : std::string(1, static_cast<char>(c));
  }
  logger->log(spdlog::level::info, spdlog::string_view_t(line));
}

}  // namespace

void log_info(std::string_view message) { write_line("", message); }
void log_warning(std::string_view message) { write_line("warning: ", message); }

}  // namespace lanner
