#include "cli/input.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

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
std::string from_utf16(std::string bytes, const std::string& name) {
  std::string text(bytes.size() * 2, '\0');
  char *in = bytes.data(), *out = text.data();
  size_t in_left = bytes.size(), out_left = text.size();
  const iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (converter != reinterpret_cast<iconv_t>(-1)) {
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
  }
  if (in_left > 0) fail("cannot read {} as UTF-16; save it as UTF-8", name);
  text.resize(text.size() - out_left);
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
    log_info("waiting for standard input to end; add </dev/null if there is none");
  }
  if (input == InputState::Absent) return "";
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
    bytes = from_utf16(std::move(bytes), input_name(path));
  }
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.erase(0, 3);
  require_utf8_text(bytes, input_name(path));
  return with_unix_line_ends(std::move(bytes));
}

Json read_json(const std::string& path) { return parse_json(read_text(path), input_name(path)); }

ImageFile read_image(const std::string& path) { return {read_bytes(path), input_name(path)}; }

}  // namespace lanner
