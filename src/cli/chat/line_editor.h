#pragma once

#include <cstdio>
#include <memory>
#include <optional>
#include <string>

struct editline;
struct history;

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
  std::unique_ptr<struct history, void (*)(struct history*)> history_;
  std::unique_ptr<editline, void (*)(editline*)> editor_;
  std::FILE* screen_;
  std::string prompt_;
};

}  // namespace lanner
