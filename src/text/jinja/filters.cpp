// Jinja's filters for strings and numbers.

#include <charconv>
#include <cmath>
#include <optional>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace lanner::jinja {
namespace {

using Type = Value::Type;

template <class Number, class... Base>
std::optional<Number> parse_number(std::string_view text, Base... base) {
  const ByteRange kept = stripped(text, Ends::Both);
  text = text.substr(kept.begin, kept.end - kept.begin);
  if (text.starts_with('+')) text.remove_prefix(1);
  Budget::spend(text.size() / 8);
  Number number{};
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, number, base...);
  return error == std::errc() && end == last ? std::optional(number) : std::nullopt;
}

std::optional<double> as_float(const Value& value) {
  if (value.is_string()) return parse_number<double>(value.view());
  if (value.is_number() || value.is_undefined()) return value.number();
  return std::nullopt;
}

Value to_float(const Value& value, const Arguments& arguments) {
  if (const auto number = as_float(value)) return *number;
  const Value* fallback = arguments.find(0, "default");
  return fallback ? *fallback : 0.0;
}

Value to_int(const Value& value, const Arguments& arguments) {
  if (value.is_integer()) return value.integer();
  if (const int64_t base = arguments.integer(1, "base", 10);
      value.is_string() && base >= 2 && base <= 36) {
    if (const auto whole = parse_number<int64_t>(value.view(), static_cast<int>(base)))
      return *whole;
  }
  if (const auto number = as_float(value); number && std::abs(*number) < 0x1p63) {
    return static_cast<int64_t>(*number);
  }
  const Value* fallback = arguments.find(0, "default");
  return fallback ? *fallback : int64_t{0};
}

Value round_number(const Value& value, const Arguments& arguments) {
  const int64_t digits = arguments.integer(0, "precision", 0);
  const Value* method = arguments.given(1, "method");
  const double scale = std::pow(10.0, digits), number = value.number();
  if (method && method->view() == "ceil") return std::ceil(number * scale) / scale;
  if (method && method->view() == "floor") return std::floor(number * scale) / scale;
  if (digits >= 0 && (value.is_integer() || digits > 300)) return value;
  // Printing rounds the exact value, as Python does; scaling would round twice.
  const Value rounded = digits >= 0
                            ? *parse_number<double>(str("{:.{}f}", number, digits))
                            : std::nearbyint(number * scale) * std::pow(10.0, -1.0 * digits);
  return value.is_integer() ? to_int(rounded, {}) : rounded;
}

Value fall_back(const Value& value, const Arguments& arguments) {
  if (!value.is_undefined() && (!arguments.flag(1, "boolean") || value.truthy())) return value;
  const Value* fallback = arguments.find(0, "default_value");
  return fallback ? *fallback : "";
}

Value indent(const Value& value, const Arguments& arguments) {
  const Value* width = arguments.given(0, "width");
  const Value margin = !width               ? "    "
                       : width->is_string() ? *width
                                            : apply(Operator::Multiply, " ", *width);
  const Value lines = call_method(apply(Operator::Concatenate, value, "\n"), "splitlines", {});
  Text out;
  for (const Value& line : lines.items()) {
    const bool first = &line == lines.items().data();
    if (!first) out.append("\n");
    if (first ? arguments.flag(1, "first") : line.truthy() || arguments.flag(2, "blank")) {
      out.append(margin.text());
    }
    out.append(line.text());
  }
  return out;
}

// Unlike str.title, this starts a word only after a space, a hyphen or an opening bracket.
Value title(const Value& value, const Arguments&) {
  const Value text = to_str(value);
  Text out;
  size_t word = 0;
  for (size_t position = 0; position < text.view().size();) {
    const char32_t character = next_character(text.view(), position);
    if (is_space(character) || std::u32string_view(U"-({[<").find(character) != Text::npos ||
        position == text.view().size()) {
      size_t second = word;
      next_character(text.view(), second);
      out.append(change_case(text.text().slice(word, second), Case::Upper));
      out.append(change_case(text.text().slice(second, position), Case::Lower));
      word = position;
    }
  }
  return out;
}

Value truncate(const Value& value, const Arguments& arguments) {
  const int64_t size = arguments.integer(0, "length", 255);
  const Value* given = arguments.given(2, "end");
  const Value end = given ? *given : "...";
  const Value most = apply(Operator::Add, size, arguments.integer(3, "leeway", 5));
  if (compare(length(value), most) <= 0) return value;
  Value kept =
      get_slice(value, Value::none(), apply(Operator::Subtract, size, length(end)), Value::none());
  if (!arguments.flag(1, "killwords")) {
    kept = Value(call_method(kept, "rsplit", {{" ", int64_t{1}}}).items()[0]);
  }
  return apply(Operator::Add, kept, end);
}

Value count_words(const Value& value, const Arguments&) {
  const Value text = to_str(value);
  Budget::spend(text.view().size() / 8);
  size_t words = 0;
  bool in_word = false;
  for (size_t position = 0; position < text.view().size();) {
    const char32_t character = next_character(text.view(), position);
    const bool wordy = is_letter(character) || is_digit(character) || character == '_';
    words += !std::exchange(in_word, wordy) && wordy;
  }
  return words;
}

Value replace(const Value& value, const Arguments& arguments) {
  return call_method(to_str(value), "replace",
                     {{to_str(arguments.require(0, "old")), to_str(arguments.require(1, "new")),
                       arguments.integer(2, "count", -1)}});
}

Value format(const Value& value, const Arguments& arguments) {
  return format_with_percent(to_str(value).text(), arguments.named.empty()
                                                       ? Value(arguments.positional, Type::Tuple)
                                                       : Value(dict_from(arguments)));
}

template <Case wanted>
Value recase(const Value& value, const Arguments&) {
  return change_case(to_str(value).text(), wanted);
}

Value escape(const Value& value, const Arguments&) { return escape_html(value); }

const Builtins kFilters = {
    {"abs",
     [](const Value& value, const Arguments&) {
       return apply(Operator::Multiply, value, int64_t{value.number() < 0 ? -1 : 1});
     }},
    {"capitalize", recase<Case::Capitalized>},
    {"center",
     [](const Value& value, const Arguments& arguments) {
       return call_method(to_str(value), "center", {{arguments.integer(0, "width", 80)}});
     }},
    {"d", fall_back},
    {"default", fall_back},
    {"e", escape},
    {"escape", escape},
    {"float", to_float},
    {"format", format},
    {"indent", indent},
    {"int", to_int},
    {"lower", recase<Case::Lower>},
    {"replace", replace},
    {"round", round_number},
    {"safe", [](const Value& value,
                const Arguments&) { return Value(to_str(value).text().slice(0), Type::Markup); }},
    {"string", [](const Value& value, const Arguments&) { return to_str(value); }},
    {"title", title},
    {"tojson", to_json},
    {"trim",
     [](const Value& value, const Arguments& arguments) {
       return call_method(to_str(value), "strip", arguments);
     }},
    {"truncate", truncate},
    {"upper", recase<Case::Upper>},
    {"wordcount", count_words},
};

Builtin find_filter(std::string_view name) {
  Budget::spend(name.size() / 64);
  for (const Builtins* filters : {&kFilters, &sequence_filters()}) {
    if (const auto found = filters->find(name); found != filters->end()) return found->second;
  }
  return nullptr;
}

}  // namespace

bool has_filter(std::string_view name) { return find_filter(name) != nullptr; }

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments) {
  const Budget::Level level;
  const Builtin filter = find_filter(name);
  if (!filter) fail<TemplateError>("there is no filter named '{}'", name.substr(0, 40));
  return filter(value, arguments);
}

}  // namespace lanner::jinja
