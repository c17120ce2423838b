#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lanner::jinja {

struct Lexeme {
  enum class Kind : uint8_t {
    Data,        // text outside tags, with its whitespace already trimmed
    PrintBegin,  // {{
    BlockBegin,  // {%
    TagEnd,      // }} or %}
    Name,
    String,  // with its escapes decoded
    Integer,
    Float,
    Symbol,
    End,
  };

  Kind kind;
  std::string text;
  int line;
};

// As Jinja does with trim_blocks and lstrip_blocks. The last lexeme is End.
std::vector<Lexeme> lex(std::string_view source);

}  // namespace lanner::jinja
