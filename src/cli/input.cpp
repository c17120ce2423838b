#include "cli/input.h"

#include <iconv.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/progress.h"

namespace lanner {
namespace {

constexpr int64_t kMaxInputBytes = int64_t{256} << 20;
constexpr int kSilentWaitMilliseconds = 3000;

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

// What Windows PowerShell's `>` writes.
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

bool input_is_terminal() { return isatty(STDIN_FILENO); }

std::string read_piped_bytes() {
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  if (poll(&input, 1, kSilentWaitMilliseconds) == 0) {
    log_info("waiting for standard input to end; add </dev/null if there is none");
  }
  if (input.revents & POLLNVAL) return "";
  return read_all(stdin, "standard input");
}

std::string read_text(const std::string& path) {
  std::string bytes = read_bytes(path);
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    bytes = from_utf16(std::move(bytes), path);
  }
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.erase(0, 3);
  return with_unix_line_ends(std::move(bytes));
}

Json read_json(const std::string& path) { return parse_json(read_text(path), path); }

}  // namespace lanner
