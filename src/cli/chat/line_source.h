#pragma once

#include <cstdio>
#include <memory>
#include <optional>
#include <string>

namespace lanner {

// Where a LineEditor's lines come from: libedit, or in a build without it, the terminal itself.
class LineSource {
 public:
  virtual ~LineSource() = default;

  // A line with its \n, or several that were pasted. Ctrl-C gives empty text, and Ctrl-D none.
  virtual std::optional<std::string> read(const std::string& prompt) = 0;
  virtual void remember(const std::string& /*message*/) {}
};

std::unique_ptr<LineSource> open_line_source(std::FILE* screen);

}  // namespace lanner
