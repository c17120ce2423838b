// The methods of Python's str, list and dict that change nothing.

#include <algorithm>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace lanner::jinja {
namespace {

using Type = Value::Type;

template <Ends ends>
Value strip(const Value& self, const Arguments& arguments) {
  const Value* characters = arguments.given(0, "chars");
  const ByteRange kept = stripped(self.view(), ends, characters ? &characters->text() : nullptr);
  return {self.text().slice(kept.begin, kept.end), self.type()};
}

template <Case wanted>
Value recase_string(const Value& self, const Arguments&) {
  return change_case(self.text(), wanted);
}

// The part that the optional arguments `start` and `end` select.
Value window(const Value& self, const Arguments& arguments) {
  if (arguments.positional.size() < 2) return self;
  const Value* end = arguments.find(2, "end");
  return get_slice(self, arguments.positional[1], end ? *end : Value::none(), Value::none());
}

template <Ends end>
bool has_affix(std::string_view text, std::string_view affix) {
  Budget::spend_on_bytes(affix.size());
  return end == Ends::Left ? text.starts_with(affix) : text.ends_with(affix);
}

template <Ends end>
Value starts_or_ends_with(const Value& self, const Arguments& arguments) {
  const Value part = window(self, arguments);
  const auto matches = [&](const Value& affix) {
    return has_affix<end>(part.view(), affix.view());
  };
  const Value& affixes = arguments.require(0, "prefix");
  return affixes.is_list() ? std::ranges::any_of(affixes.items(), matches) : matches(affixes);
}

template <Ends end>
Value remove_affix(const Value& self, const Arguments& arguments) {
  const std::string_view affix = arguments.require(0, "prefix").view();
  if (!has_affix<end>(self.view(), affix)) return self;
  return end == Ends::Left ? self.text().slice(affix.size())
                           : self.text().slice(0, self.view().size() - affix.size());
}

// Up to `most` occurrences that do not overlap, all if negative, searching from one end. They are
// returned in ascending order.
std::vector<ByteRange> occurrences(const Text& text, std::string_view needle, Ends from,
                                   int64_t most) {
  if (from == Ends::Right && !needle.empty()) {
    const auto reversed = [](std::string_view view) {
      return std::string(view.rbegin(), view.rend());
    };
    auto found = occurrences(Text(reversed(text.view())), reversed(needle), Ends::Left, most);
    for (ByteRange& range : found) range = {text.size() - range.end, text.size() - range.begin};
    std::ranges::reverse(found);
    return found;
  }
  std::vector<ByteRange> found;
  Budget::Lease lease;
  for (size_t position = 0; most != 0 && (position = text.find(needle, position)) != Text::npos;) {
    lease.grow(2 * sizeof(ByteRange));
    found.push_back({position, position + needle.size()});
    most -= most > 0;
    position += needle.size();
    if (needle.empty() && position == text.size()) break;
    if (needle.empty()) next_character(text.view(), position);
  }
  return found;
}

std::vector<Value> split_at_spaces(const Text& text, Ends from, int64_t most) {
  std::vector<Value> words;
  std::string_view rest = text.view();
  while (true) {
    const ByteRange kept = stripped(rest, from);
    rest = rest.substr(kept.begin, kept.end - kept.begin);
    if (rest.empty()) break;
    size_t size = std::cmp_equal(words.size(), most) ? rest.size() : 0;
    while (size < rest.size()) {
      const size_t begin = from == Ends::Left ? size : previous_character(rest, rest.size() - size);
      size_t end = begin;
      if (is_space(next_character(rest, end))) break;
      size += end - begin;
    }
    const size_t begin =
        rest.data() - text.view().data() + (from == Ends::Left ? 0 : rest.size() - size);
    words.emplace_back(text.slice(begin, begin + size));
    rest = from == Ends::Left ? rest.substr(size) : rest.substr(0, rest.size() - size);
  }
  if (from == Ends::Right) std::ranges::reverse(words);
  return words;
}

template <Ends from>
Value split(const Value& self, const Arguments& arguments) {
  const Value* separator = arguments.given(0, "sep");
  const int64_t most = arguments.integer(1, "maxsplit", -1);
  if (!separator) return split_at_spaces(self.text(), from, most);
  if (separator->view().empty()) fail<TemplateError>("a separator cannot be empty");
  std::vector<Value> parts;
  size_t position = 0;
  for (const ByteRange& range : occurrences(self.text(), separator->view(), from, most)) {
    parts.emplace_back(self.text().slice(std::exchange(position, range.end), range.begin));
  }
  parts.emplace_back(self.text().slice(position));
  return parts;
}

template <Ends from>
Value partition(const Value& self, const Arguments& arguments) {
  const Text& text = self.text();
  const auto found = occurrences(text, arguments.require(0, "sep").view(), from, 1);
  const size_t edge = from == Ends::Left ? text.size() : 0;
  const ByteRange at = found.empty() ? ByteRange{edge, edge} : found[0];
  return {
      std::vector<Value>{text.slice(0, at.begin), text.slice(at.begin, at.end), text.slice(at.end)},
      Type::Tuple};
}

Value split_lines(const Value& self, const Arguments& arguments) {
  const std::string_view view = self.view();
  const bool keep_ends = arguments.flag(0, "keepends");
  Budget::spend(view.size() / 8);
  std::vector<Value> lines;
  size_t begin = 0;
  for (size_t position = 0; position < view.size();) {
    const size_t end = position;
    const char32_t character = next_character(view, position);
    if (std::u32string_view(U"\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029").find(character) ==
        Text::npos) {
      continue;
    }
    if (view.substr(end).starts_with("\r\n")) ++position;
    lines.emplace_back(
        self.text().slice(std::exchange(begin, position), keep_ends ? position : end));
  }
  if (begin < view.size()) lines.emplace_back(self.text().slice(begin));
  return lines;
}

Value replace_in_string(const Value& self, const Arguments& arguments) {
  const Text& with = arguments.require(1, "new").text();
  Text out;
  size_t position = 0;
  for (const ByteRange& range : occurrences(self.text(), arguments.require(0, "old").view(),
                                            Ends::Left, arguments.integer(2, "count", -1))) {
    out.append(self.text(), std::exchange(position, range.end), range.begin).append(with);
  }
  return std::move(out.append(self.text(), position));
}

template <Ends from>
Value find(const Value& self, const Arguments& arguments) {
  const Value part = window(self, arguments);
  const auto found = occurrences(part.text(), arguments.require(0, "sub").view(), from, 1);
  if (found.empty()) return int64_t{-1};
  const Value* start = arguments.given(1, "start");
  const size_t skipped = start ? length(get_slice(self, Value::none(), *start, Value::none())) : 0;
  return skipped + count_characters(part.view().substr(0, found[0].begin));
}

template <Ends from>
Value index_in_string(const Value& self, const Arguments& arguments) {
  Value index = find<from>(self, arguments);
  if (index.integer() < 0) fail<TemplateError>("the substring was not found");
  return index;
}

Value join_with_string(const Value& self, const Arguments& arguments) {
  const Value list = iterated(arguments.require(0, "iterable"));
  Text out;
  for (const Value& item : list.items()) {
    if (&item != list.items().data()) out.append(self.text());
    out.append(item.text());
    Budget::spend();
  }
  return out;
}

template <Ends sides>
Value pad(const Value& self, const Arguments& arguments) {
  const int64_t width = std::max<int64_t>(0, arguments.require(0, "width").integer());
  const int64_t missing = width - static_cast<int64_t>(length(self));
  const Value* given = arguments.given(1, "fillchar");
  const Value fill = given ? *given : " ";
  const int64_t left = sides == Ends::Left    ? missing
                       : sides == Ends::Right ? 0
                                              : missing / 2 + (missing > 0 && missing & width & 1);
  Text out;
  out.append_repeated(fill.text(), left).append(self.text());
  return std::move(out.append_repeated(fill.text(), missing - left));
}

bool is_letter_or_digit(char32_t character) { return is_letter(character) || is_digit(character); }

template <bool (*test)(char32_t)>
Value all_characters(const Value& self, const Arguments&) {
  Budget::spend(self.view().size() / 8);
  for (size_t position = 0; position < self.view().size();) {
    if (!test(next_character(self.view(), position))) return false;
  }
  return self.truthy();
}

template <Case wanted, Case other>
Value is_in_case(const Value& self, const Arguments&) {
  return change_case(self.text(), wanted).view() == self.view() &&
         change_case(self.text(), other).view() != self.view();
}

const Builtins kStringMethods = {
    {"capitalize", recase_string<Case::Capitalized>},
    {"center", pad<Ends::Both>},
    {"count",
     [](const Value& self, const Arguments& arguments) -> Value {
       const std::string_view needle = arguments.require(0, "sub").view();
       return occurrences(window(self, arguments).text(), needle, Ends::Left, -1).size();
     }},
    {"endswith", starts_or_ends_with<Ends::Right>},
    {"find", find<Ends::Left>},
    {"format", format_with_braces},
    {"index", index_in_string<Ends::Left>},
    {"isalnum", all_characters<is_letter_or_digit>},
    {"isalpha", all_characters<is_letter>},
    {"isdigit", all_characters<is_digit>},
    {"islower", is_in_case<Case::Lower, Case::Upper>},
    {"isspace", all_characters<is_space>},
    {"isupper", is_in_case<Case::Upper, Case::Lower>},
    {"join", join_with_string},
    {"ljust", pad<Ends::Right>},
    {"lower", recase_string<Case::Lower>},
    {"lstrip", strip<Ends::Left>},
    {"partition", partition<Ends::Left>},
    {"removeprefix", remove_affix<Ends::Left>},
    {"removesuffix", remove_affix<Ends::Right>},
    {"replace", replace_in_string},
    {"rfind", find<Ends::Right>},
    {"rindex", index_in_string<Ends::Right>},
    {"rjust", pad<Ends::Left>},
    {"rpartition", partition<Ends::Right>},
    {"rsplit", split<Ends::Right>},
    {"rstrip", strip<Ends::Right>},
    {"split", split<Ends::Left>},
    {"splitlines", split_lines},
    {"startswith", starts_or_ends_with<Ends::Left>},
    {"strip", strip<Ends::Both>},
    {"title", recase_string<Case::Title>},
    {"upper", recase_string<Case::Upper>},
};

Value copy(const Value& self, const Arguments&) { return self; }

Value refuse_change(const Value&, const Arguments&) {
  fail<TemplateError>("a template may not change a list or a dict; use a namespace");
}

const Builtins kListMethods = {
    {"append", refuse_change},
    {"copy", copy},
    {"count",
     [](const Value& self, const Arguments& arguments) -> Value {
       const Value& wanted = arguments.require(0, "value");
       return int64_t{std::ranges::count_if(
           self.items(), [&](const Value& item) { return equal(item, wanted); })};
     }},
    {"extend", refuse_change},
    {"index",
     [](const Value& self, const Arguments& arguments) -> Value {
       for (size_t i = 0; i < self.items().size(); ++i) {
         if (equal(self.items()[i], arguments.require(0, "value"))) return i;
       }
       fail<TemplateError>("the value is not in the list");
     }},
    {"pop", refuse_change},
};

const Builtins kDictMethods = {
    {"copy", copy},
    {"get",
     [](const Value& self, const Arguments& arguments) {
       const Value* value = self.dict().find_value(arguments.require(0, "key"));
       if (!value) value = arguments.find(1, "default");
       return value ? *value : Value::none();
     }},
    {"items", [](const Value& self, const Arguments&) -> Value { return pairs_of(self.dict()); }},
    {"keys", [](const Value& self, const Arguments&) { return iterated(self); }},
    {"values",
     [](const Value& self, const Arguments&) -> Value {
       std::vector<Value> values;
       for (const auto& entry : self.dict().entries()) values.push_back(entry.second);
       return values;
     }},
};

}  // namespace

Builtin find_method(const Value& value, std::string_view name) {
  const Builtins* methods = value.is_string() ? &kStringMethods
                            : value.is_dict() ? &kDictMethods
                            : value.is_list() ? &kListMethods
                                              : nullptr;
  if (!methods) return nullptr;
  Budget::spend(name.size() / 64);
  const auto found = methods->find(name);
  return found == methods->end() ? nullptr : found->second;
}

Value call_method(const Value& value, std::string_view name, const Arguments& arguments) {
  return find_method(value, name)(value, arguments);
}

}  // namespace lanner::jinja
