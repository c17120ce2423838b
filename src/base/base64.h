#pragma once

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

// `what` names the text in an error.
inline std::string from_base64(std::string_view text, std::string_view what) {
  std::string bytes;
  uint32_t bits = 0;
  int held = 0;
  for (const char digit : text.substr(0, text.find_last_not_of('=') + 1)) {
    const size_t value = kBase64Digits.find(digit);
    if (value == kBase64Digits.npos) fail("{} is not base64", what);
    bits = bits << 6 | value;
    if ((held += 6) >= 8) bytes += static_cast<char>(bits >> (held -= 8));
  }
  return bytes;
}

}  // namespace lanner
