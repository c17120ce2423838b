#pragma once

#include "text/jinja/value.h"

// Values as text, spelled as Python spells them.

namespace lanner::jinja {

void append_str(Text& out, const Value& value);
void append_repr(Text& out, const Value& value);
Value to_str(const Value& value);

// json.dumps, with its ensure_ascii, indent, separators and sort_keys.
Value to_json(const Value& value, const Arguments& options);
Value escape_html(const Value& value);

// `pattern % values`, and `pattern.format(...)`.
Value format_with_percent(const Text& pattern, const Value& values);
Value format_with_braces(const Value& pattern, const Arguments& arguments);

}  // namespace lanner::jinja
