#include "cli/chat/line_editor.h"

#include "base/os/console.h"
#include "cli/output.h"

namespace lanner {

LineEditor::LineEditor()
    : screen_(is_terminal(stdout) ? stdout : stderr), lines_(open_line_source(screen_)) {}

std::optional<std::string> LineEditor::read() {
  std::string message;
  for (const char* prompt = "> ";; prompt = ". ") {
    std::optional<std::string> line = lines_->read(prompt);
    if (!line || line->empty()) {
      print("\n", screen_);
      return line;
    }
    message += *line;
    if (!message.ends_with("\\\n")) break;
    message.erase(message.size() - 2, 1);
  }
  message.erase(message.find_last_not_of(" \t\r\n") + 1);
  if (!message.empty()) lines_->remember(message);
  return message;
}

}  // namespace lanner
