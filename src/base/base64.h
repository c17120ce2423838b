#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"

namespace lanner {

inline constexpr std::string_view kBase64Digits =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

inline std::string to_base64(std::string_view bytes) {
  std::string text;
  uint32_t bits = 0;
  int held = 0;
  for (const uint8_t byte : bytes) {
    bits = bits << 8 | byte;
    for (held += 8; held >= 6; held -= 6) text += kBase64Digits[bits >> (held - 6) & 63];
  }
  if (held > 0) text += kBase64Digits[bits << (6 - held) & 63];
  return text.append(-text.size() % 4, '=');
}

// Also takes the alphabet for URLs, and skips white space. `what` names the text in an error.
inline std::string from_base64(std::string_view text, std::string_view what) {
  static constexpr int8_t kInvalid = -1, kSkipped = -2;
  static constexpr auto kValues = [] {
    std::array<int8_t, 256> values;
    values.fill(kInvalid);
    for (int8_t value = 0; const char digit : kBase64Digits) values[digit] = value++;
    values['-'] = values['+'];
    values['_'] = values['/'];
    for (const char space : {' ', '\t', '\r', '\n'}) values[space] = kSkipped;
    return values;
  }();
  std::string bytes;
  bytes.reserve(text.size() / 4 * 3 + 2);
  uint32_t bits = 0;
  int held = 0;
  for (const uint8_t digit : text.substr(0, text.find_last_not_of("= \t\r\n") + 1)) {
    if (kValues[digit] == kSkipped) continue;
    if (kValues[digit] == kInvalid) fail("{} is not base64", what);
    bits = bits << 6 | kValues[digit];
    if ((held += 6) >= 8) bytes += static_cast<char>(bits >> (held -= 8));
  }
  return bytes;
}

}  // namespace lanner
