#include "text/chat/request_field.h"

#include <algorithm>
#include <cfloat>
#include <climits>
#include <cmath>

#include "base/error.h"
#include "base/json.h"

namespace lanner {
namespace {

constexpr size_t kMaxItems = 100'000;

bool is_whole_number(const Json& value) {
  return value.is_number() && std::trunc(value.get<double>()) == value.get<double>();
}

}  // namespace

RequestField::RequestField(const Json* value, std::string path)
    : value_(value && !value->is_null() ? value : nullptr), path_(std::move(path)) {}

RequestField RequestField::operator[](std::string_view key) const {
  const auto found = (value_ ? object() : json()).find(key);
  return {found == json().end() ? nullptr : &*found,
          str("{}{}{}", path_, path_.empty() ? "" : ".", key)};
}

const RequestField& RequestField::required() const {
  if (!value_) reject("");
  return *this;
}

const Json& RequestField::json() const {
  static const Json absent;
  return value_ ? *value_ : absent;
}

bool RequestField::is_string() const { return json().is_string(); }
bool RequestField::is_list() const { return json().is_array(); }

const std::string& RequestField::string() const {
  if (!is_string()) reject("must be a string");
  return value_->get_ref<const std::string&>();
}

bool RequestField::flag(bool fallback) const {
  if (value_ && !value_->is_boolean()) reject("must be true or false");
  return value_ ? value_->get<bool>() : fallback;
}

std::optional<float> RequestField::number() const {
  if (!value_) return std::nullopt;
  if (!value_->is_number() || std::abs(value_->get<double>()) > FLT_MAX) reject("must be a number");
  return value_->get<float>();
}

std::optional<int> RequestField::integer(int min, int max) const {
  if (!value_) return std::nullopt;
  if (!is_whole_number(*value_) || value_->get<double>() < min || value_->get<double>() > max) {
    reject(str("must be an integer from {} to {}", min, max));
  }
  return value_->get<int>();
}

std::optional<int> RequestField::limit(int min) const {
  if (!value_) return std::nullopt;
  if (!is_whole_number(*value_) || value_->get<double>() < min) {
    reject(str("must be an integer of at least {}", min));
  }
  return static_cast<int>(std::min<double>(value_->get<double>(), INT_MAX));
}

const Json& RequestField::object() const {
  if (!value_ || !value_->is_object()) reject("must be an object");
  return *value_;
}

std::vector<RequestField> RequestField::items() const {
  std::vector<RequestField> items;
  if (!value_) return items;
  if (!value_->is_array()) reject("must be a list");
  if (value_->size() > kMaxItems) reject(str("has more than {} items", kMaxItems));
  for (const Json& item : *value_) items.push_back({&item, str("{}[{}]", path_, items.size())});
  return items;
}

void RequestField::reject(std::string_view problem) const {
  fail<InvalidRequest>("{} {}", name(), value_ ? problem : "is missing");
}

}  // namespace lanner
