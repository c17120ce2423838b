#include "text/reply/bare_arguments.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/reply/json_text.h"

namespace lanner {

void BareArguments::begin_call(std::string_view name, ValueSchema schema, ReplyOutput& out) {
  schema_ = std::move(schema);
  out.begin_call(name);
  out.arguments("{");
}

void BareArguments::begin_value(std::string key) {
  key_ = std::move(key);
  value_schema_ = schema_.member(key_);
  types_ = value_schema_.types();
  streaming_ = false;
  streamed_bytes_ = 0;
}

// A string streams once it is too long to be `null` or `false`. Other values wait for their end.
void BareArguments::stream_value(std::string_view text, ReplyOutput& out) {
  constexpr uint8_t kWords = kNullType | kBooleanType;
  if (!streaming_) {
    if (written_ < arguments_.size() || (types_ & ~kWords) != kStringType) return;
    if (types_ != kStringType && trim(text).size() <= 5) return;
    out.arguments(key_json(key_) + '"');
    streaming_ = true;
  }
  out.arguments(json_escaped(text.substr(streamed_bytes_)));
  streamed_bytes_ = text.size();
}

void BareArguments::end_value(std::string text, ReplyOutput& out) {
  // Under a `oneOf`, a later argument may decide whether this one is a string.
  const bool waits =
      written_ < arguments_.size() ||
      (schema_.has_branches() && (types_ & kStringType) != 0 && typed_json(text, value_schema_));
  arguments_.push_back({key_, std::move(text)});
  given_.insert(key_);
  if (streaming_) {
    out.arguments("\"");
    ++written_;
  } else if (!waits) {
    write_argument(schema_, out);
  }
}

void BareArguments::write_waiting(ReplyOutput& out) {
  if (written_ == arguments_.size()) return;
  const ValueSchema best = schema_.best_branches([&](const ValueSchema& branch) {
    size_t misfits = missing_keys(branch);
    for (const auto& [key, text] : arguments_) {
      const ValueSchema value = branch.member(key);
      misfits += branch.key(key) != ValueSchema::Key::Declared ||
                 (!value.allows(text) && !typed_json(text, value));
    }
    return misfits;
  });
  while (written_ < arguments_.size()) write_argument(best, out);
}

void BareArguments::end_call(ReplyOutput& out) {
  write_waiting(out);
  out.arguments("}");
  out.end_call();
}

size_t BareArguments::missing_keys(const ValueSchema& schema) const {
  return std::ranges::count_if(schema.required(), [&](auto key) { return !is_given(key); });
}

std::string BareArguments::key_json(std::string_view key) const {
  return str("{}{}: ", written_ > 0 ? ", " : "", json_quoted(key));
}

void BareArguments::write_argument(const ValueSchema& schema, ReplyOutput& out) {
  const auto& [key, text] = arguments_[written_];
  out.arguments(key_json(key) + typed_json(text, schema.member(key)).value_or(json_quoted(text)));
  ++written_;
}

}  // namespace lanner
