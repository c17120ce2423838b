#include <histedit.h>

#include <cerrno>
#include <sstream>
#include <string_view>

#include "base/error.h"
#include "base/os/console.h"
#include "base/os/input_file.h"
#include "base/os/process.h"
#include "cli/chat/line_source.h"
#include "cli/output.h"

namespace lanner {
namespace {

constexpr int kHistoryEntries = 1000;
constexpr int kMaxTerminfoBytes = 32768;
// A terminal in this mode wraps pasted text in two marks, so that its newlines send nothing.
constexpr std::string_view kMarkPastes = "\x1b[?2004h", kStopMarkingPastes = "\x1b[?2004l";
constexpr std::wstring_view kPasteEnd = L"\x1b[201~";

// The bundled ncurses looks for xterm in 78/xterm, where Linux systems have x/xterm. So it is
// handed the file's contents, which TERMINFO may hold.
void find_terminal_description() {
  const std::string name = environment_variable("TERM");
  std::istringstream folders(
      str("{}:{}/.terminfo:{}:/etc/terminfo:/lib/terminfo:/usr/share/terminfo",
          environment_variable("TERMINFO"), home_folder().string(),
          environment_variable("TERMINFO_DIRS")));
  for (std::string folder; std::getline(folders, folder, ':');) {
    const std::string path = str("{}/{:.1}/{}", folder, name, name);
    std::error_code absent;
    if (std::filesystem::file_size(path, absent) > kMaxTerminfoBytes) continue;
    if (!can_read(path)) continue;
    std::string description = "hex:";
    for (const unsigned char byte : read_file(path, kMaxTerminfoBytes)) {
      description += str("{:02X}", byte);
    }
    set_environment_variable("TERMINFO", description);
    return;
  }
}

char* current_prompt(EditLine* editor) {
  std::string* prompt = nullptr;
  el_get(editor, EL_CLIENTDATA, &prompt);
  return prompt->data();
}

unsigned char insert_paste(EditLine* editor, wint_t) {
  std::wstring pasted;
  for (wchar_t c = 0; el_wgetc(editor, &c) == 1;) {
    pasted += c == L'\r' ? L'\n' : c;
    if (pasted.ends_with(kPasteEnd)) {
      pasted.resize(pasted.size() - kPasteEnd.size());
      break;
    }
  }
  el_winsertstr(editor, pasted.c_str());
  return CC_REFRESH;
}

class LibeditLines final : public LineSource {
 public:
  explicit LibeditLines(std::FILE* screen);

  std::optional<std::string> read(const std::string& prompt) override {
    prompt_ = prompt;
    int count = 0;
    print(kMarkPastes, screen_);
    const char* line = el_gets(editor_.get(), &count);
    const bool interrupted = count < 0 && errno == EINTR;
    print(kStopMarkingPastes, screen_);
    if (line) return line;
    return interrupted ? std::optional<std::string>("") : std::nullopt;
  }

  void remember(const std::string& message) override {
    HistEvent event;
    ::history(history_.get(), &event, H_ENTER, message.c_str());
  }

 private:
  std::unique_ptr<History, void (*)(History*)> history_{history_init(), history_end};
  std::unique_ptr<EditLine, void (*)(EditLine*)> editor_{nullptr, el_end};
  std::FILE* screen_;
  std::string prompt_;
};

LibeditLines::LibeditLines(std::FILE* screen) : screen_(screen) {
  use_utf8_locale();
  find_terminal_description();
  editor_.reset(el_init("lanner", stdin, screen_, stderr));
  if (!editor_ || !history_) fail("cannot set up line editing");

  HistEvent event;
  ::history(history_.get(), &event, H_SETSIZE, kHistoryEntries);
  EditLine* editor = editor_.get();
  el_set(editor, EL_CLIENTDATA, &prompt_);
  el_set(editor, EL_PROMPT, current_prompt);
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_SIGNAL, 1);
  el_set(editor, EL_HIST, ::history, history_.get());
  el_wset(editor, EL_ADDFN, L"insert-paste", L"Insert pasted text", insert_paste);
  for (const auto& [keys, action] : {std::pair{"\\e[200~", "insert-paste"},
                                     {"\\e[3~", "ed-delete-next-char"},
                                     {"\\e[1;5C", "em-next-word"},
                                     {"\\e[1;5D", "ed-prev-word"},
                                     {"^W", "ed-delete-prev-word"},
                                     {"^R", "em-inc-search-prev"}}) {
    el_set(editor, EL_BIND, keys, action, nullptr);
  }
}

}  // namespace

std::unique_ptr<LineSource> open_line_source(std::FILE* screen) {
  return std::make_unique<LibeditLines>(screen);
}

}  // namespace lanner
