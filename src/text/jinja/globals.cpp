#include <ctime>

#include "base/os/calendar.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace lanner::jinja {
namespace {

constexpr size_t kMaxRange = 100'000;  // as in Jinja's sandbox

Value range(const Arguments& arguments) {
  const bool has_start = arguments.positional.size() > 1;
  const int64_t stop = arguments.require(has_start ? 1 : 0, "stop").integer();
  const int64_t step = arguments.integer(2, "step", 1);
  if (step == 0) fail<TemplateError>("a range's step cannot be zero");
  std::vector<Value> numbers;
  for (int64_t i = has_start ? arguments.positional[0].integer() : 0;
       step > 0 ? i < stop : i > stop;) {
    if (numbers.size() == kMaxRange) fail<TemplateError>("a range has over {} items", kMaxRange);
    numbers.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return numbers;
}

Value raise_exception(const Arguments& arguments) {
  throw Refusal(std::string(to_str(arguments.require(0, "message")).view().substr(0, 1000)));
}

Value strftime_now(const Arguments& arguments) {
  const Text& pattern = arguments.require(0, "format").text();
  Budget::spend(100 + pattern.size());
  const std::string now =
      format_time(std::string(pattern.view()), std::time(nullptr), TimeZone::Local);
  const bool trusted = pattern.slice(0).take().from_request.empty();
  return Text(now, trusted ? Origin::Template : Origin::Request);
}

Value joiner(const Arguments& arguments) {
  const Value* given = arguments.find(0, "sep");
  const Value separator = given ? *given : ", ";
  return Value::closure(
      [separator, used = false](const Arguments&) mutable {
        return std::exchange(used, true) ? separator : "";
      },
      separator);
}

}  // namespace

Dict dict_from(const Arguments& arguments) {
  Dict dict;
  for (const Value& source : arguments.positional) {
    const Value pairs = source.is_dict() ? pairs_of(source.dict()) : iterated(source);
    for (const Value& pair : pairs.items()) {
      dict.set(get_item(pair, int64_t{0}), get_item(pair, int64_t{1}));
    }
  }
  for (const auto& [name, value] : arguments.named) dict.set(Text(name), value);
  return dict;
}

Value find_global(std::string_view name) {
  if (name == "range") return Value::function(range);
  if (name == "dict") return Value::function(dict_from);
  if (name == "joiner") return Value::function(joiner);
  if (name == "raise_exception") return Value::function(raise_exception);
  if (name == "strftime_now") return Value::function(strftime_now);
  return {};
}

}  // namespace lanner::jinja
