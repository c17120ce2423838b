#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "api/request/fields.h"
#include "engine/options.h"

// The one table of the options that load a model, and the kinds of value that an option can have.
// The command line makes its flags, help and completions from the table, and the C API its names.

namespace lanner {

// Checks an option's value, and stores it in the variable that the option was made for.
struct OptionValue {
  FieldType type;
  // Throws an InvalidRequest that names the option as its caller spelled it.
  std::function<void(const RequestField&)> read;
  std::string shown_default;
  std::vector<std::string> suggestions;  // for shell completion
  bool repeats = false;                  // each use adds to the earlier ones
};

struct Option {
  std::string name;
  std::string placeholder;  // what help calls the value, such as "SIZE"
  std::string help;
  OptionValue value;
  std::string group = "OPTIONS";  // a heading in the help
};

// Each row stores its value in `options`, whose present values are the defaults.
std::vector<Option> option_table(EngineOptions& options);

// The name and the source of NAME=SOURCE. Any other word, or one that names a file, is both.
std::pair<std::string, std::string> split_named(const std::string& word);

// A word that is no number stays a string, so that its reader refuses it and says what it takes.
Json as_number(const std::string& word);

// When the flag is given, `target` becomes `value`.
OptionValue flag(bool& target, bool value = true);
// Takes a number or its text, as a size does.
OptionValue integer(int& target, int min, int max);
// A number of bytes, a text with a unit, or "auto" for the default.
OptionValue byte_size(int64_t& target);
// Refuses an empty string, which usually comes from an unset shell variable.
OptionValue text(std::string& target);
// An option that takes one of `choices`, in upper or lower case, and passes it on to `value`.
Option choice_option(std::string name, std::string placeholder, const std::string& help,
                     const std::vector<std::string>& choices, OptionValue value);

}  // namespace lanner
