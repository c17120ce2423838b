#include "text/tokenizer/utf8.h"

namespace lanner {

Utf8Char last_char(std::string_view text) {
  for (size_t bytes = 1; bytes <= 4 && bytes <= text.size(); ++bytes) {
    const Utf8Char found = first_char(text.substr(text.size() - bytes));
    if (found.valid() && found.bytes == bytes) return found;
  }
  return {0xfffd, 1, Utf8Char::Status::kInvalid};
}

size_t valid_utf8_prefix(std::string_view text) {
  size_t length = 0;
  while (length < text.size()) {
    const Utf8Char next = first_char(text.substr(length));
    if (!next.valid()) break;
    length += next.bytes;
  }
  return length;
}

void append_utf8(char32_t code, std::string& out) {
  if (code < 0x80) {
    out += static_cast<char>(code);
    return;
  }
  const int trailing = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  out += static_cast<char>(0xff80 >> trailing | code >> 6 * trailing);
  for (int i = trailing - 1; i >= 0; --i) out += static_cast<char>(0x80 | (code >> 6 * i & 0x3f));
}

}  // namespace lanner
