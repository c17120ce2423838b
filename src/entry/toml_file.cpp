#include "entry/toml_file.h"

#define TOML_ENABLE_FORMATTERS 0
#include <toml++/toml.h>

#include "base/error.h"
#include "base/json.h"
#include "base/os/input_file.h"

namespace lanner {
namespace {

constexpr int64_t kMaxTomlBytes = 1 << 20;

Json json_of(const toml::node& node, const std::string& path) {
  if (const toml::table* table = node.as_table()) {
    Json object = Json::object();
    for (const auto& [key, value] : *table) object[std::string(key.str())] = json_of(value, path);
    return object;
  }
  if (const toml::array* array = node.as_array()) {
    Json list = Json::array();
    for (const toml::node& item : *array) list.push_back(json_of(item, path));
    return list;
  }
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* flag = node.as_boolean()) return flag->get();
  if (const auto* real = node.as_floating_point()) return real->get();
  if (const auto* whole = node.as_integer()) {
    // As the JSON parser has it.
    return whole->get() < 0 ? Json(whole->get()) : Json(static_cast<uint64_t>(whole->get()));
  }
  fail("{}, line {}: no option takes a date or a time", path, node.source().begin.line);
}

}  // namespace

Json read_toml_file(const std::string& path) try {
  return json_of(toml::parse(read_file(path, kMaxTomlBytes)), path);
} catch (const toml::parse_error& error) {
  fail("{}, line {}: {}", path, error.source().begin.line, error.description());
}

}  // namespace lanner
