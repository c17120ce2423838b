#include "text/chat/request_field.h"

#include "base/error.h"
#include "base/json.h"

namespace lanner {

RequestField::RequestField(const Json* value, std::string path)
    : value_(value && !value->is_null() ? value : nullptr), path_(std::move(path)) {}

RequestField RequestField::operator[](std::string_view key) const {
  const auto found = object().find(key);
  return {found == value_->end() ? nullptr : &*found,
          str("{}{}{}", path_, path_.empty() ? "" : ".", key)};
}

bool RequestField::is_string() const { return value_ && value_->is_string(); }

const std::string& RequestField::string() const {
  if (!is_string()) reject("must be a string");
  return value_->get_ref<const std::string&>();
}

bool RequestField::flag(bool fallback) const {
  if (value_ && !value_->is_boolean()) reject("must be true or false");
  return value_ ? value_->get<bool>() : fallback;
}

const Json& RequestField::object() const {
  if (!value_ || !value_->is_object()) reject("must be an object");
  return *value_;
}

std::vector<RequestField> RequestField::items() const {
  std::vector<RequestField> items;
  if (!value_) return items;
  if (!value_->is_array()) reject("must be a list");
  for (const Json& item : *value_) items.push_back({&item, str("{}[{}]", path_, items.size())});
  return items;
}

void RequestField::reject(std::string_view problem) const {
  fail<InvalidRequest>("{} {}", name(), value_ ? problem : "is missing");
}

}  // namespace lanner
