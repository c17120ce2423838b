// The input is a template, and its variables as JSON.

#include "base/json.h"
#include "fuzz/fuzzing.h"
#include "text/jinja/template.h"

void lanner::fuzz(std::string_view input) {
  const std::vector<std::string_view> parts = split_input(input, 2);
  const jinja::Template parsed(parts[0]);
  const Json variables = parse_json(parts[1].empty() ? "{}" : parts[1], "the variables");
  if (!variables.is_object()) return;
  // So small that work which the limits fail to count shows as a timeout.
  const jinja::Limits limits = {.steps = 20'000, .text_bytes = 1 << 16, .memory_bytes = 1 << 20};
  const MarkedText marked =
      parsed.render(jinja::Value::from_json(variables, jinja::Origin::Request).dict(), limits);
  size_t end = 0;
  for (const ByteRange& range : marked.from_request) {
    require(end <= range.begin && range.begin <= range.end, "marks are ascending and disjoint");
    end = range.end;
  }
  require(end <= marked.text.size(), "marks lie inside the text");
}
