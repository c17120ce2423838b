#include "checkpoint/config.h"

#include <cmath>

#include "base/error.h"
#include "base/json.h"

namespace lanner {
namespace {

// 4096.0 is an integer too: some tools write every number that way.
int64_t to_integer(const Config& config, std::string_view key, const Json& value) {
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number != std::floor(number) || std::abs(number) > 0x1p53) {
    config.reject(key, "must be a whole number");
  }
  return static_cast<int64_t>(number);
}

double to_number(const Config& config, std::string_view key, const Json& value) {
  if (!value.is_number() || !std::isfinite(value.get<double>())) {
    config.reject(key, "must be a number");
  }
  return value.get<double>();
}

std::string to_string(const Config& config, std::string_view key, const Json& value) {
  if (!value.is_string()) config.reject(key, "must be a string");
  return value.get<std::string>();
}

template <class T>
std::vector<T> to_list(const Config& config, std::string_view key, const Json* value,
                       T (*convert)(const Config&, std::string_view, const Json&)) {
  if (!value) return {};
  if (!value->is_array()) return {convert(config, key, *value)};
  std::vector<T> list;
  for (const Json& item : *value) list.push_back(convert(config, key, item));
  return list;
}

int to_size(const Config& config, std::string_view key, int64_t value, int least) {
  if (value < least || value > kMaxConfigSize) {
    config.reject(key, str("is {}; it must be from {} to {}", value, least, kMaxConfigSize));
  }
  return static_cast<int>(value);
}

}  // namespace

Config::Config(Json object, std::string source)
    : object_(std::make_shared<const Json>(std::move(object))), source_(std::move(source)) {
  if (!object_->is_object()) fail("{} must hold a JSON object", source_);
}

const Json* Config::find(std::string_view key) const {
  const auto entry = object_->find(key);
  return entry == object_->end() || entry->is_null() ? nullptr : &*entry;
}

const Json& Config::require(std::string_view key) const {
  const Json* value = find(key);
  if (!value) reject(key, "is missing");
  return *value;
}

void Config::reject(std::string_view key, std::string_view problem) const {
  fail("{}: {}{} {}", source_, key_prefix_, key, problem);
}

bool Config::has(std::string_view key) const { return find(key) != nullptr; }

int Config::size(std::string_view key) const { return to_size(*this, key, integer(key), 1); }

int Config::size(std::string_view key, int fallback) const {
  return has(key) ? to_size(*this, key, integer(key), 0) : fallback;
}

int64_t Config::integer(std::string_view key) const { return to_integer(*this, key, require(key)); }

int64_t Config::integer(std::string_view key, int64_t fallback) const {
  return has(key) ? integer(key) : fallback;
}

double Config::number(std::string_view key) const { return to_number(*this, key, require(key)); }

double Config::number(std::string_view key, double fallback) const {
  return has(key) ? number(key) : fallback;
}

bool Config::flag(std::string_view key, bool fallback) const {
  const Json* value = find(key);
  if (value && !value->is_boolean()) reject(key, "must be true or false");
  return value ? value->get<bool>() : fallback;
}

std::string Config::string(std::string_view key) const {
  return to_string(*this, key, require(key));
}

std::string Config::string(std::string_view key, std::string_view fallback) const {
  return has(key) ? string(key) : std::string(fallback);
}

std::vector<int64_t> Config::integers(std::string_view key) const {
  return to_list(*this, key, find(key), to_integer);
}

std::vector<double> Config::numbers(std::string_view key) const {
  return to_list(*this, key, find(key), to_number);
}

std::vector<std::string> Config::strings(std::string_view key) const {
  return to_list(*this, key, find(key), to_string);
}

Config Config::section(std::string_view key) const {
  const Json* value = find(key);
  if (value && !value->is_object()) reject(key, "must be an object");
  Config nested = *this;
  nested.object_ = value ? std::shared_ptr<const Json>(object_, value)
                         : std::make_shared<const Json>(Json::object());
  nested.key_prefix_ = str("{}{}.", key_prefix_, key);
  return nested;
}

}  // namespace lanner
