#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/command.h"

// The tables of api/ as flags, and the options that several commands share.

namespace lanner {

// Converts a word of the command line to the type that the option `name` takes, and stores it.
void read_word(const OptionValue& value, const std::string& name, const std::string& word);

// A command that applies its adapter to all that it runs takes just one.
enum class Adapters : uint8_t { One, Many };
std::vector<Option> loading_options(EngineOptions& options, Adapters adapters = Adapters::One);
std::vector<Option> sampling_options(Request& request);
// One row of the table of options, and one of the table of request fields.
Option loading_option(std::string_view name, EngineOptions& options);
Option field_option(std::string_view name, Request& request);

// For a command that will bring no image, and so need not wait for a tower to load.
void skip_unnamed_tower(EngineOptions& options);

Option model_argument(std::string& model);
Option json_flag(bool& json);

// Unlike text(), this accepts an empty string.
OptionValue any_text(std::optional<std::string>& target);
// For an option that may be repeated.
OptionValue each_text(std::vector<std::string>& target);

}  // namespace lanner
