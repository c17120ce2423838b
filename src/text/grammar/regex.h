#pragma once

#include <string>
#include <string_view>

#include "text/grammar/char_dfa.h"

namespace lanner {

enum class RegexMatch : uint8_t {
  kWhole,
  kAnywhere,  // as a schema's `pattern` does
};

// The strings that the pattern matches. Throws InvalidRequest, quoting the pattern.
CharDfa compile_regex(std::string_view pattern, RegexMatch match, Budget& budget);

// A pattern that matches just this text.
std::string escape_regex(std::string_view text);

}  // namespace lanner
