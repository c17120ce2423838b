#include <algorithm>
#include <charconv>
#include <numeric>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace lanner::jinja {
namespace {

using Type = Value::Type;
using Values = std::vector<Value>;

Values items_of(const Value& value) { return iterated(value).items(); }

// Follows a path such as "function.name" or "calls.0". A null path leads to the item itself.
Value follow(Value item, const Value* path) {
  if (!path) return item;
  if (!path->is_string()) return get_item(item, *path);
  const Value steps = call_method(*path, "split", {{"."}});
  for (const Value& step : steps.items()) {
    int64_t index = 0;
    const char* last = step.view().data() + step.view().size();
    const auto [end, error] = std::from_chars(step.view().data(), last, index);
    item = get_item(item, error == std::errc() && end == last ? index : step);
  }
  return item;
}

// What to compare items by, given where the filter takes `case_sensitive` and `attribute`.
Values keys_of(const Values& items, bool case_sensitive, const Value* path) {
  Values keys;
  for (const Value& item : items) {
    Budget::spend();
    const Value key = follow(item, path);
    keys.push_back(key.is_string() && !case_sensitive ? change_case(key.text(), Case::Lower) : key);
  }
  return keys;
}

Values sorted(const Values& items, const Values& keys, bool reverse) {
  std::vector<size_t> order(items.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](size_t a, size_t b) {
    return !equal(keys[a], keys[b]) && compare(keys[reverse ? b : a], keys[reverse ? a : b]) < 0;
  });
  Values result;
  for (const size_t index : order) result.push_back(items[index]);
  return result;
}

Value sort(const Value& value, const Arguments& arguments) {
  const Values items = items_of(value);
  const Values keys =
      keys_of(items, arguments.flag(1, "case_sensitive"), arguments.given(2, "attribute"));
  return sorted(items, keys, arguments.flag(0, "reverse"));
}

Value sort_dict(const Value& value, const Arguments& arguments) {
  const Values pairs = pairs_of(value.dict());
  const Value* by = arguments.given(1, "by");
  const Value index = int64_t{by && by->view() == "value"};
  return sorted(pairs, keys_of(pairs, arguments.flag(0, "case_sensitive"), &index),
                arguments.flag(2, "reverse"));
}

template <Operator better>
Value extreme(const Value& value, const Arguments& arguments) {
  const Values items = items_of(value);
  const Values keys =
      keys_of(items, arguments.flag(0, "case_sensitive"), arguments.given(1, "attribute"));
  size_t best = 0;
  for (size_t i = 1; i < keys.size(); ++i) {
    if (apply(better, keys[i], keys[best]).truthy()) best = i;
  }
  return items.empty() ? Value() : items[best];
}

Value unique(const Value& value, const Arguments& arguments) {
  const Values items = items_of(value);
  const Values keys =
      keys_of(items, arguments.flag(0, "case_sensitive"), arguments.given(1, "attribute"));
  Dict seen;
  Values kept;
  for (size_t i = 0; i < items.size(); ++i) {
    if (!seen.find_value(keys[i])) kept.push_back(items[i]);
    seen.set(keys[i], true);
  }
  return {std::move(kept), Type::Generator};
}

Value map(const Value& value, const Arguments& arguments) {
  Values mapped;
  const Arguments rest = arguments.after(1);
  const Value* fallback = arguments.given(SIZE_MAX, "default");
  for (const Value& item : value.truthy() ? items_of(value) : Values()) {
    if (!arguments.positional.empty()) {
      mapped.push_back(apply_filter(arguments.positional[0].view(), item, rest));
      continue;
    }
    const Value found = follow(item, &arguments.require(0, "attribute"));
    mapped.push_back(found.is_undefined() && fallback ? *fallback : found);
  }
  return {std::move(mapped), Type::Generator};
}

enum class Keep : uint8_t { Passing, Failing };
enum class Subject : uint8_t { Item, Attribute };

template <Keep keep, Subject subject>
Value select(const Value& value, const Arguments& arguments) {
  const Value* path = subject == Subject::Attribute ? &arguments.require(0, "attribute") : nullptr;
  const Value* test = arguments.find(path ? 1 : 0, "");
  const Arguments rest = arguments.after(path ? 2 : 1);
  Values kept;
  for (const Value& item : value.truthy() ? items_of(value) : Values()) {
    Budget::spend();
    const Value tested = follow(item, path);
    const bool passes = test ? apply_test(test->view(), tested, rest) : tested.truthy();
    if (passes == (keep == Keep::Passing)) kept.push_back(item);
  }
  return {std::move(kept), Type::Generator};
}

Value join(const Value& value, const Arguments& arguments) {
  Values parts = keys_of(items_of(value), true, arguments.given(1, "attribute"));
  for (Value& part : parts) part = to_str(part);
  const Value* separator = arguments.find(0, "d");
  return call_method(separator ? to_str(*separator) : "", "join", {{Value(std::move(parts))}});
}

Value sum(const Value& value, const Arguments& arguments) {
  const Value* start = arguments.given(1, "start");
  Value total = start ? *start : int64_t{0};
  for (const Value& item : keys_of(items_of(value), true, arguments.given(0, "attribute"))) {
    total = apply(Operator::Add, total, item);
  }
  return total;
}

Value batch(const Value& value, const Arguments& arguments) {
  const int64_t size = arguments.require(0, "linecount").integer();
  const Value* filler = arguments.given(1, "fill_with");
  Values batches, current;
  for (const Value& item : items_of(value)) {
    if (std::cmp_equal(current.size(), size)) batches.emplace_back(std::exchange(current, {}));
    current.push_back(item);
  }
  if (!current.empty()) {
    const Value missing = apply(Operator::Subtract, size, current.size());
    const Value padding = apply(Operator::Multiply, filler ? Values{*filler} : Values(), missing);
    batches.push_back(apply(Operator::Add, std::move(current), padding));
  }
  return {std::move(batches), Type::Generator};
}

Value reverse(const Value& value, const Arguments&) {
  const Value reversed = get_slice(value.is_string() ? value : iterated(value), Value::none(),
                                   Value::none(), int64_t{-1});
  return value.is_string() ? reversed : Value(reversed.items(), Type::Generator);
}

template <int64_t index>
Value end_item(const Value& value, const Arguments&) {
  return get_item(value.is_string() ? value : iterated(value), index);
}

Value count(const Value& value, const Arguments&) { return length(value); }

}  // namespace

const Builtins& sequence_filters() {
  static const Builtins kFilters = {
      {"batch", batch},
      {"count", count},
      {"dictsort", sort_dict},
      {"first", end_item<0>},
      {"items",
       [](const Value& value, const Arguments&) {
         return Value(value.is_undefined() ? Values() : pairs_of(value.dict()), Type::Generator);
       }},
      {"join", join},
      {"last", end_item<-1>},
      {"length", count},
      {"list", [](const Value& value, const Arguments&) { return Value(items_of(value)); }},
      {"map", map},
      {"max", extreme<Operator::Greater>},
      {"min", extreme<Operator::Less>},
      {"reject", select<Keep::Failing, Subject::Item>},
      {"rejectattr", select<Keep::Failing, Subject::Attribute>},
      {"reverse", reverse},
      {"select", select<Keep::Passing, Subject::Item>},
      {"selectattr", select<Keep::Passing, Subject::Attribute>},
      {"sort", sort},
      {"sum", sum},
      {"unique", unique},
  };
  return kFilters;
}

}  // namespace lanner::jinja
