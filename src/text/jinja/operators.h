#pragma once

#include <compare>
#include <cstdint>
#include <string_view>

#include "text/jinja/value.h"

// Python's operators, and Jinja's rules for looking things up.

namespace lanner::jinja {

enum class Operator : uint8_t {
  Add,
  Subtract,
  Multiply,
  Divide,
  FloorDivide,
  Modulo,
  Power,
  Concatenate,
  Equal,
  NotEqual,
  Less,
  LessEqual,
  Greater,
  GreaterEqual,
  In,
  NotIn,
};

Value apply(Operator op, const Value& left, const Value& right);
bool equal(const Value& left, const Value& right);
std::partial_ordering compare(const Value& left, const Value& right);

size_t length(const Value& value);
// A list of what iterating gives: items, keys or characters.
Value iterated(const Value& value);
// A dict's (key, value) tuples.
std::vector<Value> pairs_of(const Dict& dict);

// `value.name` prefers a method to an item, and `value[key]` an item to a method.
Value get_attribute(const Value& value, std::string_view name);
Value get_item(const Value& value, const Value& key);
// A bound that was left out is none.
Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step);

}  // namespace lanner::jinja
