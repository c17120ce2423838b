#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace lanner {

inline constexpr std::string_view kReplacementCharacter = "\uFFFD";

struct Utf8Char {
  enum class Status : uint8_t { kValid, kInvalid, kCutShort };
  char32_t code;  // U+FFFD unless valid
  uint8_t bytes;  // unless valid, the longest start of a character, and at least 1
  Status status;

  bool valid() const { return status == Status::kValid; }
};

// The text must not be empty.
inline Utf8Char first_char(std::string_view text) {
  using enum Utf8Char::Status;
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {lead, 1, kValid};
  if (lead < 0xc2 || lead > 0xf4) return {0xfffd, 1, kInvalid};
  const uint8_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  // The second byte rules out overlong forms, surrogates and codes past U+10FFFF.
  uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
  char32_t code = lead & 0x7f >> length;
  for (uint8_t i = 1; i < length; ++i, low = 0x80, high = 0xbf) {
    if (i == text.size()) return {0xfffd, i, kCutShort};
    const auto byte = static_cast<uint8_t>(text[i]);
    if (byte < low || byte > high) return {0xfffd, i, kInvalid};
    code = code << 6 | (byte & 0x3f);
  }
  return {code, length, kValid};
}

// The text must not be empty.
Utf8Char last_char(std::string_view text);
size_t valid_utf8_prefix(std::string_view text);
void append_utf8(char32_t code, std::string& out);

}  // namespace lanner
