#include "text/jinja/printing.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>

#include "text/jinja/operators.h"

namespace lanner::jinja {
namespace {

using Type = Value::Type;

// fmt's shortest form turns to an exponent where Python's does.
std::string float_repr(double number) {
  std::string digits = str("{}", number);
  return digits.find_first_not_of("-0123456789") == std::string::npos ? digits + ".0" : digits;
}

bool escape_briefly(char32_t character, std::u32string_view escaped, std::string_view letters,
                    std::string& with) {
  const size_t index = escaped.find(character);
  if (index != std::u32string_view::npos) with = {'\\', letters[index]};
  return index != std::u32string_view::npos;
}

void append_quoted(Text& out, const Text& text) {
  const bool doubled = text.find("'") != Text::npos && text.find("\"") == Text::npos;
  const std::string_view quote = doubled ? "\"" : "'";
  out.append(quote).append_replacing(text, [&](char32_t character, std::string& with) {
    if (character == '\'' && doubled) return false;
    if (escape_briefly(character, U"'\\\n\r\t", "'\\nrt", with)) return true;
    if (is_printable(character)) return false;
    const uint32_t code = character;
    with = code <= 0xff     ? str("\\x{:02x}", code)
           : code <= 0xffff ? str("\\u{:04x}", code)
                            : str("\\U{:08x}", code);
    return true;
  });
  out.append(quote);
}

class JsonWriter {
 public:
  explicit JsonWriter(const Arguments& options)
      : ascii_(options.flag(0, "ensure_ascii")), sorted_(options.flag(3, "sort_keys")) {
    if (const Value* indent = options.given(1, "indent")) {
      indent_ = indent->is_string() ? *indent : apply(Operator::Multiply, " ", *indent);
      comma_ = ",";
    }
    if (const Value* separators = options.given(2, "separators")) {
      comma_ = get_item(*separators, int64_t{0});
      colon_ = get_item(*separators, int64_t{1});
    }
  }

  Text take() { return std::move(out_); }

  void write(const Value& value) {
    if (value.is_string()) {
      write_string(value.text());
    } else if (value.is_dict()) {
      std::vector<Dict::Entry> entries = value.dict().entries();
      if (sorted_) {
        std::ranges::stable_sort(entries, [](const Dict::Entry& a, const Dict::Entry& b) {
          return compare(a.first, b.first) < 0;
        });
      }
      write_each("{", entries.size(), "}", [&](size_t i) {
        const Value& key = entries[i].first;
        write_string((key.is_string() ? key : to_json(key, {})).text());
        out_.append(colon_.text());
        write(entries[i].second);
      });
    } else if (value.is_list()) {
      write_each("[", value.items().size(), "]", [&](size_t i) { write(value.items()[i]); });
    } else if (value.is_none()) {
      out_.append("null");
    } else if (!value.is_number()) {
      value.reject("something that JSON can hold");
    } else if (value.type() == Type::Bool) {
      out_.append(value.truthy() ? "true" : "false");
    } else if (const double number = value.number(); !std::isfinite(number)) {
      out_.append(std::isnan(number) ? "NaN" : number < 0 ? "-Infinity" : "Infinity");
    } else {
      append_repr(out_, value);
    }
  }

 private:
  template <class Write>
  void write_each(std::string_view open, size_t count, std::string_view close, Write write_item) {
    out_.append(open);
    ++level_;
    for (size_t i = 0; i < count; ++i) {
      if (i > 0) out_.append(comma_.text());
      break_line();
      write_item(i);
    }
    --level_;
    if (count > 0) break_line();
    out_.append(close);
  }

  void break_line() {
    if (indent_.is_string()) out_.append("\n").append_repeated(indent_.text(), level_);
  }

  void write_string(const Text& text) {
    out_.append("\"").append_replacing(text, [&](char32_t character, std::string& with) {
      if (escape_briefly(character, U"\"\\\n\r\t\b\f", "\"\\nrtbf", with)) return true;
      if (character >= 0x20 && (!ascii_ || character < 0x7f)) return false;
      const uint32_t code = character;
      with = code <= 0xffff
                 ? str("\\u{:04x}", code)
                 : str("\\u{:04x}\\u{:04x}", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
      return true;
    });
    out_.append("\"");
  }

  bool ascii_, sorted_;
  Value indent_, comma_ = ", ", colon_ = ": ";
  int level_ = 0;
  Text out_;
};

// `spec` is what stands between the percent sign and the conversion, as in "-8.2".
void append_converted(Text& out, std::string_view spec, char conversion, const Value& value) {
  if (conversion == 's' || conversion == 'r') {
    Text text;
    (conversion == 's' ? append_str : append_repr)(text, value);
    int width = 0;
    const char* last = spec.data() + spec.size();
    if (std::from_chars(spec.data(), last, width).ptr != last)
      fail<TemplateError>("the format %{}{} is not supported", spec, conversion);
    const int64_t padding =
        std::abs(int64_t{width}) - static_cast<int64_t>(count_characters(text.view()));
    out.append_repeated(Text(" "), width > 0 ? padding : 0).append(text);
    out.append_repeated(Text(" "), width < 0 ? padding : 0);
    return;
  }
  const bool whole = std::string_view("dixXo").find(conversion) != Text::npos;
  if (!whole && std::string_view("eEfFgG").find(conversion) == Text::npos) {
    fail<TemplateError>("the format %{} is not supported", conversion);
  }
  Budget::spend(1000);
  const std::string pattern = str("%{}{}{}", spec, whole ? "ll" : "", conversion);
  char buffer[512];
  const int size =
      spec.size() > 5 ? -1
      : whole ? snprintf(buffer, sizeof buffer, pattern.c_str(),
                         value.is_integer() ? value.integer() : llround(trunc(value.number())))
              : snprintf(buffer, sizeof buffer, pattern.c_str(), value.number());
  if (size < 0 || size >= int{sizeof buffer}) fail<TemplateError>("a format is too wide");
  out.append(buffer);
}

}  // namespace

void append_str(Text& out, const Value& value) {
  if (value.is_string()) {
    out.append(value.text());
  } else if (!value.is_undefined()) {
    append_repr(out, value);
  }
}

void append_repr(Text& out, const Value& value) {
  std::string_view separator;
  switch (value.type()) {
    case Type::Undefined: out.append("Undefined"); break;
    case Type::None: out.append("None"); break;
    case Type::Bool: out.append(value.truthy() ? "True" : "False"); break;
    case Type::Int: out.append(std::to_string(value.integer())); break;
    case Type::Unsigned: out.append(std::to_string(static_cast<uint64_t>(value.integer_))); break;
    case Type::Float: out.append(float_repr(value.number())); break;
    case Type::String:
    case Type::Markup: append_quoted(out, value.text()); break;
    case Type::List:
    case Type::Tuple:
    case Type::Generator: {
      const bool tuple = value.type() == Type::Tuple;
      out.append(tuple ? "(" : "[");
      for (const Value& item : value.items()) {
        append_repr(out.append(std::exchange(separator, ", ")), item);
      }
      out.append(!tuple ? "]" : value.items().size() == 1 ? ",)" : ")");
      break;
    }
    case Type::Dict:
      out.append("{");
      for (const auto& [key, item] : value.dict().entries()) {
        append_repr(out.append(std::exchange(separator, ", ")), key);
        append_repr(out.append(": "), item);
      }
      out.append("}");
      break;
    case Type::Object: out.append("<object>"); break;
  }
}

Value to_str(const Value& value) {
  if (value.is_string()) return value;
  Text text;
  append_str(text, value);
  return text;
}

Value to_json(const Value& value, const Arguments& options) {
  JsonWriter writer(options);
  writer.write(value);
  return writer.take();
}

Value escape_html(const Value& value) {
  if (value.type() == Type::Markup) return value;
  Text escaped;
  escaped.append_replacing(to_str(value).text(), [](char32_t character, std::string& with) {
    static constexpr const char* kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    const size_t index = std::u32string_view(U"&<>'\"").find(character);
    if (index != Text::npos) with = kEntities[index];
    return index != Text::npos;
  });
  return {std::move(escaped), Type::Markup};
}

Value format_with_percent(const Text& pattern, const Value& values) {
  const std::vector<Value> items =
      values.type() == Type::Tuple ? values.items() : std::vector{values};
  const std::string_view view = pattern.view();
  Budget::spend(view.size() / 8);
  Text out;
  size_t position = 0, used = 0;
  for (size_t percent; (percent = pattern.find("%", position)) != Text::npos;) {
    out.append(pattern, position, percent);
    size_t spec = percent + 1;
    const Value* value = nullptr;
    if (view.substr(spec).starts_with('(')) {
      const size_t close = pattern.find(")", spec);
      if (close != Text::npos) value = values.dict().find(view.substr(spec + 1, close - spec - 1));
      if (!value) fail<TemplateError>("a format names a key that is missing");
      spec = close + 1;
    }
    const size_t conversion = view.find_first_not_of("#0123456789-+ .", spec);
    if (conversion == Text::npos) fail<TemplateError>("a format is incomplete");
    position = conversion + 1;
    if (view[conversion] == '%') {
      out.append(pattern, conversion, position);
      continue;
    }
    if (!value && used == items.size()) fail<TemplateError>("a format has too few values");
    append_converted(out, view.substr(spec, conversion - spec), view[conversion],
                     value ? *value : items[used++]);
  }
  return std::move(out.append(pattern, position));
}

Value format_with_braces(const Value& pattern, const Arguments& arguments) {
  const std::string_view view = pattern.view();
  Budget::spend(view.size() / 8);
  Text out;
  size_t position = 0, used = 0;
  for (size_t brace; (brace = view.find_first_of("{}", position)) != Text::npos;) {
    const bool doubled = view.substr(brace + 1).starts_with(view[brace]);
    out.append(pattern.text(), position, brace + doubled);
    position = brace + 2;
    if (doubled) continue;
    const size_t close = view.find('}', brace + 1);
    if (view[brace] == '}' || close == Text::npos) fail<TemplateError>("a format has a lone brace");
    position = close + 1;
    const std::string_view field = view.substr(brace + 1, close - brace - 1);
    const std::string_view name = field.substr(0, field.find_first_of(":!"));
    size_t index = name.empty() ? used++ : SIZE_MAX;
    std::from_chars(name.data(), name.data() + name.size(), index);
    const Value& value = arguments.require(index, name);
    const std::string_view spec = field.substr(std::min(field.size(), name.size() + 1));
    if (spec.empty()) {
      append_str(out, value);
    } else if (spec.find_first_not_of("0123456789+.") == spec.size() - 1) {
      append_converted(out, spec.substr(0, spec.size() - 1), spec.back(), value);
    } else {
      fail<TemplateError>("the format {{:{}}} is not supported", spec.substr(0, 20));
    }
  }
  return std::move(out.append(pattern.text(), position));
}

}  // namespace lanner::jinja
