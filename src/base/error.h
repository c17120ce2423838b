#pragma once

#include <fmt/base.h>

#include <stdexcept>
#include <string>

namespace lanner {

// A failure whose message names its cause and can be shown to a user as it is.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The request itself is at fault: a server answers 400 and carries on.
class InvalidRequest : public Error {
 public:
  using Error::Error;
};

std::string format_message(fmt::string_view pattern, fmt::format_args arguments);

// fmt::format without the cost of compiling <fmt/format.h>.
template <class... Args>
std::string str(fmt::format_string<Args...> pattern, Args&&... arguments) {
  return format_message(pattern, fmt::make_format_args(arguments...));
}

template <class Kind = Error, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> pattern, Args&&... arguments) {
  throw Kind(format_message(pattern, fmt::make_format_args(arguments...)));
}

}  // namespace lanner
