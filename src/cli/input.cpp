#include "cli/input.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/os/console.h"
#include "base/progress.h"
#include "text/tokenizer/utf8.h"

namespace lanner {
namespace {

constexpr int64_t kMaxInputBytes = int64_t{256} << 20;
constexpr std::chrono::seconds kSilentWait{3};

std::string read_all(std::FILE* file, const std::string& name) {
  std::string bytes;
  char block[1 << 16];
  while (const size_t count = std::fread(block, 1, sizeof block, file)) {
    if (bytes.size() + count > kMaxInputBytes) {
      fail("{} is larger than the limit of {}", name, format_bytes(kMaxInputBytes));
    }
    bytes.append(block, count);
  }
  if (std::ferror(file)) fail("cannot read {}: {}", name, std::strerror(errno));
  return bytes;
}

std::string read_bytes(const std::string& path) {
  if (path == "-") return read_piped_bytes();
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rb"),
                                                             std::fclose);
  if (!file) fail("cannot open {}: {}", path, std::strerror(errno));
  return read_all(file.get(), path);
}

// Converts UTF-16 with a byte-order mark, which Windows PowerShell's `>` writes.
std::string from_utf16(std::string_view bytes, const std::string& name) {
  const auto refuse = [&] { fail("cannot read {} as UTF-16; save it as UTF-8", name); };
  const size_t high = bytes.starts_with('\xFE') ? 0 : 1;
  const auto take_unit = [&]() -> char32_t {
    if (bytes.size() < 2) refuse();
    const std::string_view unit = std::exchange(bytes, bytes.substr(2));
    return static_cast<uint8_t>(unit[high]) << 8 | static_cast<uint8_t>(unit[1 - high]);
  };
  std::string text;
  for (take_unit(); !bytes.empty();) {
    char32_t code = take_unit();
    if (code >= 0xd800 && code < 0xe000) {
      const char32_t second = take_unit();
      if (code >= 0xdc00 || second >> 10 != 0xdc00 >> 10) refuse();
      code = 0x10000 + ((code & 0x3ff) << 10 | (second & 0x3ff));
    }
    append_utf8(code, text);
  }
  return text;
}

std::string with_unix_line_ends(std::string text) {
  size_t kept = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] != '\r' || text[at + 1] != '\n') text[kept++] = text[at];
  }
  text.resize(kept);
  return text;
}

}  // namespace

bool input_is_terminal() { return is_terminal(stdin); }

std::string read_piped_bytes() {
  const InputState input = wait_for_input(kSilentWait);
  if (input == InputState::Silent) {
    log_info(
        str("waiting for standard input to end; add <{} if there is none", empty_input_name()));
  }
  if (input == InputState::Absent) return "";
  read_input_as_bytes();
  return read_all(stdin, "standard input");
}

std::string input_name(const std::string& path) { return path == "-" ? "standard input" : path; }

void require_utf8_text(std::string_view text, std::string_view name) {
  const auto line_at = [&](size_t at) { return 1 + std::ranges::count(text.substr(0, at), '\n'); };
  if (const size_t at = text.find('\0'); at != text.npos) {
    fail("{} is not UTF-8 text: line {} has a NUL byte; if it is UTF-16, save it as UTF-8", name,
         line_at(at));
  }
  if (const size_t at = valid_utf8_prefix(text); at < text.size()) {
    fail("{} is not UTF-8 text: line {} has the invalid byte 0x{:02X}; convert it to UTF-8", name,
         line_at(at), static_cast<uint8_t>(text[at]));
  }
}

std::string read_text(const std::string& path) {
  std::string bytes = read_bytes(path);
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    bytes = from_utf16(bytes, input_name(path));
  }
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.erase(0, 3);
  require_utf8_text(bytes, input_name(path));
  return with_unix_line_ends(std::move(bytes));
}

Json read_json(const std::string& path) { return parse_json(read_text(path), input_name(path)); }

ImageFile read_image(const std::string& path) { return {read_bytes(path), input_name(path)}; }

}  // namespace lanner
