#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"

namespace lanner::jinja {
namespace {

using Type = Value::Type;

int64_t integer_arithmetic(Operator op, int64_t a, int64_t b) {
  int64_t result = 0;
  bool overflow = false;
  if (op == Operator::Add) {
    overflow = __builtin_add_overflow(a, b, &result);
  } else if (op == Operator::Subtract) {
    overflow = __builtin_sub_overflow(a, b, &result);
  } else if (op == Operator::Multiply) {
    overflow = __builtin_mul_overflow(a, b, &result);
  } else if (op == Operator::Power) {
    result = 1;
    // Past 64 factors the product has overflowed, or only its sign can still change.
    for (int64_t i = b > 64 ? 64 + b % 2 : b; i > 0 && !overflow; --i) {
      overflow = __builtin_mul_overflow(result, a, &result);
    }
  } else if (!(overflow = a == INT64_MIN && b == -1)) {
    const bool round_down = a % b != 0 && (a < 0) != (b < 0);
    result = op == Operator::Modulo ? a % b + (round_down ? b : 0) : a / b - round_down;
  }
  if (overflow) fail<TemplateError>("an integer does not fit in 64 bits");
  return result;
}

Value arithmetic(Operator op, const Value& left, const Value& right) {
  const double a = left.number(), b = right.number();
  if (b == 0 && op >= Operator::Divide && op <= Operator::Modulo) {
    fail<TemplateError>("division by zero");
  }
  if (op == Operator::Divide) return a / b;
  if (left.is_integer() && right.is_integer() && (op != Operator::Power || b >= 0)) {
    return integer_arithmetic(op, left.integer(), right.integer());
  }
  if (op == Operator::Add) return a + b;
  if (op == Operator::Subtract) return a - b;
  if (op == Operator::Multiply) return a * b;
  if (op == Operator::Power) return std::pow(a, b);
  double rest = std::fmod(a, b);
  if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
  return op == Operator::Modulo ? std::copysign(rest, b)
                                : std::copysign(std::round((a - rest) / b), a / b);
}

Value add(const Value& left, const Value& right) {
  if (left.is_string()) {
    const bool markup = left.type() == Type::Markup || right.type() == Type::Markup;
    if (!right.is_string()) right.reject("a string");
    Text sum;
    sum.append((markup ? escape_html(left) : left).text());
    sum.append((markup ? escape_html(right) : right).text());
    return {std::move(sum), markup ? Type::Markup : Type::String};
  }
  if (!left.is_list()) return arithmetic(Operator::Add, left, right);
  std::vector<Value> sum = left.items();
  sum.insert(sum.end(), right.items().begin(), right.items().end());
  return {std::move(sum), left.type()};
}

Value multiply(const Value& left, const Value& right) {
  if (left.is_number() && right.is_number()) return arithmetic(Operator::Multiply, left, right);
  const Value& repeated = left.is_number() ? right : left;
  const int64_t times = (left.is_number() ? left : right).integer();
  if (repeated.is_string()) return std::move(Text().append_repeated(repeated.text(), times));
  const std::vector<Value>& items = repeated.items();
  std::vector<Value> product;
  Budget::Lease lease;
  for (int64_t i = 0; i < times && !items.empty(); ++i) {
    Budget::spend(items.size());
    lease.grow(2 * items.size() * sizeof(Value));
    product.insert(product.end(), items.begin(), items.end());
  }
  return {std::move(product), repeated.type()};
}

bool contains(const Value& container, const Value& item) {
  if (container.is_string()) return container.text().find(item.view()) != Text::npos;
  if (container.is_dict()) return container.dict().find_value(item) != nullptr;
  const Value list = iterated(container);
  return std::ranges::any_of(list.items(), [&](const Value& other) { return equal(item, other); });
}

// The positions that a slice takes.
struct Stride {
  int64_t first, step, count;
};

Stride resolve_slice(size_t size, const Value& start, const Value& stop, const Value& by) {
  const auto count = static_cast<int64_t>(size);
  const int64_t step = by.is_none() ? 1 : std::clamp(by.integer(), -count - 1, count + 1);
  if (step == 0) fail<TemplateError>("a slice's step cannot be zero");
  const int64_t low = step > 0 ? 0 : -1, high = low + count;
  const auto resolve = [&](const Value& bound, int64_t fallback) {
    if (bound.is_none()) return fallback;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? count : 0), low, high);
  };
  const int64_t first = resolve(start, step > 0 ? low : high);
  const int64_t span = resolve(stop, step > 0 ? high : low) - first;
  return {first, step, std::max<int64_t>(0, (span + step - (step > 0 ? 1 : -1)) / step)};
}

Text slice_text(const Text& text, Stride stride) {
  Budget::spend(text.size() / 8);
  size_t position = 0;
  const auto move = [&](int64_t characters) {
    for (; characters > 0; --characters) next_character(text.view(), position);
    for (; characters < 0; ++characters) position = previous_character(text.view(), position);
  };
  const int64_t run = stride.step == 1 ? stride.count : 1;
  Text part;
  for (int64_t taken = 0; taken < stride.count; taken += run) {
    move(taken == 0 ? stride.first : stride.step - 1);
    const size_t begin = position;
    move(run);
    part.append(text, begin, position);
  }
  return part;
}

}  // namespace

Value apply(Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::Add: return add(left, right);
    case Operator::Multiply: return multiply(left, right);
    case Operator::Modulo:
      return left.is_string() ? format_with_percent(left.text(), right)
                              : arithmetic(op, left, right);
    case Operator::Subtract:
    case Operator::Divide:
    case Operator::FloorDivide:
    case Operator::Power: return arithmetic(op, left, right);
    case Operator::Concatenate: {
      Text joined;
      append_str(joined, left);
      append_str(joined, right);
      return joined;
    }
    case Operator::Equal: return equal(left, right);
    case Operator::NotEqual: return !equal(left, right);
    case Operator::Less: return compare(left, right) < 0;
    case Operator::LessEqual: return compare(left, right) <= 0;
    case Operator::Greater: return compare(left, right) > 0;
    case Operator::GreaterEqual: return compare(left, right) >= 0;
    case Operator::In: return contains(right, left);
    case Operator::NotIn: break;
  }
  return !contains(right, left);
}

bool equal(const Value& left, const Value& right) {
  Budget::spend();
  if (left.is_number() && right.is_number()) return compare(left, right) == 0;
  if (left.is_string() && right.is_string()) {
    return left.view().size() == right.view().size() && compare(left, right) == 0;
  }
  if (left.type() != right.type()) return false;
  if (left.is_list()) return std::ranges::equal(left.items(), right.items(), equal);
  if (!left.is_dict()) return left.object() == right.object();
  return length(left) == length(right) &&
         std::ranges::all_of(left.dict().entries(), [&](const Dict::Entry& entry) {
           const Value* other = right.dict().find_value(entry.first);
           return other && equal(entry.second, *other);
         });
}

std::partial_ordering compare(const Value& left, const Value& right) {
  if (left.is_integer() && right.is_integer()) return left.integer() <=> right.integer();
  if (left.is_string()) {
    Budget::spend_on_bytes(std::min(left.view().size(), right.view().size()));
    return left.view() <=> right.view();
  }
  if (!left.is_list()) return left.number() <=> right.number();
  const auto [a, b] = std::ranges::mismatch(left.items(), right.items(), equal);
  if (a == left.items().end() || b == right.items().end()) return length(left) <=> length(right);
  return compare(*a, *b);
}

size_t length(const Value& value) {
  if (value.is_undefined()) return 0;
  if (value.is_string()) return count_characters(value.view());
  return value.is_dict() ? value.dict().entries().size() : value.items().size();
}

Value iterated(const Value& value) {
  if (value.is_list()) return value;
  std::vector<Value> items;
  if (value.is_dict()) {
    for (const auto& entry : value.dict().entries()) items.push_back(entry.first);
  } else if (value.is_string()) {
    for (size_t position = 0; position < value.view().size();) {
      const size_t begin = position;
      next_character(value.view(), position);
      items.emplace_back(value.text().slice(begin, position));
    }
  } else if (!value.is_undefined()) {
    value.reject("something to iterate over");
  }
  return items;
}

std::vector<Value> pairs_of(const Dict& dict) {
  std::vector<Value> pairs;
  for (const auto& [key, value] : dict.entries()) {
    pairs.emplace_back(std::vector{key, value}, Type::Tuple);
  }
  return pairs;
}

Value get_attribute(const Value& value, std::string_view name) {
  if (value.is_undefined()) value.reject("something with attributes");
  if (Object* object = value.object()) return object->attribute(name);
  if (const Builtin method = find_method(value, name)) {
    return Value::closure([=](const Arguments& arguments) { return method(value, arguments); },
                          value);
  }
  const Value* item = value.is_dict() ? value.dict().find(name) : nullptr;
  return item ? *item : Value();
}

Value get_item(const Value& value, const Value& key) {
  if (value.is_undefined()) value.reject("something with items");
  if (value.is_dict()) {
    if (const Value* item = value.dict().find_value(key)) return *item;
  } else if (key.is_integer() && (value.is_list() || value.is_string())) {
    const auto size = static_cast<int64_t>(length(value));
    const int64_t index = key.integer() + (key.integer() < 0 ? size : 0);
    if (index < 0 || index >= size) return {};
    return value.is_list() ? value.items()[index] : slice_text(value.text(), {index, 1, 1});
  }
  return key.is_string() ? get_attribute(value, key.view()) : Value();
}

Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  const Stride stride = resolve_slice(length(value), start, stop, step);
  if (value.is_string()) return slice_text(value.text(), stride);
  const std::vector<Value>& items = value.items();
  std::vector<Value> part;
  for (int64_t i = 0; i < stride.count; ++i) part.push_back(items[stride.first + i * stride.step]);
  return {std::move(part), value.type()};
}

}  // namespace lanner::jinja
