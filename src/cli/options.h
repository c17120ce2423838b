#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/command.h"
#include "engine/options.h"
#include "engine/request.h"

// Ways to read an option's value, and the options that several commands share.

namespace lanner {

inline constexpr int kMaxTokenCount = 1 << 30;

int parse_integer(const std::string& text, int min, int max);
float parse_number(const std::string& text, float min, float max);

// `Target` is the value's type, or an optional of it.
template <class Target>
Setter integer(Target& target, int min, int max) {
  return [&target, min, max](const std::string& text) { target = parse_integer(text, min, max); };
}

template <class Target>
Setter number(Target& target, float min, float max) {
  return [&target, min, max](const std::string& text) { target = parse_number(text, min, max); };
}

Setter flag(bool& target, bool value = true);
Setter any_text(std::optional<std::string>& target);
// These two refuse an empty value, which is more often an unset shell variable than a wish.
Setter text(std::string& target);
Setter each_text(std::vector<std::string>& target);
// Separated by commas.
Setter integers(std::vector<int>& target, int min, int max);

// An option that takes one of `choices`, in either case.
Option choice_option(std::string name, std::string value, const std::string& help,
                     std::vector<std::string> choices, Setter set);

Option model_argument(std::string& model);
Option json_flag(bool& json);
Option device_option(std::string& device);
Option threads_option(int& threads);
Option chat_template_option(std::string& file);
std::vector<Option> loading_options(EngineOptions& options);
std::vector<Option> sampling_options(SamplingOptions& options);

}  // namespace lanner
