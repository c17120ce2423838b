#include "text/jinja/text.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

namespace lanner::jinja {
namespace {

// By Knuth, Morris and Pratt. string_view::find can take the product of the two lengths.
size_t find_in_linear_time(std::string_view text, std::string_view needle, size_t from) {
  if (needle.size() <= 2) return text.find(needle, from);
  std::vector<uint32_t> borders(needle.size());
  const auto extend = [&](size_t matched, char next) {
    while (matched > 0 && needle[matched] != next) matched = borders[matched - 1];
    return matched + (needle[matched] == next);
  };
  for (size_t i = 1; i < needle.size(); ++i) borders[i] = extend(borders[i - 1], needle[i]);
  for (size_t at = from, matched = 0; at < text.size();) {
    matched = extend(matched, text[at++]);
    if (matched == needle.size()) return at - matched;
  }
  return text.npos;
}

auto first_range_ending_after(const std::vector<ByteRange>& ranges, size_t position) {
  return std::ranges::upper_bound(ranges, position, {}, &ByteRange::end);
}

utf8proc_category_t category(char32_t character) {
  return utf8proc_category(static_cast<int32_t>(character));
}

}  // namespace

Origin Text::origin_at(size_t position) const {
  const auto range = first_range_ending_after(marked_.from_request, position);
  const bool inside = range != marked_.from_request.end() && range->begin <= position;
  return inside ? Origin::Request : Origin::Template;
}

size_t Text::find(std::string_view needle, size_t from) const {
  if (from > size()) return npos;
  if (needle.empty()) return from;
  const size_t position = find_in_linear_time(marked_.text, needle, from);
  Budget::spend_on_bytes(std::min(position, size()) - from + needle.size());
  return position;
}

Text Text::slice(size_t begin, size_t end) const {
  Text part;
  part.append(*this, begin, end);
  return part;
}

Text& Text::append(std::string_view bytes, Origin origin) {
  append_bytes(bytes);
  if (origin == Origin::Request && !bytes.empty()) mark(size() - bytes.size(), size());
  return *this;
}

Text& Text::append(const Text& other, size_t begin, size_t end) {
  end = std::min(end, other.size());
  if (begin >= end) return *this;
  const size_t start = size();
  append_bytes(other.view().substr(begin, end - begin));
  const auto& ranges = other.marked_.from_request;
  for (auto range = first_range_ending_after(ranges, begin);
       range != ranges.end() && range->begin < end; ++range) {
    mark(start + std::max(range->begin, begin) - begin, start + std::min(range->end, end) - begin);
  }
  return *this;
}

Text& Text::append_repeated(const Text& other, int64_t times) {
  for (int64_t i = 0; i < times && other.size() > 0; ++i) append(other);
  return *this;
}

void Text::append_bytes(std::string_view bytes) {
  Budget::check_text_size(size() + bytes.size());
  Budget::spend_on_bytes(bytes.size());
  lease_.grow(bytes.size());
  marked_.text += bytes;
}

void Text::mark(size_t begin, size_t end) {
  auto& ranges = marked_.from_request;
  if (!ranges.empty() && ranges.back().end == begin) {
    ranges.back().end = end;
    return;
  }
  Budget::spend();
  lease_.grow(sizeof(ByteRange));
  ranges.push_back({begin, end});
}

size_t count_characters(std::string_view text) {
  Budget::spend(text.size() / 8);
  size_t count = 0;
  for (size_t position = 0; position < text.size(); ++count) next_character(text, position);
  return count;
}

std::string encode_character(char32_t character) {
  std::string bytes;
  append_utf8(character, bytes);
  return bytes;
}

bool is_space(char32_t character) {
  if (character < 0x80) {
    return (character >= 9 && character <= 13) || (character >= 28 && character <= 32);
  }
  return character == 0x85 || (category(character) >= UTF8PROC_CATEGORY_ZS &&
                               category(character) <= UTF8PROC_CATEGORY_ZP);
}

bool is_printable(char32_t character) {
  return character == ' ' || (category(character) != UTF8PROC_CATEGORY_CN &&
                              category(character) < UTF8PROC_CATEGORY_ZS);
}

bool is_letter(char32_t character) {
  return category(character) >= UTF8PROC_CATEGORY_LU && category(character) <= UTF8PROC_CATEGORY_LO;
}

bool is_digit(char32_t character) { return category(character) == UTF8PROC_CATEGORY_ND; }

Text change_case(const Text& text, Case wanted) {
  Text changed;
  bool raise = wanted != Case::Lower;
  changed.append_replacing(text, [&](char32_t character, std::string& with) {
    const auto code = static_cast<int32_t>(character);
    const int32_t mapped = raise ? utf8proc_toupper(code) : utf8proc_tolower(code);
    const bool sharp_s = raise && character == U'ß';
    with = !sharp_s ? encode_character(mapped) : wanted == Case::Upper ? "SS" : "Ss";
    if (wanted == Case::Capitalized) raise = false;
    if (wanted == Case::Title) raise = !utf8proc_islower(code) && !utf8proc_isupper(code);
    return sharp_s || mapped != code;
  });
  return changed;
}

ByteRange stripped(std::string_view text, Ends ends, const Text* characters) {
  const auto goes = [&](size_t begin, size_t& end) {
    Budget::spend();
    end = begin;
    const char32_t character = next_character(text, end);
    return characters ? characters->find(text.substr(begin, end - begin)) != Text::npos
                      : is_space(character);
  };
  ByteRange kept{0, text.size()};
  size_t next = 0;
  while (ends != Ends::Right && kept.begin < kept.end && goes(kept.begin, next)) kept.begin = next;
  while (ends != Ends::Left && kept.begin < kept.end) {
    const size_t last = previous_character(text, kept.end);
    if (!goes(last, next)) break;
    kept.end = last;
  }
  return kept;
}

}  // namespace lanner::jinja
