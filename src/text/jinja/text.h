#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "text/jinja/budget.h"
#include "text/tokenizer/marked_text.h"
#include "text/tokenizer/utf8.h"

namespace lanner::jinja {

enum class Origin : uint8_t { Template, Request };

// A UTF-8 string that remembers which of its bytes came from the request. Positions are in bytes.
class Text {
 public:
  static constexpr size_t npos = std::string_view::npos;

  Text() = default;
  explicit Text(std::string_view bytes, Origin origin = Origin::Template) { append(bytes, origin); }

  std::string_view view() const { return marked_.text; }
  size_t size() const { return marked_.text.size(); }
  Origin origin_at(size_t position) const;
  // In linear time, whatever the needle.
  size_t find(std::string_view needle, size_t from = 0) const;
  Text slice(size_t begin, size_t end = npos) const;

  Text& append(std::string_view bytes, Origin origin = Origin::Template);
  Text& append(const Text& other, size_t begin = 0, size_t end = npos);
  Text& append_repeated(const Text& other, int64_t times);

  // Appends `other`, with each character for which `replace(character, with)` returns true
  // replaced by `with`. A replacement has the origin of what it replaces.
  template <class Replace>
  Text& append_replacing(const Text& other, Replace replace);

  MarkedText take() && { return std::move(marked_); }

 private:
  void append_bytes(std::string_view bytes);
  void mark(size_t begin, size_t end);

  MarkedText marked_;
  Budget::Lease lease_;
};

// Reads the character at `position` and moves past it. A stray byte reads as U+FFFD.
inline char32_t next_character(std::string_view text, size_t& position) {
  const Utf8Char character = first_char(text.substr(position));
  position += character.valid() ? character.bytes : 1;
  return character.code;
}

// The start of the character that ends at `position`.
inline size_t previous_character(std::string_view text, size_t position) {
  const Utf8Char character = last_char(text.substr(0, position));
  return position - (character.valid() ? character.bytes : 1);
}

size_t count_characters(std::string_view text);
std::string encode_character(char32_t character);

// As Python's str defines them.
bool is_space(char32_t character);
bool is_printable(char32_t character);
bool is_letter(char32_t character);
bool is_digit(char32_t character);

enum class Case : uint8_t { Lower, Upper, Capitalized, Title };
Text change_case(const Text& text, Case wanted);

enum class Ends : uint8_t { Left, Right, Both };
// What is left once whitespace, or else any of `characters`, is taken from the ends.
ByteRange stripped(std::string_view text, Ends ends, const Text* characters = nullptr);

template <class Replace>
Text& Text::append_replacing(const Text& other, Replace replace) {
  Budget::spend(other.size() / 8);
  size_t copied = 0;
  std::string with;
  for (size_t position = 0; position < other.size();) {
    const size_t start = position;
    if (!replace(next_character(other.view(), position), with)) continue;
    append(other, copied, start).append(with, other.origin_at(start));
    copied = position;
  }
  return append(other, copied);
}

}  // namespace lanner::jinja
