#pragma once

#include <cstdio>
#include <memory>
#include <optional>
#include <string>

#include "cli/chat/line_source.h"

namespace lanner {

// Reads messages from a terminal, with editing and a history that lasts for the session.
// It changes the locale and the environment, so make it before any thread.
class LineEditor {
 public:
  LineEditor();

  // Pasted lines, and lines that end in a backslash, make one message. Ctrl-C gives an empty one,
  // and Ctrl-D none.
  std::optional<std::string> read();

 private:
  std::FILE* screen_;
  std::unique_ptr<LineSource> lines_;
};

}  // namespace lanner
