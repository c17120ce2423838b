#pragma once

#include <charconv>
#include <span>
#include <string>

namespace lanner {

// As JSON, with just the digits that tell each float from its neighbours. All must be finite.
inline std::string float_list(std::span<const float> values) {
  std::string text = "[";
  for (const float value : values) {
    if (text.size() > 1) text += ',';
    char digits[32];
    const std::string_view number(digits, std::to_chars(digits, std::end(digits), value).ptr);
    text += number;
    if (number.find_first_of(".e") == number.npos) text += ".0";  // or it would be read as an int
  }
  return text + ']';
}

}  // namespace lanner
