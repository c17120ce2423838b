// Jinja's tests: what may follow `is`.

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace lanner::jinja {
namespace {

using Type = Value::Type;

template <Type... types>
Value is_one_of(const Value& value, const Arguments&) {
  return ((value.type() == types) || ...);
}

template <Operator op>
Value relates(const Value& value, const Arguments& arguments) {
  return apply(op, value, arguments.require(0, "other"));
}

template <bool flag>
Value is_exactly(const Value& value, const Arguments&) {
  return value.type() == Type::Bool && value.truthy() == flag;
}

bool leaves(const Value& value, const Value& divisor, int64_t remainder) {
  return equal(apply(Operator::Modulo, value, divisor), remainder);
}

template <int64_t remainder>
Value has_parity(const Value& value, const Arguments&) {
  return leaves(value, int64_t{2}, remainder);
}

Value is_same(const Value& value, const Arguments& arguments) {
  const Value& other = arguments.require(0, "other");
  if (value.type() != other.type()) return false;
  if (value.is_list()) return &value.items() == &other.items();
  return value.is_dict() ? &value.dict() == &other.dict() : equal(value, other);
}

const Builtins kTests = {
    {"boolean", is_one_of<Type::Bool>},
    {"callable",
     [](const Value& value, const Arguments&) -> Value {
       return value.is_undefined() || (value.object() && value.object()->callable());
     }},
    {"defined",
     [](const Value& value, const Arguments&) -> Value { return !value.is_undefined(); }},
    {"divisibleby",
     [](const Value& value, const Arguments& arguments) -> Value {
       return leaves(value, arguments.require(0, "num"), 0);
     }},
    {"escaped", is_one_of<Type::Markup>},
    {"even", has_parity<0>},
    {"false", is_exactly<false>},
    {"filter",
     [](const Value& value, const Arguments&) -> Value { return has_filter(value.view()); }},
    {"float", is_one_of<Type::Float>},
    {"in", relates<Operator::In>},
    {"integer", is_one_of<Type::Int, Type::Unsigned>},
    {"iterable", is_one_of<Type::Undefined, Type::String, Type::Markup, Type::List, Type::Tuple,
                           Type::Generator, Type::Dict>},
    {"lower", [](const Value& value,
                 const Arguments&) { return call_method(to_str(value), "islower", {}); }},
    {"mapping", is_one_of<Type::Dict>},
    {"none", is_one_of<Type::None>},
    {"number", is_one_of<Type::Bool, Type::Int, Type::Unsigned, Type::Float>},
    {"odd", has_parity<1>},
    {"sameas", is_same},
    {"sequence",
     is_one_of<Type::Undefined, Type::String, Type::Markup, Type::List, Type::Tuple, Type::Dict>},
    {"string", is_one_of<Type::String, Type::Markup>},
    {"true", is_exactly<true>},
    {"undefined", is_one_of<Type::Undefined>},
    {"upper", [](const Value& value,
                 const Arguments&) { return call_method(to_str(value), "isupper", {}); }},
    {"==", relates<Operator::Equal>},
    {"eq", relates<Operator::Equal>},
    {"equalto", relates<Operator::Equal>},
    {"!=", relates<Operator::NotEqual>},
    {"ne", relates<Operator::NotEqual>},
    {"<", relates<Operator::Less>},
    {"lt", relates<Operator::Less>},
    {"lessthan", relates<Operator::Less>},
    {"<=", relates<Operator::LessEqual>},
    {"le", relates<Operator::LessEqual>},
    {">", relates<Operator::Greater>},
    {"gt", relates<Operator::Greater>},
    {"greaterthan", relates<Operator::Greater>},
    {">=", relates<Operator::GreaterEqual>},
    {"ge", relates<Operator::GreaterEqual>},
};

}  // namespace

bool apply_test(std::string_view name, const Value& value, const Arguments& arguments) {
  const auto found = kTests.find(name);
  if (found == kTests.end()) fail<TemplateError>("there is no test named '{}'", name.substr(0, 40));
  return found->second(value, arguments).truthy();
}

}  // namespace lanner::jinja
