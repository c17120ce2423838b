#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/streaming_parser.h"
#include "text/reply/value_schema.h"

namespace lanner {

// Writes the JSON of a call whose values are bare text between tags. The schema decides their
// types.
class BareArguments {
 public:
  void begin_call(std::string_view name, ValueSchema schema, ReplyOutput& out);
  void begin_value(std::string key);
  // `text` is all of the value so far.
  void stream_value(std::string_view text, ReplyOutput& out);
  void end_value(std::string text, ReplyOutput& out);
  // Writes the values that have waited, typed by the branches of the schema that fit the call best.
  void write_waiting(ReplyOutput& out);
  void end_call(ReplyOutput& out);

  const ValueSchema& schema() const { return schema_; }
  uint8_t value_types() const { return types_; }
  // Both count the value that is being read as given.
  bool is_given(std::string_view key) const { return key == key_ || given_.contains(key); }
  size_t missing_keys(const ValueSchema& schema) const;

 private:
  struct Argument {
    std::string key, text;
  };

  std::string key_json(std::string_view key) const;
  void write_argument(const ValueSchema& schema, ReplyOutput& out);

  ValueSchema schema_;
  std::vector<Argument> arguments_;  // that have ended
  size_t written_ = 0;               // how many of those have been sent
  std::set<std::string, std::less<>> given_;

  // Of the value that is being read:
  std::string key_;
  ValueSchema value_schema_;
  uint8_t types_ = 0;
  bool streaming_ = false;
  size_t streamed_bytes_ = 0;
};

}  // namespace lanner
