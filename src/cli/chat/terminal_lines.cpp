#include "base/os/console.h"
#include "cli/chat/line_source.h"
#include "cli/output.h"

namespace lanner {
namespace {

class TerminalLines final : public LineSource {
 public:
  explicit TerminalLines(std::FILE* screen) : screen_(screen) {}

  std::optional<std::string> read(const std::string& prompt) override {
    print(prompt, screen_);
    return read_terminal_lines();
  }

 private:
  std::FILE* screen_;
};

}  // namespace

std::unique_ptr<LineSource> open_line_source(std::FILE* screen) {
  return std::make_unique<TerminalLines>(screen);
}

}  // namespace lanner
