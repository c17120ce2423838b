#include "cli/settings.h"

#include <algorithm>
#include <cctype>

#include "base/ascii.h"
#include "base/json.h"
#include "base/option_name.h"
#include "base/os/process.h"
#include "cli/options.h"

namespace lanner {
namespace {

std::string variable_of(const Option& option) {
  std::string name = "LANNER";
  for (const unsigned char c : option.name.substr(1)) {
    name += c == '-' ? '_' : static_cast<char>(std::toupper(c));
  }
  return name;
}

bool is_switched_on_by(const std::string& variable, const std::string& word) {
  const std::string lower = lower_case(word);
  if (lower == "1" || lower == "true" || lower == "yes" || lower == "on") return true;
  if (lower == "0" || lower == "false" || lower == "no" || lower == "off") return false;
  fail<InvalidRequest>("{} must be 1, true, yes or on, or 0, false, no or off", variable);
}

void read_setting(const Option& option, const std::string& name, const Json& value) {
  if (value.is_array() && !option.value.repeats) fail<InvalidRequest>("{} takes one value", name);
  for (const Json& item : value.is_array() ? value : Json::array({value})) {
    if (item.is_string() && option.value.type != FieldType::Flag) {
      read_word(option.value, name, item.get<std::string>());
    } else {
      option.value.read(RequestField(item, name));
    }
  }
}

}  // namespace

void read_environment(Command& command) try {
  for (const Option& option : command.options) {
    if (!is_named(option) || command.given.contains(option.name)) continue;
    const std::string variable = variable_of(option);
    const std::string word = environment_variable(variable.c_str());
    // An empty secret is a mistake, and must not open the server to all.
    if (word.empty() && option.name.starts_with("--api-key") &&
        has_environment_variable(variable.c_str())) {
      fail("{} is empty; give a key, or leave it unset to require none", variable);
    }
    // Kubernetes sets LANNER_PORT=tcp://ADDRESS:PORT beside a service that is named lanner.
    if (word.empty() || (option.name == "--port" && word.starts_with("tcp://"))) continue;
    command.given.insert(option.name);
    if (option.value.type == FieldType::Flag && !is_switched_on_by(variable, word)) continue;
    read_word(option.value, variable, word);
  }
} catch (const InvalidRequest& error) {
  throw UsageError(error.what());
}

void read_settings(const Json& table, const std::string& source, const std::vector<Option>& options,
                   std::set<std::string>& given) try {
  for (const auto& [key, value] : table.items()) {
    const auto option = std::ranges::find(options, option_name(key), &Option::name);
    if (option == options.end()) fail<InvalidRequest>("{} is not an option here", key);
    if (given.insert(option->name).second) read_setting(*option, key, value);
  }
} catch (const InvalidRequest& error) {
  fail<UsageError>("{}: {}", source, error.what());
}

}  // namespace lanner
