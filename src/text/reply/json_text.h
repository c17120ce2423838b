#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/reply/streaming_parser.h"

namespace lanner {

// A set of JSON's types.
enum JsonTypes : unsigned {
  kJsonString = 1,
  kJsonNumber = 2,
  kJsonBoolean = 4,
  kJsonNull = 8,
  kJsonArray = 16,
  kJsonObject = 32,
  kAnyJsonType = 63,
};

std::string json_escaped(std::string_view text);  // with no quotes around it
std::string json_quoted(std::string_view text);
// Nothing if `json` is not a JSON string.
std::optional<std::string> json_unquoted(std::string_view json);

// JSON for a value that a model wrote bare: the text itself if it is JSON of one of the types,
// Python's True, False and None included, and otherwise the text as a string.
std::string json_from_bare(std::string_view text, unsigned types);

// Finds the end of one JSON value as it streams, without judging it.
class JsonScanner {
 public:
  // Moves the value's text to `into`, and returns whether it has ended. Line breaks in strings,
  // which models write and JSON forbids, are escaped.
  bool read(ReplyInput& in, std::string& into);

 private:
  size_t depth_ = 0;
  bool in_string_ = false, escaped_ = false;
};

// Streams the JSON object that comes next as the latest call's arguments.
class ArgumentsStream {
 public:
  // Returns whether the object has ended, or turned out not to be there.
  bool read(ReplyInput& in, ReplyOutput& out);

 private:
  JsonScanner scanner_;
  bool begun_ = false;
};

}  // namespace lanner
