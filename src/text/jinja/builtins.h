#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace lanner::jinja {

// Null if the value has no such method.
Builtin find_method(const Value& value, std::string_view name);
Value call_method(const Value& value, std::string_view name, const Arguments& arguments);

// These throw if there is none of that name.
Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& value, const Arguments& arguments);
bool has_filter(std::string_view name);

// The filters that work on sequences and dicts.
const Builtins& sequence_filters();

// range, dict, raise_exception and the like; undefined for any other name.
Value find_global(std::string_view name);
// What dict(...) and namespace(...) make of their arguments.
Dict dict_from(const Arguments& arguments);

}  // namespace lanner::jinja
