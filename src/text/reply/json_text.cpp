#include "text/reply/json_text.h"

#include "base/json.h"

namespace lanner {
namespace {

// 0 if it is not JSON. `text` is trimmed.
unsigned type_of(std::string_view text) {
  // The library would also skip a byte-order mark, and stop at a NUL.
  if (text.starts_with('\xef') || text.find('\0') != text.npos || !Json::accept(text)) return 0;
  switch (text[0]) {
    case '"': return kJsonString;
    case 't':
    case 'f': return kJsonBoolean;
    case 'n': return kJsonNull;
    case '[': return kJsonArray;
    case '{': return kJsonObject;
    default: return kJsonNumber;
  }
}

}  // namespace

std::string json_quoted(std::string_view text) { return dump_json(text); }

std::string json_escaped(std::string_view text) {
  const std::string quoted = json_quoted(text);
  return quoted.substr(1, quoted.size() - 2);
}

std::optional<std::string> json_unquoted(std::string_view json) {
  if (type_of(json) != kJsonString) return std::nullopt;
  return parse_json(json, "a string").get<std::string>();
}

std::string json_from_bare(std::string_view text, unsigned types) {
  std::string_view json = trim(text);
  json = json == "True" ? "true" : json == "False" ? "false" : json == "None" ? "null" : json;
  return type_of(json) & types ? std::string(json) : json_quoted(text);
}

bool JsonScanner::read(ReplyInput& in, std::string& into) {
  while (!in.rest().empty()) {
    const char c = in.rest()[0];
    const bool closes = c == '}' || c == ']';
    // No JSON has a bare '<': the model has gone on to the markup that ends the call.
    if (!in_string_ && (c == '<' || (depth_ == 0 && (closes || c == ',')))) return true;
    const std::string_view byte = in.take(1);
    if (in_string_) {
      into += static_cast<uint8_t>(c) < 0x20 && !escaped_ ? json_escaped(byte) : std::string(byte);
      in_string_ = escaped_ || c != '"';
      escaped_ = !escaped_ && c == '\\';
      if (!in_string_ && depth_ == 0) return true;
      continue;
    }
    into += c;
    in_string_ = c == '"';
    depth_ += c == '{' || c == '[';
    if (closes && --depth_ == 0) return true;
  }
  return false;
}

bool ArgumentsStream::read(ReplyInput& in, ReplyOutput& out) {
  if (!begun_) {
    if (!in.skip()) return false;
    if (in.rest()[0] != '{') return true;
    begun_ = true;
  }
  std::string text;
  const bool done = scanner_.read(in, text);
  out.arguments(text);
  return done;
}

}  // namespace lanner
